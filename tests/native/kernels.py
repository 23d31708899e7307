"""Compiles the core's kernels with NVRTC and launches them, without going through the core."""

import ctypes
import functools

import numpy as np
import pytest

from tests.fake_cuda import build
from tests.native.reference import COLUMNS, pointer

NAMES = ["tmsi_survey", "tmsi_pack", "tmsi_unpack", "tmsi_copy"]


@functools.cache
def _nvrtc():
    try:
        ctypes.CDLL(str(build.nvidia_file("lib/libnvrtc-builtins.so.*")))
        return ctypes.CDLL(str(build.nvidia_file("lib/libnvrtc.so.*")))
    except build.UnavailableError as error:
        pytest.skip(str(error))


def _strings(*texts):
    return (ctypes.c_char_p * len(texts))(*texts)


def compile_for(architecture):
    """The machine code, and the compiler's log with the assembler's report."""
    nvrtc, program, folder = _nvrtc(), ctypes.c_void_p(), build.CORE / "codec"
    source, header = (folder / "kernels.cu").read_bytes(), (folder / "format.h").read_bytes()
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, b"kernels.cu", 1, _strings(header), _strings(b"format.h")
    )

    def fetch(what):
        size = ctypes.c_size_t()
        assert not getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        assert not getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    options = _strings(f"-arch={architecture}".encode(), b"-std=c++17", b"--ptxas-options=-v")
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = fetch("ProgramLog").decode()
    assert not failed, log
    code = fetch("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return code, log


class Kernels:
    """The kernels, loaded on torch's current device with the given hash key."""

    def __init__(self, key):
        import torch

        torch.cuda.synchronize()
        self._driver, self._module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        code, _ = compile_for("sm_{}{}".format(*torch.cuda.get_device_capability()))
        self._call("cuModuleLoadData", ctypes.byref(self._module), code)
        address, size = ctypes.c_uint64(), ctypes.c_size_t()
        found = ctypes.byref(address), ctypes.byref(size)
        self._call("cuModuleGetGlobal_v2", *found, self._module, b"tmsi_key")
        assert size.value == key.nbytes
        self._call("cuMemcpyHtoD_v2", address, pointer(key), size)

    def _call(self, name, *arguments):
        result = getattr(self._driver, name)(*arguments)
        assert result == 0, f"{name} returned {result}"

    def launch(self, name, blocks, argument):
        """Runs a kernel whose one argument has the bytes of the given array, and waits for it."""
        function = ctypes.c_void_p()
        self._call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
        arguments = np.array([argument.ctypes.data], np.uint64)
        shape = blocks, 1, 1, COLUMNS, 1, 1
        self._call("cuLaunchKernel", function, *shape, 0, None, pointer(arguments), None)
        self._call("cuCtxSynchronize")
