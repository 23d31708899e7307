"""Another process that runs statements on request. It imports our package only if they do."""

import multiprocessing
import traceback

import torch

_SECONDS = 180


class RemoteError(Exception):
    """Its text is the other process's traceback."""


class Remote:
    """Values travel as torch.multiprocessing sends them. `names` are the process's arguments."""

    def __init__(self, method="forkserver", **names):
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(["torch", "tests.support"])  # so that each start is cheap
        self._pipe, far = context.Pipe()
        self.process = context.Process(target=_serve, args=(far, names))
        self.process.start()
        far.close()

    def run(self, code="", **names):
        """Runs statements, and returns what they assign to `result`. The other names stay."""
        self._pipe.send((code, names))
        assert self._pipe.poll(_SECONDS)
        failure, result = self._pipe.recv()
        if failure:
            raise RemoteError(failure)
        return result

    def value(self, expression, **names):
        return self.run(f"result = {expression}", **names)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(pipe, scope):
    exec("from tests.support import *", scope)
    torch.set_num_threads(1)
    while True:
        try:
            _answer(pipe, scope)
        except EOFError:
            return
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _answer(pipe, scope):
    code, names = pipe.recv()
    scope.update(names)
    names.clear()
    exec(code, scope)
    pipe.send((None, scope.pop("result", None)))
