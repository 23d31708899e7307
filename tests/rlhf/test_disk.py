"""Engines on another host reload from a shared folder."""

import errno
import os

import pytest
import safetensors.torch

from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations._engines.client.http import Server
from tms_integrations.rlhf import Rollout, RolloutError


@pytest.fixture
def remote(kind, serve, monkeypatch):
    engine = serve(kind(make_weights(0)))
    monkeypatch.setattr(Server, "is_local", lambda server: server.url != engine.url)
    return engine


def test_near_and_far_replicas_share_one_pass_over_the_weights(engine, remote, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    rollout = Rollout([engine.url, remote.url], checkpoint_dir=tmp_path, bucket_size=8192)
    with rollout.step(iter(make_weights(1).items())):
        pass
    for each in (engine, remote):
        assert_holds(each, make_weights(1))
        assert each.admitting
    assert engine.buckets and not remote.buckets and remote.shards == 3
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_another_host_needs_a_folder(remote):
    with pytest.raises(RolloutError, match="pass checkpoint_dir"), Rollout(remote.url).step():
        pass
    assert remote.admitting


@pytest.mark.parametrize("folder", ["~/run 1/é&x=%20", "run 1/é&x=%20"])
def test_the_folder_is_taken_as_typed_and_others_can_read_it(remote, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    rollout, modes = Rollout(remote.url, checkpoint_dir=folder), []
    monkeypatch.chdir("/")
    remote.before[remote.reload_route] = lambda: modes.extend(
        path.stat().st_mode & 0o777 for path in (tmp_path / "run 1/é&x=%20").rglob("*")
    )
    umask = os.umask(0o022)
    try:
        rollout.update_weights(make_weights(1))
    finally:
        os.umask(umask)
    assert sorted(modes) == [0o644, 0o755]
    assert_holds(remote, make_weights(1))


def test_a_full_disk_leaves_the_engine_serving_and_no_files(remote, tmp_path, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill)
    with pytest.raises(OSError, match="No space"):
        Rollout(remote.url, checkpoint_dir=tmp_path).update_weights(make_weights(1))
    assert remote.admitting and not os.listdir(tmp_path)


def test_a_failed_reload_holds_the_engine_until_a_retry(remote, tmp_path):
    rollout = Rollout(remote.url, checkpoint_dir=tmp_path)
    remote.fail(remote.reload_route, when="after")
    with pytest.raises(RolloutError, match="half-updated"):
        rollout.update_weights(make_weights(1))
    assert not remote.admitting and not os.listdir(tmp_path)
    rollout.update_weights(make_weights(1))
    assert remote.admitting
