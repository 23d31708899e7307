"""What backups cost the host, and what happens when it has too little."""

import errno

import pytest

from tests.support import (
    GiB,
    MiB,
    allocate,
    holds,
    host_bytes,
    is_mapped,
    kept_bytes,
    noise,
    open_files,
    place,
    real_gpu,
    settle,
)
from tests.system_calls import failing, system_files
from tms_integrations import BackupError

SLACK = 24 * MiB


def warm_up(saver, tag, device):
    """Pays for the buffers that a process takes once."""
    tensor = place(saver, tag, device, noise(16 * MiB), keep="disk")
    saver.pause(tag)
    saver.resume(tag)
    del tensor


@pytest.mark.cuda
def test_a_thousand_backups_take_the_memory_of_one(saver, new_tag, monkeypatch):
    size, cycles = (int(2.1 * GiB), 1000) if real_gpu() else (66 * MiB, 20)
    warm_up(saver, new_tag(), "cuda")
    tag, piece = new_tag(), noise(3 * MiB)
    tensor, source = allocate(saver, tag, "cuda", size), piece.cuda()
    for part in tensor.split(len(piece)):
        part.copy_(source[: len(part)])
    settle()
    baseline, files = host_bytes(), len(open_files())
    for cycle in range(cycles):
        tensor[cycle * MiB :][:1000].copy_(source[cycle:][:1000])
        saver.pause(tag)
        saver.resume(tag)
        if cycle in (0, cycles // 2, cycles - 1):
            assert abs(host_bytes() - baseline - size) <= SLACK, cycle
    assert len(open_files()) == files
    monkeypatch.setenv("TMS_RETAIN_CPU_BACKUP", "0")
    saver.pause(tag)
    saver.resume(tag)
    assert host_bytes() - baseline <= SLACK and saver.stats()[tag].host_bytes == 0


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_backups_are_retained_unless_that_is_turned_off(run_python, device, keep):
    run_python(f"""
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        data = noise(12 * MiB)
        tensor = place(saver, "a", "{device}", data, "{keep}")
        assert saver.retain_cpu_backup
        for retained in data.nbytes, 0, 0:
            saver.pause()
            assert kept_bytes(saver.stats()["a"]) == data.nbytes
            saver.resume()
            assert kept_bytes(saver.stats()["a"]) == retained and holds(tensor, data)
            saver.retain_cpu_backup = False
    """)


def test_a_disk_backup_takes_next_to_no_host_memory(saver, new_tag, device):
    warm_up(saver, new_tag(), device)
    tag, data = new_tag(), noise(128 * MiB)
    tensor = place(saver, tag, device, data, keep="disk")
    before = host_bytes() - (data.nbytes if device == "cpu" else 0)
    saver.pause(tag)
    assert host_bytes() - before <= SLACK and kept_bytes(saver.stats()[tag]) == tensor.nbytes


@pytest.mark.cuda
def test_zeros_take_no_host_memory(saver, new_tag):
    warm_up(saver, new_tag(), "cuda")
    tag = new_tag()
    tensor = place(saver, tag, "cuda", noise(128 * MiB).zero_())
    before = host_bytes()
    saver.pause(tag)
    assert host_bytes() - before <= SLACK and not is_mapped(tensor)


SHORTAGES = {
    "system": {"/proc/meminfo": "MemTotal: 999999999 kB\nMemAvailable: 10240 kB\n"},
    "cgroup": {
        "/proc/meminfo": "MemAvailable: 999999999 kB\n",
        "/proc/self/cgroup": "0::/job\n",
        "/sys/fs/cgroup/job/memory.max": f"{64 * GiB}\n",
        "/sys/fs/cgroup/job/memory.current": f"{64 * GiB - 10 * MiB}\n",
    },
}


@pytest.mark.cuda
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_backup_that_cannot_fit_is_refused_and_the_remedy_works(
    saver, tag, tmp_path, shortage, monkeypatch
):
    data = noise(16 * MiB)
    tensor = place(saver, tag, "cuda", data)
    with system_files(tmp_path, SHORTAGES[shortage]):
        with pytest.raises(BackupError, match=rf"{tag}.*16\.0+ MiB.*10\.0+ MiB.*TMS_HOST_LIMIT"):
            saver.pause(tag)
        assert isinstance(saver.prepare(tag).exception(60), BackupError)
        assert holds(tensor, data) and saver.stats()[tag].host_bytes == 0
        monkeypatch.setenv("TMS_HOST_LIMIT", "0")
        saver.pause(tag)
        saver.resume(tag)
    assert holds(tensor, data)


@pytest.mark.cuda
def test_a_pause_works_where_it_cannot_book(saver, tag):
    data = noise(16 * MiB)
    tensor = place(saver, tag, "cuda", data)
    with failing("fcntl", errno.ENOLCK) as failures:
        saver.pause(tag)
    saver.resume(tag)
    assert failures and holds(tensor, data)


@pytest.mark.cuda
def test_a_refused_mapping_is_a_backup_error(saver, tag):
    data = noise(16 * MiB)
    tensor = place(saver, tag, "cuda", data)
    with failing("mmap", errno.ENOMEM), pytest.raises(BackupError, match="host memory"):
        saver.pause(tag)
    assert holds(tensor, data)


@pytest.mark.fake
def test_a_driver_that_will_not_pin_still_gets_a_backup(saver, tag, fake):
    data = noise(16 * MiB)
    tensor = place(saver, tag, "cuda", data)
    with fake.failing("cuMemHostRegister", times=1000):
        saver.pause(tag)
        saver.resume(tag)
    assert holds(tensor, data)


@pytest.mark.fake
def test_pinning_has_a_switch(saver, tag, fake, monkeypatch):
    monkeypatch.setenv("TMS_PIN", "0")
    tensor = place(saver, tag, "cuda", noise(16 * MiB))
    with fake.recording() as calls:
        saver.pause(tag)
    assert "cuMemHostRegister" not in calls and saver.stats()[tag].host_bytes == tensor.nbytes
