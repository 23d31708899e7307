"""Calls into the NCCL library that torch has loaded, for a peer that uses NCCL without torch.

torch's process groups cannot join a communicator whose id travels by another way than their own.
Checked on torch 2.11 and 2.14, against the `nccl.h` of each.
"""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import torch

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_COLLECTIVE = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
_ARGUMENTS = {
    "ncclGetUniqueId": (POINTER(_UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, _UniqueId, c_int),
    "ncclAllReduce": _COLLECTIVE,
    "ncclBroadcast": _COLLECTIVE,
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")  # This name finds the copy that is loaded already.
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.ncclGetErrorString.restype = c_char_p
    return library


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"NCCL failed: {_library().ncclGetErrorString(status).decode()}")


def new_id() -> bytes:
    """The id of a new communicator. NCCL listens for its ranks from now on."""
    made = _UniqueId()
    _check(_library().ncclGetUniqueId(byref(made)))
    return bytes(made)


class Communicator:
    """Rank 0, on the current device. Any call may wait for the other ranks, without a limit.

    No two threads may call at once, which also holds for `abort`.
    """

    def __init__(self, unique_id: bytes, size: int, stream: torch.cuda.Stream) -> None:
        self._handle, self._stream = c_void_p(), stream.cuda_stream
        known = _UniqueId.from_buffer_copy(unique_id)
        _check(_library().ncclCommInitRank(byref(self._handle), size, known, 0))

    def add_up(self, floats: torch.Tensor) -> None:
        at, count = floats.data_ptr(), floats.numel()
        _check(_library().ncclAllReduce(at, at, count, _FLOAT32, _SUM, self._handle, self._stream))

    def broadcast(self, at: int, nbytes: int) -> None:
        """NCCL treats every broadcast as bytes, so the receivers may name any type."""
        _check(_library().ncclBroadcast(at, at, nbytes, _UINT8, 0, self._handle, self._stream))

    def check(self) -> None:
        """Raise if queued work has failed, as it does when a rank's connection breaks."""
        status = c_int()
        _check(_library().ncclCommGetAsyncError(self._handle, byref(status)) or status.value)

    def abort(self) -> None:
        """End the queued work and free the communicator, without the other ranks."""
        _library().ncclCommAbort(self._handle)
