"""The progress callback, and the bar that a slow move shows on a terminal."""

import contextlib
import os
import pty
import sys
import threading
import time

import pytest

from tests.support import MiB, holds, is_mapped, noise, place
from tests.system_calls import intercepted

SIZE = 32 * MiB


@contextlib.contextmanager
def slow_disk(seconds):
    """Makes writing SIZE bytes take at least this long."""
    one_at_a_time = threading.Lock()

    def write(real, descriptor, data, size, offset):
        with one_at_a_time:
            time.sleep(seconds * size / SIZE)
        return real(descriptor, data, size, offset)

    with intercepted("pwrite", write):
        yield


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_progress_counts_up_to_the_total(saver, tag, device, keep):
    data = noise(SIZE)
    tensor = place(saver, tag, device, data, keep)
    for verb in saver.pause, saver.resume:
        seen = []
        verb(tag, progress=lambda *report, seen=seen: seen.append(report))
        assert seen == sorted(seen) and seen[-1] == (SIZE, SIZE)
        assert all(0 <= done <= total for done, total in seen)
    assert holds(tensor, data)


def test_progress_is_reported_during_the_move_and_may_read_the_stats(saver, tag, device):
    tensor, seen = place(saver, tag, device, noise(SIZE), keep="disk"), []

    def report(done, total):
        seen.append((done, threading.current_thread(), saver.stats()[tag].size_bytes))

    with slow_disk(0.8):
        saver.pause(tag, progress=report)
    assert any(0 < done < SIZE for done, _, _ in seen)
    assert {row[1:] for row in seen} == {(threading.current_thread(), tensor.nbytes)}


@pytest.mark.parametrize("delay", [0, 0.1])
def test_ctrl_c_while_the_moves_thread_starts_leaves_a_whole_state(saver, tag, monkeypatch, delay):
    data, start = noise(SIZE), threading.Thread.start
    tensor = place(saver, tag, "cpu", data, keep="disk")
    threads = []

    def interrupted(thread):
        threads.append(thread)
        start(thread)
        time.sleep(delay)
        raise KeyboardInterrupt

    with slow_disk(0.4), monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            saver.pause(tag, progress=lambda done, total: None)
        state = saver.stats()[tag].state
        threads[0].join()
    assert saver.stats()[tag].state == state and is_mapped(tensor) == (state == "active")
    saver.resume(tag)
    assert holds(tensor, data)


def test_a_callback_that_raises_is_logged_and_the_move_ends(saver, tag, device, caplog):
    data = noise(SIZE)
    tensor = place(saver, tag, device, data, keep="disk")
    with slow_disk(0.4):
        saver.pause(tag, progress=lambda done, total: 1 / 0)
    assert caplog.text.count("ZeroDivisionError") == 1
    assert saver.stats()[tag].state == "paused" and not is_mapped(tensor)
    saver.resume(tag)
    assert holds(tensor, data)


@pytest.fixture
def shown(saver, tag, monkeypatch, capfd):
    """A function that pauses slowly, and returns what appeared on standard error."""
    tensor = place(saver, tag, "cpu", noise(SIZE))

    def pause(seconds, terminal):
        reader, writer = pty.openpty() if terminal else os.pipe()
        with monkeypatch.context() as patch, open(writer, "w") as stream, slow_disk(seconds):
            patch.setattr(sys, "stderr", stream)
            saver.pause(tag)
            print("end", file=stream)
        assert not is_mapped(tensor) and capfd.readouterr() == ("", "")
        text = b""
        with open(reader, "rb", buffering=0) as screen:
            while b"end" not in text:
                text += screen.read(1 << 16)
        return text.decode().rpartition("end")[0]

    return pause


def test_a_slow_move_shows_a_bar_on_a_terminal(shown, tag):
    text = shown(1.6, terminal=True)
    assert tag in text and "\r" in text and "MiB" in text


def test_a_slow_move_shows_nothing_in_a_log(shown):
    assert shown(1.6, terminal=False) == ""


def test_the_bar_has_a_switch(shown, monkeypatch):
    monkeypatch.setenv("TMS_PROGRESS", "no")
    assert shown(1.6, terminal=True) == ""
