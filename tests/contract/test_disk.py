"""The disk tier: private files, the host budget, and disks that are full, odd or damaged."""

import ctypes
import errno
import fcntl
import os
import stat
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support import CHUNK, MiB, backup_files, holds, is_mapped, noise, place, settle, weights
from tests.system_calls import failing, intercepted, refuse
from tms_integrations import BackupError

SIZE = 8 * CHUNK
DATA = noise(SIZE)


@pytest.fixture
def tensor(saver, tag, device, folder):
    return place(saver, tag, device, DATA, keep="disk")


def round_trip(saver, tag, tensor, data=DATA):
    saver.pause(tag)
    assert not is_mapped(tensor)
    saver.resume(tag)
    assert holds(tensor, data)


def refused(saver, tag, tensor, match):
    """Checks that a pause raises BackupError and leaves the tensor as it was."""
    with pytest.raises(BackupError, match=match) as caught:
        saver.pause(tag)
    assert tag in str(caught.value) and "TMS_DISK_BACKUP_DIR" in str(caught.value)
    assert saver.stats()[tag].state == "active" and holds(tensor, DATA)


def test_files_are_private_and_unnamed_and_others_are_left_alone(saver, tag, device, folder):
    bystander = folder / ".tms-backup-abcdef"
    bystander.write_text("not ours")
    tensor = place(saver, tag, device, DATA, keep="disk")
    saver.pause(tag)
    (file,) = backup_files(folder)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not os.get_inheritable(int(file.name))
    stats = saver.stats()[tag]
    assert (stats.host_bytes, stats.disk_bytes) == (0, SIZE)
    assert list(folder.iterdir()) == [bystander]
    del tensor
    settle()
    saver.resume(tag)
    assert backup_files(folder) == [] and bystander.read_text() == "not ours"


def test_a_file_system_without_unnamed_files_is_left_empty_too(saver, tag, tensor, folder):
    with failing("open", errno.EOPNOTSUPP) as failures:
        saver.pause(tag)
    assert failures and len(backup_files(folder)) == 1 and list(folder.iterdir()) == []
    saver.resume(tag)
    assert holds(tensor, DATA)


def test_unchanged_chunks_are_not_written_again(saver, tag, tensor):
    round_trip(saver, tag, tensor)
    data, written = DATA.clone(), []
    data[5 * CHUNK] += 1
    tensor.copy_(data)
    with intercepted("pwrite", lambda real, *call: written.append(call[2]) or real(*call)):
        round_trip(saver, tag, tensor, data)
    assert written == [CHUNK]


@pytest.mark.parametrize("name", ["sp ace", "ünï ☃", "%s{0}$(x);'\"", "-rf"])
def test_a_folders_name_is_only_text(saver, tag, tensor, tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / name))
    round_trip(saver, tag, tensor)
    assert backup_files(tmp_path / name)


def test_the_folder_may_change_at_any_time(saver, tag, tensor, folder, tmp_path, monkeypatch):
    saver.pause(tag)
    (tmp_path / "other").mkdir()
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / "other"))
    saver.resume(tag)
    round_trip(saver, tag, tensor)
    assert backup_files(tmp_path / "other") and not backup_files(folder)


def test_a_folder_that_is_removed_during_the_pause_loses_nothing(saver, tag, tensor, folder):
    saver.pause(tag)
    folder.rmdir()
    saver.resume(tag)
    assert holds(tensor, DATA)


@pytest.mark.parametrize("problem", ["missing", "a file"])
def test_a_bad_folder_is_refused_before_anything_is_unmapped(saver, tag, tensor, folder, problem):
    folder.rmdir()
    if problem == "a file":
        folder.touch()
    refused(saver, tag, tensor, folder.name)
    folder.unlink(missing_ok=True)
    folder.mkdir()
    round_trip(saver, tag, tensor)


def test_a_disk_that_is_too_small_is_refused_with_both_sizes(saver, tag, tensor):
    def nearly_full(real, descriptor, result):
        status = real(descriptor, result)
        fields = (ctypes.c_long * 5).from_address(result)
        fields[2:5] = [10**6, 1, 1]  # f_blocks, f_bfree, f_bavail
        return status

    with intercepted("fstatfs", nearly_full):
        refused(saver, tag, tensor, r"16\.0+ MiB.* free")
    round_trip(saver, tag, tensor)


@pytest.mark.parametrize("call", ["fallocate", "pwrite"])
def test_a_disk_that_fills_up_half_way_loses_nothing(saver, tag, tensor, folder, call):
    with failing(call, errno.ENOSPC, nth=4):
        refused(saver, tag, tensor, "No space left")
    assert backup_files(folder) == []
    round_trip(saver, tag, tensor)


def test_space_is_reserved_before_the_first_write(saver, tag, tensor):
    calls = []
    settle()  # freeing an earlier test's backup calls fallocate too
    with (
        intercepted("fallocate", lambda real, *call: calls.append(call[3]) or real(*call)),
        intercepted("pwrite", lambda real, *call: calls.append("write") or real(*call)),
    ):
        saver.pause(tag)
    assert sum(calls[: calls.index("write")]) == SIZE


@pytest.mark.parametrize("offset", [0, 3 * CHUNK + 77, SIZE - 1])
def test_a_damaged_chunk_is_an_error_and_never_wrong_data(saver, tag, tensor, folder, offset):
    def flip():
        with open(*backup_files(folder), "r+b", buffering=0) as file:
            byte = os.pread(file.fileno(), 1, offset)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)
            os.fsync(file.fileno())

    saver.pause(tag)
    flip()
    with pytest.raises(BackupError, match=f"{tag}.*damaged"):
        saver.resume(tag)
    assert saver.stats()[tag].state == "paused" and not is_mapped(tensor)
    with pytest.raises(BackupError, match="damaged"):
        saver.get_cpu_backup(tensor)
    flip()
    saver.resume(tag)
    assert holds(tensor, DATA)


def test_a_tag_with_a_truncated_file_can_be_dropped_and_used_again(saver, tag, device, folder):
    tensor = place(saver, tag, device, DATA, keep="disk")
    saver.pause(tag)
    os.truncate(*backup_files(folder), SIZE // 2)
    with pytest.raises(BackupError, match="damaged"):
        saver.resume(tag)
    del tensor
    saver.resume(tag)
    round_trip(saver, tag, place(saver, tag, device, DATA, keep="disk"))


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def test_transfers_bypass_the_page_cache(saver, tag, tensor, folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct I/O")
    round_trip(saver, tag, tensor)
    assert is_direct(int(backup_files(folder)[0].name))


def test_a_file_system_that_refuses_direct_io_gets_buffered_io(saver, tag, tensor, folder):
    with failing("fcntl", errno.EINVAL), failing("fallocate", errno.EOPNOTSUPP):
        round_trip(saver, tag, tensor)
    assert not is_direct(int(backup_files(folder)[0].name))


@pytest.mark.parametrize("call", ["pwrite", "pread"])
def test_so_does_one_that_refuses_only_the_transfers(saver, tag, tensor, call):
    def buffered_only(real, descriptor, *rest):
        return refuse(errno.EINVAL) if is_direct(descriptor) else real(descriptor, *rest)

    with intercepted(call, buffered_only):
        round_trip(saver, tag, tensor)


@pytest.mark.parametrize("call", ["pwrite", "pread"])
def test_short_and_interrupted_transfers_are_completed(saver, tag, tensor, call):
    with intercepted(
        call, lambda real, file, at, size, offset: real(file, at, min(size, MiB), offset)
    ):
        round_trip(saver, tag, tensor)
    with failing(call, errno.EINTR, nth=2) as failures:
        round_trip(saver, tag, tensor.copy_(DATA.flip(0)), DATA.flip(0))
    assert failures


def test_a_late_error_of_buffered_io_still_comes_before_the_unmapping(saver, tag, tensor):
    with failing("fcntl", errno.EINVAL), failing("fdatasync", errno.EIO):
        refused(saver, tag, tensor, "Input/output error")


def test_tmpfs_works_with_one_warning(saver, tag, tensor, monkeypatch, warned):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is no tmpfs here")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        monkeypatch.setenv("TMS_DISK_BACKUP_DIR", in_memory)
        round_trip(saver, tag, tensor)
        round_trip(saver, tag, tensor)
    (message,) = warned()
    assert "tmpfs" in message and in_memory in message


def budget(saver, monkeypatch, nbytes):
    """Leaves this much of the host budget beyond what other tests' tags hold."""
    settle()
    saver.resume()
    taken = sum(stats.host_bytes for stats in saver.stats().values())
    monkeypatch.setenv("TMS_HOST_LIMIT", str(taken + nbytes))


@pytest.mark.cuda
@pytest.mark.parametrize("mebibytes", [0, 1, 10, 70])
def test_what_the_budget_cannot_hold_spills_to_disk(saver, tag, monkeypatch, mebibytes):
    data = torch.cat([weights(40 * MiB), noise(60 * MiB)])
    tensor = place(saver, tag, "cuda", data)
    budget(saver, monkeypatch, mebibytes * MiB)
    saver.pause(tag)
    stats = saver.stats()[tag]
    assert mebibytes * MiB - CHUNK < stats.host_bytes <= mebibytes * MiB
    assert 0 < stats.disk_bytes <= stats.last_move_bytes - stats.host_bytes + 2 * CHUNK
    assert stats.last_move_bytes < 0.9 * data.nbytes and holds(saver.get_cpu_backup(tensor), data)
    saver.resume(tag)
    saver.pause(tag)
    assert saver.stats()[tag].last_move_bytes == 0
    saver.resume(tag)
    assert holds(tensor, data)


@pytest.mark.cuda
def test_all_tags_share_the_budget(saver, new_tag, monkeypatch):
    tags = new_tag(), new_tag()
    tensors = [place(saver, tag, "cuda", DATA) for tag in tags]
    budget(saver, monkeypatch, SIZE * 3 // 2)
    for tag, tensor in zip(tags, tensors, strict=True):
        round_trip(saver, tag, tensor)
    places = [(saver.stats()[tag].host_bytes, saver.stats()[tag].disk_bytes) for tag in tags]
    assert places == [(SIZE, 0), (SIZE // 2, SIZE // 2)]


@pytest.mark.cuda
def test_the_budget_may_change_between_cycles(saver, tag, monkeypatch):
    tensor = place(saver, tag, "cuda", DATA)
    settle()
    others = sum(stats.host_bytes for stats in saver.stats().values())
    for limit in SIZE, CHUNK, 0, 5 * CHUNK, SIZE:
        monkeypatch.setenv("TMS_HOST_LIMIT", str(others + limit))
        round_trip(saver, tag, tensor)
        stats = saver.stats()[tag]
        assert (stats.host_bytes, stats.disk_bytes) == (limit, SIZE - limit)
