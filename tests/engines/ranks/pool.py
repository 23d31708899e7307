"""An engine's ranks as real processes over gloo, with its real Llama on the CPU.

One process imports the engine and forks the ranks, so that the import is paid for once:
python -m tests.engines.ranks.pool ENGINE FOLDER
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

from tests.conftest import python_environment

PATIENCE_SECONDS = 100


class Pool:
    def __init__(self, engine, folder, env):
        self.folder = folder
        self._listener = Listener(str(folder / "socket"))
        self._listener._listener._socket.settimeout(1)
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, engine, str(folder)],
            env=python_environment(env | {"OMP_NUM_THREADS": "1"}),
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, **layout):
        """Returns a `Connection` to each rank of a new engine, in the order of the ranks."""
        print(json.dumps(layout), file=self._process.stdin, flush=True)
        ranks = [self._accept() for _ in range(layout["tp"] * layout["pp"])]
        return sorted(ranks, key=Connection.receive)

    def _accept(self):
        while self._process.poll() is None:
            with contextlib.suppress(TimeoutError):
                return Connection(self._listener.accept())
        raise RuntimeError("the engine could not be imported")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._listener.close()


class Connection:
    def __init__(self, pipe):
        self._pipe = pipe
        self.close = pipe.close

    def send(self, method, *args):
        self._pipe.send((method, args))

    def receive(self):
        assert self._pipe.poll(PATIENCE_SECONDS), "a rank hangs"
        worked, result = self._pipe.recv()
        assert worked, f"a rank crashed:\n{result}"
        return result

    def has_unread_reply(self):
        return self._pipe.poll(0)


def ask(ranks, method, *args):
    for rank in ranks:
        rank.send(method, *args)
    return [rank.receive() for rank in ranks]


def _serve(module, index, folder, store, layout):
    with Client(str(folder / "socket")) as pipe:
        try:
            rank = module.Rank(index, folder / "model", f"file://{store}", **layout)
            pipe.send((True, index))
            while True:
                method, args = pipe.recv()
                pipe.send((True, getattr(rank, method)(*args)))
        except EOFError:
            pass
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def main(engine, folder):
    # A process that has asked for the GPU cannot hand it to a fork.
    with mock.patch("torch.cuda.is_available", return_value=False):
        module = importlib.import_module(f"{__package__}.{engine}_rank")
    gc.freeze()  # Each sleep collects garbage, which would take a second among all these modules.
    for serial, line in enumerate(sys.stdin):
        layout = json.loads(line)
        for index in range(layout["tp"] * layout["pp"]):
            if os.fork() == 0:
                _serve(module, index, folder, folder / f"store-{serial}", layout)
                os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
