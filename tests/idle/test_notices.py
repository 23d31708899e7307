"""The folder of notices, and what `tms-integrations stats` shows of it."""

import json
import logging
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import python_environment
from tests.idle.gpus import FAKE_GPUS
from tests.idle.simulated import GIB, use_simulated_gpus
from tms_integrations import cli
from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin.idle import Footprint, Idler
from tms_integrations._neighbours import Notice, folder, process, read_notices

PARENT_WITH_CHILD = """
import os, pathlib, sys
from tms_integrations._neighbours import folder, this_process

folder.PARENT = pathlib.Path(sys.argv[1])
this_process().publish(["a"], 1, 0)
if not os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def notices(tmp_path, monkeypatch):
    """The folder, apart from that of the user's real engines."""
    holdings = use_simulated_gpus(tmp_path, monkeypatch.setattr)
    monkeypatch.setenv("TMS_IDLE_SLEEP", "forever")
    before = set(folder._open_listings)
    yield folder.check_folder()
    for listing in folder._open_listings - before:
        listing.remove()
    holdings.close()


def test_a_killed_process_leaves_no_notice_even_if_its_forked_child_lives(notices):
    command = [sys.executable, "-c", PARENT_WITH_CHILD, notices.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=python_environment(), **pipes) as parent:
        assert parent.stdout.readline() == b"forked\n"
        assert [notice.pid for notice in read_notices()] == [parent.pid]
        parent.kill()
        parent.wait()
        assert read_notices() == [] and list(notices.iterdir()) == []


def test_a_notice_comes_back_after_the_folder_was_removed(notices):
    listing, notice = folder.Listing(), Notice("engine", "one", "idle")
    listing.write(notice)
    shutil.rmtree(notices)
    listing.write(notice)
    assert [found.id for found in read_notices()] == [notice.id]


@pytest.mark.parametrize("text", ["", "[]", '{"kind": "of another release"}', "\udcff"])
def test_a_notice_that_cannot_be_read_is_passed_over(notices, text):
    folder.Listing().write(Notice("engine", "one", "idle", id="one"))
    (notices / "one.json").write_bytes(os.fsencode(text))
    assert read_notices() == []


@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's"])
def test_a_folder_that_is_not_private_stops_an_idler_but_no_trainer(notices, monkeypatch, fault):
    if fault == "open to others":
        notices.chmod(0o777)
    elif fault == "a link":
        notices.symlink_to(notices.rename(notices.with_name("elsewhere")))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    process.Process().publish(["a"], 1, 0)
    with pytest.raises(MemorySaverError, match=r"TMS_IDLE_SLEEP cannot work.*only user"):
        Idler("one", "dp0", logging.getLogger())
    assert list(notices.parent.glob("*/*.bell")) == []


def test_stats_shows_each_engine_once_and_each_trainer(notices, capsys):
    assert cli.main(["stats"]) == 0
    assert capsys.readouterr().out.startswith("No engine or trainer")

    trainer, ranks = process.Process(), [process.Process(), process.Process()]
    trainer.publish(["a"], 0, 3 * GIB)
    for rank in ranks:
        rank.serves_engine("a rank")
        rank.outside_tags = lambda: (GIB, 0)
        rank.publish(["a"], 4 * GIB, 0)
    idler = Idler("vLLM my/\x1b[2Jmodel", "dp0", logging.getLogger())
    idler.ready([Footprint("a", rank.notice.id, GIB, 4 * GIB, GIB, 0) for rank in ranks])
    idler.hold("request")
    idler.poll(busy=True)

    assert cli.main(["stats", "--json"]) == 0
    engine, paused = json.loads(capsys.readouterr().out)["processes"]
    assert (engine["state"], engine["held_bytes"], engine["idle_seconds"]) == (
        "busy",
        10 * GIB,
        None,
    )
    assert (paused["state"], paused["released_bytes"]) == ("paused", 3 * GIB)
    assert paused["idle_seconds"] >= 0
    assert cli.main(["stats"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:4] == ["0", "engine", "vLLM", r"my/\x1b[2Jmodel"]
    assert lines[-1] == "GPU 0 has 100.00 GiB of 100.00 GiB free."


@pytest.mark.fake
def test_the_saver_keeps_a_trainers_notice_up_to_date(notices, saver, tag, monkeypatch):
    from tests.support import MiB, allocate

    monkeypatch.setattr(process.this_process(), "_listing", folder.Listing())
    tensor = allocate(saver, tag, "cuda", 64 * MiB)
    (active,) = read_notices()
    saver.pause(tag)
    (paused,) = read_notices()
    assert FAKE_GPUS[0] in active.gpus and active.pid == os.getpid()
    assert active.held_bytes - paused.held_bytes >= tensor.nbytes
    assert paused.released_bytes - active.released_bytes >= tensor.nbytes
