"""Runs scripts in forks of an interpreter that has imported torch, which saves seconds for each.

Unlike a child of `multiprocessing`, such a fork ends as any interpreter does, so tests can judge
its exit. It has imported nothing of the package, and has not started CUDA.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

# Variables that are read while the interpreter starts or torch is imported.
_READ_AT_START = ("LD_", "PYTHON", "PYTORCH_", "TORCH_", "CUDA_", "OMP_", "TMS_INIT_")
_MOST_SERVERS = 3
_servers = {}  # by the values of those variables, with the most recently used last


def run(script, env, timeout):
    """As `subprocess.run` of the script, with no input and with the output as text."""
    key = frozenset(item for item in env.items() if item[0].startswith(_READ_AT_START))
    server = _servers.pop(key, None) or subprocess.Popen(
        [sys.executable, __file__], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    outputs = [script.with_suffix(suffix) for suffix in (".stdout", ".stderr")]
    job = json.dumps([env, os.getcwd(), timeout, str(script), *map(str, outputs)])
    server.stdin.write(f"{job}\n".encode())
    server.stdin.flush()
    code = json.loads(server.stdout.readline())
    _servers[key] = server
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers))).communicate()
    texts = [output.read_text() for output in outputs]
    if code is None:
        raise subprocess.TimeoutExpired(script, timeout, *texts)
    return subprocess.CompletedProcess(script, code, *texts)


def _serve():
    """Returns only in a fork, with the script that it is to run."""
    import psutil
    import pytest  # noqa: F401
    import torch  # noqa: F401

    gc.freeze()  # or each fork would copy the pages of all these objects, to collect them
    for line in sys.stdin:
        env, folder, timeout, script, stdout, stderr = json.loads(line)
        if (child := os.fork()) == 0:
            for number, path in enumerate([os.devnull, stdout, stderr]):
                with open(path, "w" if number else "r") as file:
                    os.dup2(file.fileno(), number)
            os.environ.clear()
            os.environ.update(env)
            os.chdir(folder)
            return Path(script)
        try:
            code = psutil.Process(child).wait(timeout)
        except psutil.TimeoutExpired:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            code = None
        print(json.dumps(code), flush=True)
    os._exit(0)


if __name__ == "__main__":
    del sys.path[0]  # This folder's names would hide those of installed packages.
    _script = _serve()
    sys.argv, sys.path = [str(_script)], [str(_script.parent), *sys.path]
    _main = sys.modules["__main__"] = type(sys)("__main__")
    _main.__file__ = str(_script)
    exec(compile(_script.read_text(), _script, "exec"), vars(_main))
