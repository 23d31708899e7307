"""No call waits for itself, or outlasts a cancel, a later pause or the exit."""

import contextlib
import os
import signal
import time
from concurrent import futures

import pytest
import torch

from tests.contract.test_progress import SIZE, slow_disk
from tests.support import MiB, allocate, holds, is_mapped, noise, place
from tms_integrations import MemorySaverError, OutOfMemoryError
from tms_integrations._memory import reclaim
from tms_integrations._native import transfers

pytestmark = pytest.mark.timeout(180)
needs_a_full_gpu = [pytest.mark.cuda, pytest.mark.exclusive]


@contextlib.contextmanager
def on_sigterm(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("moment", ["after the core's call", "beside a callback", "in a callback"])
def test_a_signal_handler_can_resume_and_save_during_a_pause(
    saver, tag, device, moment, monkeypatch
):
    data, saved, pause = noise(SIZE), [], transfers.pause
    tensor = place(saver, tag, device, data, keep="disk")

    def save(*_):
        saver.resume(tag)
        saved.append(holds(tensor, data))

    with on_sigterm(save), slow_disk(0.3):
        if moment == "in a callback":
            saver.pause(tag, progress=lambda done, total: saved or terminate())
        elif moment == "beside a callback":  # the core's call is on another thread
            monkeypatch.setattr(transfers, "pause", lambda *given: (terminate(), pause(*given)))
            saver.pause(tag, progress=lambda done, total: None)
        else:  # Python runs no handler until the core's call returns
            monkeypatch.setattr(transfers, "pause", lambda *given: (pause(*given), terminate()))
            saver.pause(tag)
    stats = saver.stats()[tag]
    assert saved == [True] and (stats.state, stats.pauses, stats.failures) == ("active", 1, 0)


def test_a_signal_handler_can_resume_at_any_moment(run_python):
    run_python("""
        import faulthandler, random, signal
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        device, data, saves = "cuda" if torch.cuda.is_available() else "cpu", noise(1000), []
        tensor = place(saver, "a", device, data)

        def save(number, frame):
            saver.resume() if len(saves) % 5 else saver.resume_async().result()
            saves.append(holds(tensor, data))

        faulthandler.dump_traceback_later(60, exit=True)
        signal.signal(signal.SIGALRM, save)
        for turn in range(300):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
            while len(saves) == turn:
                allocate(saver, "b", device, 100)
                saver.pause("a", progress=(lambda done, total: None) if turn % 2 else None)
                saver.resume_async("a").result() if turn % 3 == 0 else saver.resume("a")
        assert all(saves)
    """)


@pytest.mark.parametrize("call", ["resume", "pause", "region"])
def test_a_progress_callback_that_uses_its_own_tag_gets_an_error(saver, tag, device, call):
    tensor, errors = place(saver, tag, device, noise(MiB)), []

    def report(done, total):
        try:
            allocate(saver, tag, device, 1) if call == "region" else getattr(saver, call)(tag)
        except MemorySaverError as error:
            errors.append(str(error))

    saver.pause(tag, progress=report)
    assert errors and "progress callback" in errors[0] and not is_mapped(tensor)


class TestAResumeThatWaitsForRoom:
    pytestmark = needs_a_full_gpu

    @pytest.fixture
    def tensor(self, saver, tag, neighbour):
        saver.resume()
        tensor = allocate(saver, tag, "cuda", 1024 * MiB, keep="none")
        saver.pause(tag)
        neighbour.fill(leave=16 * MiB)
        yield tensor
        neighbour.drop()

    def test_can_be_cancelled(self, saver, tag, tensor, neighbour):
        first, second = (saver.resume_async(tag, timeout=600) for _ in range(2))
        assert second.cancel() and not first.done() and first.cancel()
        assert futures.wait([first, second], 60).done == {first, second}
        neighbour.drop()
        assert first.cancelled() and not is_mapped(tensor)
        done = saver.resume_async(tag, timeout=600)
        assert done.result(60) is None and not done.cancel() and is_mapped(tensor)

    def test_holds_up_no_other_tag(self, saver, tag, new_tag, tensor, neighbour):
        other = new_tag()
        small = place(saver, other, "cpu", noise(100))
        handle = saver.resume_async(timeout=600)  # of all tags
        saver.pause(other)
        assert not is_mapped(small) and not handle.done()
        neighbour.drop()
        assert handle.result(60) is None and is_mapped(tensor)

    def test_gives_way_to_a_later_pause_of_its_tag(self, saver, tag, tensor):
        handle = saver.resume_async(tag, timeout=600)
        saver.pause(tag)
        assert isinstance(handle.exception(60), OutOfMemoryError) and not is_mapped(tensor)

    @pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt"])
    def test_ends_with_the_program(self, run_python, ending):
        code = f"""
            from tests.support import *
            from tms_integrations import torch_memory_saver as saver

            tensor = allocate(saver, "a", "cuda", 1024 * MiB, keep="none")
            saver.pause()
            free = torch.cuda.mem_get_info()[0]
            ballast = torch.empty(free - 512 * MiB, dtype=torch.uint8, device="cuda")
            print(saver.resume_async(timeout=600).done())
            {ending}
        """
        assert run_python(code, check=False, timeout=100).stdout == "False\n"


@pytest.mark.cuda
def test_ctrl_c_around_a_cuda_region_leaves_the_thread_outside_it(run_python):
    run_python("""
        import random, signal, time
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        allocate(saver, "a", "cuda", 100)
        gc.freeze()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    with saver.region("a"):
                        torch.empty(100, device="cuda")
                        torch.cuda.empty_cache()
                time.sleep(0.01)
            except KeyboardInterrupt:
                pass
            gc.collect()  # a `with` that was cut short ends when its frames go
            inside = allocate(saver, "a", "cuda", 100, keep="none")
            outside = torch.empty(100, device="cuda")
            saver.pause("a")
            assert is_mapped(outside) and not is_mapped(inside)
            saver.resume("a")
            del inside
    """)


@pytest.mark.cuda
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt(), SystemExit(143)], ids=repr)
def test_an_interrupt_during_an_allocation_is_not_lost(saver, tag, monkeypatch, interrupt):
    interrupts = [interrupt]

    def reclaim_interrupted(nbytes, retry):
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(reclaim, "for_allocation", reclaim_interrupted)
    with pytest.raises(type(interrupt)) as caught:
        with contextlib.suppress(torch.OutOfMemoryError):
            allocate(saver, tag, "cuda", 2**42)
        for _ in range(6000):
            time.sleep(0.01)
    assert caught.value.args == interrupt.args
