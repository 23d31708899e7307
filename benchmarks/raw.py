"""What the hardware gives with no memory saver: the PCIe link, and direct I/O on the disk."""

import contextlib
import fcntl
import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import measure
from benchmarks.measure import Figures, timed
from benchmarks.plan import Options
from benchmarks.suites import DISK_BYTES
from benchmarks.workloads import WEIGHTS_8B, WrongContentsError, shrunk

IO_THREADS, IO_BLOCK = 8, 16 * 2**20


def weights(options: Options, figures: Figures) -> None:
    """One copy each way, between one GPU buffer and pinned huge pages: the link at its best."""
    nbytes = 2 * sum(shrunk(WEIGHTS_8B, options.shrink))
    host = torch.frombuffer(_huge_pages(nbytes), dtype=torch.int64).zero_()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), nbytes, 0))
    gpu = torch.empty_like(host, device="cuda").random_()
    expected = gpu.clone()
    figures["data bytes"].append(nbytes)
    for _ in measure.repeats(options.repeats):
        figures["pause, all changed seconds"].append(timed(lambda: host.copy_(gpu, True)))
        gpu.zero_()
        figures["resume seconds"].append(timed(lambda: gpu.copy_(host, True)))
    if not torch.equal(gpu, expected):
        raise WrongContentsError("the raw copy came back changed")


def disk(options: Options, figures: Figures) -> None:
    """Several threads move large blocks between host memory and a reserved file, with O_DIRECT."""
    blocks = max(IO_THREADS, round(DISK_BYTES / options.shrink / IO_BLOCK))
    written, read = ([_huge_pages(IO_BLOCK) for _ in range(IO_THREADS)] for _ in range(2))
    for source, target in zip(written, read, strict=True):
        source.write(os.urandom(IO_BLOCK))
        target.write(bytes(IO_BLOCK))

    def in_threads(call: Callable[..., int], buffers: list[mmap.mmap]) -> None:
        def lane(first: int) -> None:
            for block in range(first, blocks, IO_THREADS):
                if call(file.fileno(), [buffers[first]], block * IO_BLOCK) != IO_BLOCK:
                    raise OSError(f"a short transfer in {options.folder}")

        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(lane, range(IO_THREADS)))

    with tempfile.TemporaryFile(dir=options.folder, buffering=0) as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        os.posix_fallocate(file.fileno(), 0, blocks * IO_BLOCK)
        figures["data bytes"].append(blocks * IO_BLOCK)
        figures["pause seconds"].append(timed(lambda: in_threads(os.pwritev, written)))
        figures["resume seconds"].append(timed(lambda: in_threads(os.preadv, read)))
    if any(source[:] != target[:] for source, target in zip(written, read, strict=True)):
        raise WrongContentsError("the raw file came back changed")


def _huge_pages(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel built without huge pages refuses the hint.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


BY_NAME = {"weights": weights, "disk": disk}
