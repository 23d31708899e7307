"""Another user of the GPU: a real process on hardware, and a counter on the fake driver."""

import ctypes
import subprocess
import sys

STEP = 2 << 20
# The driver counts some memory as free that it does not hand out: 13 MiB on an H200.
WITHHELD = 14 << 20  # The fake driver withholds as much.


class RealNeighbour:
    def __init__(self):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__], stdin=pipe, stdout=pipe, text=True, bufsize=1
        )
        self.drop()

    def _ask(self, request):
        print(request, file=self._process.stdin)
        return self._process.stdout.readline().strip() == "True"

    def take(self, nbytes):
        """Returns whether the GPU had that much."""
        return self._ask(f"take {nbytes}")

    def fill(self, leave=0):
        assert self._ask(f"fill {leave}")

    def drop(self, last=0):
        """Frees its last few allocations, or all of them."""
        assert self._ask(f"drop {last}")

    def leave(self):
        self._process.communicate("", timeout=60)


class FakeNeighbour:
    def __init__(self, driver):
        self._driver, self._held = driver, []

    def _free(self):
        import torch

        return torch.cuda.mem_get_info(0)[0]

    def take(self, nbytes):
        fits = nbytes <= self._free() - WITHHELD
        if fits:
            self._held.append(nbytes)
            self._driver.set_neighbour(sum(self._held))
        return fits

    def fill(self, leave=0):
        self.take(max(self._free() - max(leave, WITHHELD), 0))

    def drop(self, last=0):
        del self._held[-last:]
        self._driver.set_neighbour(sum(self._held))

    leave = drop


def start():
    from tests import fake_cuda

    return FakeNeighbour(fake_cuda.driver()) if fake_cuda.active() else RealNeighbour()


def _serve():
    cuda, context, held = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0

    def take(nbytes):
        address = ctypes.c_uint64()
        if cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(nbytes)):
            return False
        held.append(address)
        return True

    def free_bytes():
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return free.value

    def fill(leave):
        size = 1 << 40
        while size >= STEP:
            if size > free_bytes() - leave or not take(size):
                size //= 2
        return True

    def drop(last):
        for _ in held[-last:]:
            cuda.cuMemFree_v2(held.pop())
        return True

    for line in sys.stdin:
        verb, nbytes = line.split()
        print({"take": take, "fill": fill, "drop": drop}[verb](int(nbytes)), flush=True)


if __name__ == "__main__":
    _serve()
