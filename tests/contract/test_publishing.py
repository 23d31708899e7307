"""The notice that `tms-integrations stats` shows of a process that uses tags."""

import pytest

from tests.support import MiB, allocate
from tms_integrations import _memory
from tms_integrations._neighbours import folder, read_notices, this_process

pytestmark = pytest.mark.cuda


def test_a_trainer_shows_as_active_then_paused_then_gone(remote, tmp_path, monkeypatch):
    def shown():
        return [
            (one.kind, one.state, one.held_bytes // MiB, one.released_bytes // MiB)
            for one in read_notices()
            if one.pid == remote.process.pid
        ]

    monkeypatch.setattr(folder, "PARENT", tmp_path)
    remote.run("from tms_integrations import _neighbours, offload")
    remote.run("_neighbours.folder.PARENT = parent", parent=tmp_path)
    remote.run("trainer = offload(noise(40 * MiB).cuda())")
    assert shown() == [("trainer", "active", 40, 0)]
    remote.run("trainer.pause()")
    assert shown() == [("trainer", "paused", 0, 40)]
    remote.run("trainer.resume(); del trainer; settle()")
    assert shown() == [("trainer", "active", 0, 0)]
    remote.kill()
    assert shown() == []


def test_only_a_change_is_published_and_a_failure_fails_no_call(saver, tag, monkeypatch):
    calls = []

    def fail(*figures):
        calls.append(figures)
        raise ZeroDivisionError

    monkeypatch.setattr(this_process(), "publish", fail)
    tensors = [allocate(saver, tag, "cuda", 100) for _ in range(3)]
    assert len(calls) == 1
    saver.pause(tag)
    assert len(calls) == 2 and tensors and _memory.is_paused(tag)


def test_a_signal_handler_may_resume_while_a_pause_is_being_published(saver, tag, monkeypatch):
    tensor, released = allocate(saver, tag, "cuda", 40 * MiB), []

    def interrupted(gpus, held_bytes, released_bytes):
        if not released:
            saver.resume(tag)
        released.append(released_bytes)

    monkeypatch.setattr(this_process(), "publish", interrupted)
    saver.pause(tag)
    assert released[0] - released[-1] == tensor.nbytes
