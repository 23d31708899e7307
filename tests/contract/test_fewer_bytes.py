"""Skipping, zero chunks and packing: fewer bytes move, and every bit still comes back."""

import ctypes

import pytest
import torch

from tests.native.reference import CHUNKS, chunk_of
from tests.support import CHUNK, MiB, holds, kept_bytes, noise, place, weights, zeros

SIZE = 8 * CHUNK


def cycle(saver, tag, tensor, data):
    """Pauses, resumes and checks the contents. Returns the stats of the pause."""
    saver.pause(tag)
    stats = saver.stats()[tag]
    saver.resume(tag)
    assert holds(tensor, data)
    return stats


@pytest.fixture(params=["host", "disk"])
def keep(request):
    return request.param


def test_an_unchanged_pause_moves_nothing(saver, tag, device, keep):
    data = noise(SIZE)
    tensor = place(saver, tag, device, data, keep)
    assert cycle(saver, tag, tensor, data).last_move_bytes == SIZE
    assert saver.stats()[tag].last_move_bytes == SIZE
    assert cycle(saver, tag, tensor, data).last_move_bytes == 0


@pytest.mark.parametrize("offset", [0, CHUNK - 1, CHUNK, 3 * CHUNK + 12_345, SIZE - 1])
def test_one_changed_bit_moves_one_chunk(saver, tag, device, keep, offset):
    data = noise(SIZE)
    tensor = place(saver, tag, device, data, keep)
    cycle(saver, tag, tensor, data)
    data[offset] ^= 1
    tensor.copy_(data)
    assert cycle(saver, tag, tensor, data).last_move_bytes == CHUNK


def test_chunks_that_trade_places_are_seen(saver, tag, device, keep):
    data = noise(SIZE)
    tensor = place(saver, tag, device, data, keep)
    cycle(saver, tag, tensor, data)
    data = data.roll(CHUNK)
    cycle(saver, tag, tensor.copy_(data), data)


def test_a_change_that_is_undone_after_a_pause_is_seen(saver, tag, device, keep):
    first, second = noise(SIZE), noise(SIZE, seed=1)
    tensor = place(saver, tag, device, first, keep)
    for data in first, second, first, zeros(SIZE), first:
        cycle(saver, tag, tensor.copy_(data), data)


def test_a_write_that_torch_never_sees_is_kept(saver, tag, device):
    data, patch = weights(SIZE), noise(100)
    tensor = place(saver, tag, device, data)
    cycle(saver, tag, tensor, data)
    data[CHUNK + 7 : CHUNK + 107] = patch
    target, source = (
        ctypes.c_void_p(at) for at in (tensor.data_ptr() + CHUNK + 7, patch.data_ptr())
    )
    if device == "cpu":
        ctypes.memmove(target, source, 100)
    else:
        assert (
            ctypes.CDLL("libcuda.so.1").cuMemcpyHtoD_v2(target, source, ctypes.c_size_t(100)) == 0
        )
    cycle(saver, tag, tensor, data)


@pytest.mark.cuda
def test_a_write_by_graph_replay_is_kept(saver, tag):
    data, newer, graph = weights(SIZE), weights(SIZE, seed=1), torch.cuda.CUDAGraph()
    tensor, source = place(saver, tag, "cuda", data), newer.cuda()
    with torch.cuda.graph(graph):
        tensor.copy_(source)
    cycle(saver, tag, tensor, data)
    graph.replay()
    cycle(saver, tag, tensor, newer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_write_by_a_kernel_is_kept(saver, tag, device):
    data = weights(SIZE)
    tensor = place(saver, tag, device, data)
    cycle(saver, tag, tensor, data)
    tensor.data[:: CHUNK + 1] += 1
    data[:: CHUNK + 1] += 1
    cycle(saver, tag, tensor, data)


def test_zero_chunks_take_no_room(saver, tag, device, keep):
    data = zeros(SIZE)
    data[3 * CHUNK : 4 * CHUNK] = noise(CHUNK)
    stats = cycle(saver, tag, place(saver, tag, device, data, keep), data)
    assert stats.last_move_bytes == kept_bytes(stats) == CHUNK


def test_chunks_that_become_zero_give_their_room_back(saver, tag, device, keep):
    data = noise(8 * SIZE)
    tensor = place(saver, tag, device, data, keep)
    cycle(saver, tag, tensor, data)
    assert kept_bytes(cycle(saver, tag, tensor.copy_(data.zero_()), data)) == 0


def test_every_kind_of_data_and_every_bit_pattern_round_trips(saver, tag, device, keep):
    data = torch.cat([torch.from_numpy(chunk_of(kind, 0).view("u1")) for kind in CHUNKS])
    tensor = place(saver, tag, device, data, keep)
    for _ in range(3):
        cycle(saver, tag, tensor.copy_(data), data)
        data = data.roll(CHUNK + 2)


@pytest.mark.cuda
def test_bf16_weights_shrink(saver, tag, keep):
    data = weights(8 * SIZE)
    stats = cycle(saver, tag, place(saver, tag, "cuda", data, keep), data)
    assert 0.66 < stats.last_move_bytes / data.nbytes < 0.72
    assert kept_bytes(stats) <= 0.75 * data.nbytes
    assert saver.stats()[tag].last_move_bytes == stats.last_move_bytes


@pytest.mark.cuda
def test_fp32_weights_shrink_and_can_be_read_from_the_backup(saver, tag, keep):
    data = torch.randn(16 * MiB, generator=torch.Generator().manual_seed(0))
    tensor = place(saver, tag, "cuda", data, keep)
    stats = cycle(saver, tag, tensor, data)
    assert 0.84 < stats.last_move_bytes / data.nbytes < 0.86
    assert kept_bytes(stats) <= 0.865 * data.nbytes
    saver.pause(tag)
    assert torch.equal(saver.get_cpu_backup(tensor), data)


@pytest.mark.cuda
def test_fp32_state_whose_packed_size_drifts_stays_small(saver, tag):
    values = torch.randn(16 * MiB, generator=torch.Generator().manual_seed(0))
    tensor = place(saver, tag, "cuda", values)
    for outliers in 50, 6, 1000, 3:  # A third of them makes chunks larger than 0.9 of their size.
        data = values.clone()
        data[::outliers] *= 1e-9
        stats = cycle(saver, tag, tensor.copy_(data), data)
        assert stats.host_bytes - MiB // 4 <= stats.last_move_bytes < 0.94 * data.nbytes


@pytest.mark.fake
def test_a_drift_in_size_pins_only_the_tail_of_a_backup_again(saver, tag, fake):
    data = torch.randn(16 * MiB, generator=torch.Generator().manual_seed(0))
    tensor = place(saver, tag, "cuda", data)
    cycle(saver, tag, tensor, data)
    pinned = fake.counter("pinned_bytes")
    data[::6] *= 1e-9
    with fake.failing("cuMemHostRegister"):
        cycle(saver, tag, tensor.copy_(data), data)
    assert 0 < pinned - fake.counter("pinned_bytes") < 4 * MiB
    cycle(saver, tag, tensor, data)
    assert fake.counter("pinned_bytes") - pinned > MiB


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["fp32", "fp16", "fp8", "int4", "random"])
def test_other_data_never_costs_more_than_a_plain_copy(saver, tag, kind):
    values = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    nibbles = (values * 2.5 + 8).clamp(0, 15).to(torch.uint8)
    data = {
        "fp32": lambda: values[: SIZE // 4],
        "fp16": lambda: values[: SIZE // 2].half(),
        "fp8": lambda: values.to(torch.float8_e4m3fn),
        "int4": lambda: nibbles << 4 | nibbles.roll(1),
        "random": lambda: noise(SIZE),
    }[kind]().view(torch.uint8)
    stats = cycle(saver, tag, place(saver, tag, "cuda", data), data)
    assert 0 < stats.last_move_bytes <= SIZE and stats.host_bytes <= SIZE


def test_chunks_may_grow_and_shrink_without_the_backup_growing(saver, tag, device, keep):
    kinds = weights(SIZE), noise(SIZE), zeros(SIZE), weights(SIZE, seed=1)
    kinds[3][::50] = noise(SIZE)[::50]
    kinds[3][1::50] = noise(SIZE)[1::50]
    tensor, generator = place(saver, tag, device, kinds[0], keep), torch.Generator().manual_seed(0)
    for _ in range(12):
        picks = torch.randint(len(kinds), (SIZE // CHUNK,), generator=generator).tolist()
        data = torch.cat([kinds[pick].split(CHUNK)[index] for index, pick in enumerate(picks)])
        assert kept_bytes(cycle(saver, tag, tensor.copy_(data), data)) <= 1.25 * SIZE


def test_skipping_has_a_switch(saver, tag, device, monkeypatch):
    monkeypatch.setenv("TMS_SKIP_UNCHANGED", "off")
    data = noise(SIZE)
    tensor = place(saver, tag, device, data)
    assert [cycle(saver, tag, tensor, data).last_move_bytes for _ in range(2)] == [SIZE, SIZE]


@pytest.mark.cuda
def test_packing_has_a_switch(saver, tag, monkeypatch):
    monkeypatch.setenv("TMS_PACK", "off")
    data = weights(SIZE)
    assert cycle(saver, tag, place(saver, tag, "cuda", data), data).last_move_bytes == SIZE


@pytest.mark.parametrize("variable", ["TMS_PACK", "TMS_SKIP_UNCHANGED", "TMS_PIN"])
def test_a_switch_may_flip_at_any_time(saver, tag, device, keep, variable, monkeypatch):
    versions = weights(SIZE), torch.cat([weights(SIZE // 2), noise(SIZE // 2)])
    tensor = place(saver, tag, device, versions[0], keep)
    for version, at_pause, at_resume in (0, 1, 0), (1, 0, 1), (0, 1, 1), (0, 0, 0), (1, 1, 0):
        tensor.copy_(versions[version])
        monkeypatch.setenv(variable, str(at_pause))
        saver.pause(tag)
        monkeypatch.setenv(variable, str(at_resume))
        saver.resume(tag)
        assert holds(tensor, versions[version])


@pytest.mark.fake
def test_the_reported_bytes_are_those_that_crossed_the_link(saver, tag, fake):
    data = torch.cat([weights(SIZE), noise(SIZE), zeros(SIZE)])
    tensor = place(saver, tag, "cuda", data)
    for verb, counter in [(saver.pause, "bytes_to_host"), (saver.resume, "bytes_to_device")] * 2:
        before = fake.counter(counter)
        verb(tag)
        assert 0 <= fake.counter(counter) - before - saver.stats()[tag].last_move_bytes < MiB // 4
    assert holds(tensor, data)


@pytest.mark.fake
def test_kernels_are_loaded_before_the_first_pause(run_python):
    run_python("""
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        tensor = place(saver, "a", "cuda", weights(4 * MiB))
        with fake_cuda.driver().recording() as calls:
            saver.pause("a")
        assert "cuLaunchKernel" in calls and "cuModuleLoadData" not in calls
    """)


@pytest.mark.cuda
def test_many_blocks_of_packed_plain_and_zero_chunks_come_back(saver, tag, keep):
    """Enough for every lane to reuse its block of the staging, and for the disk's deep ring."""
    kinds = [weights(CHUNK), weights(CHUNK, seed=1), noise(CHUNK), zeros(CHUNK), weights(CHUNK, 2)]
    data = torch.cat([kinds[index % 5].roll(16 * index) for index in range(9 * 32)])
    tensor = place(saver, tag, "cuda", data, keep)
    assert cycle(saver, tag, tensor, data).last_move_bytes < 0.65 * data.nbytes


@pytest.mark.fake
def test_a_resume_shares_its_blocks_between_copy_engines_and_kernels(saver, tag, fake):
    data = noise(CHUNK).repeat(4 * 32)
    tensor = place(saver, tag, "cuda", data)
    saver.pause(tag)
    with fake.recording() as calls:
        saver.resume(tag)
    assert calls.count("cuLaunchKernel") == calls.count("cuMemcpyHtoDAsync") == 2
    assert holds(tensor, data)
