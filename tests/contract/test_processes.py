"""Exits, forks and signals."""

import signal

import pytest

START = """
    import os, signal, sys, time
    import pytest
    from tests.support import *
    from tests.system_calls import intercepted
    from tms_integrations import MemorySaverError, torch_memory_saver as saver

    device, data = os.environ["DEVICE"], torch.cat([weights(8 * MiB), noise(8 * MiB)])
    tensors = [place(saver, "a", device, data, keep) for keep in ("host", "disk")]
"""


@pytest.fixture
def run(run_python, device, folder):
    return lambda code, **options: run_python(START + code, {"DEVICE": device}, **options)


ENDINGS = {
    "paused": "saver.pause()",
    "after a free while paused": "saver.pause(); tensors.pop(); settle()",
    "inside a region": "r = saver.region('b', device=device); r.__enter__(); saver.pause('a')",
    "with moves under way": "saver.pause(); saver.resume_async(); saver.prepare()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_in_silence(run, folder, ending):
    result = run(f"    {ENDINGS[ending]}\n")
    assert (result.stdout, result.stderr, list(folder.iterdir())) == ("", "", [])


def test_a_forked_child_cannot_use_the_saver_or_harm_the_backup(run):
    result = run("""
    saver.pause()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # its thread pool does not survive a fork
        calls = saver.resume, saver.pause, saver.stats, lambda: saver.get_cpu_backup(tensors[0])
        for call in (*calls, lambda: allocate(saver, "b", "cpu", 1)):
            with pytest.raises(MemorySaverError, match="fork"):
                call()
        assert torch.ones(MiB).numpy().sum() == MiB
        del tensors, calls
        gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    saver.resume()
    assert all(holds(tensor, data) for tensor in tensors)
    """)
    assert "Traceback" not in result.stderr


def test_a_data_loader_works_while_paused(run):
    run("""
    saver.pause()
    loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2)
    assert [batch.sum().item() for batch in loader] == [6, 22]
    saver.resume()
    assert all(holds(tensor, data) for tensor in tensors)
    """)


def test_a_child_forked_before_the_first_region_has_a_saver_of_its_own(run_python):
    run_python("""
        import os
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        saver.stats()
        if (child := os.fork()) == 0:
            tensor = place(saver, "a", "cpu", noise(100))
            saver.pause(), saver.resume()
            os._exit(not holds(tensor, noise(100)))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_ctrl_c_in_mid_move_leaves_a_whole_state(run, folder):
    run("""
    import itertools

    def check():
        paused = saver.stats()["a"].state == "paused"
        assert [is_mapped(tensor) for tensor in tensors] == [not paused] * 2
        if paused:
            with pytest.raises(MemorySaverError):
                allocate(saver, "a", device, 1)
        else:
            allocate(saver, "a", device, 1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for verb, call in (saver.pause, "pwrite"), (saver.resume, "pread"):
        calls = itertools.count()

        def interrupt(real, *arguments):
            if next(calls) == 2:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)
            return real(*arguments)

        # A callback on the main thread would swallow the interrupt, so a worker has to be the one.
        with intercepted(call, interrupt), pytest.raises(KeyboardInterrupt):
            verb("a", progress=lambda done, total: None)
        check()
        verb("a")
        check()
    assert all(holds(tensor, data) for tensor in tensors)
    """)
    assert list(folder.iterdir()) == []


def test_ctrl_c_at_any_moment_leaves_a_whole_state(run):
    run("""
    import random

    random.seed(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    started = time.monotonic()
    saver.pause(), saver.resume()
    seconds, interrupted = time.monotonic() - started, 0
    for turn in range(60):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds * random.random() ** 3 + 1e-5)
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # a finalizer may swallow it
                saver.pause("a")
                saver.resume("a")
            time.sleep(0.01)
            paused = False
        except KeyboardInterrupt:
            paused = saver.stats()["a"].state == "paused"
        assert [is_mapped(tensor) for tensor in tensors] == [not paused] * 2
        if paused:
            with pytest.raises(MemorySaverError):
                allocate(saver, "a", device, 1)
        saver.resume("a")
        allocate(saver, "a", device, 1)
        assert all(holds(tensor, data) for tensor in tensors)
    """)


def test_ctrl_c_between_any_two_steps_leaves_no_tag_stuck(run_python):
    run_python(
        """
        import faulthandler, random, signal, time, torch
        from tms_integrations import torch_memory_saver as saver

        with saver.region("a", device="cpu"):
            tensor = torch.empty(100)
        faulthandler.dump_traceback_later(60, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-4))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    saver.pause("a")
                    saver.resume("a")
                time.sleep(0.01)
            except KeyboardInterrupt:
                if turn % 2:
                    saver.resume("a")  # while the traceback keeps the interrupted frames alive
            for verb, state in (saver.pause, "paused"), (saver.resume, "active"):
                verb("a")
                assert saver.stats()["a"].state == state
        """
    )


def test_ctrl_c_around_a_region_does_not_leave_it_open(run_python):
    run_python(
        """
        import gc, random, signal, time
        from tms_integrations import torch_memory_saver as saver

        with saver.region("a", device="cpu"):
            pass
        gc.freeze()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    with saver.region("a", device="cpu"):
                        pass
                time.sleep(0.01)
            except KeyboardInterrupt:
                pass
            gc.collect()  # a `with` that was cut short ends when its frames go
            saver.pause("a")
            assert saver.stats()["a"].state == "paused"
            saver.resume("a")
        """
    )


def test_sigkill_in_mid_pause_leaves_no_file(run, folder):
    code = """
    def die(real, *arguments):
        real(*arguments)
        print(len(backup_files(os.environ["TMS_DISK_BACKUP_DIR"])), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    with intercepted("pwrite", die):
        saver.pause()
    """
    result = run(code, check=False)
    assert result.returncode == -signal.SIGKILL and result.stdout.startswith("1"), result.stderr
    assert list(folder.iterdir()) == []
