"""Seeded properties of the CPU codec."""

import numpy as np
import pytest

from tests.native import reference
from tests.native.reference import CHUNK_BYTES, CHUNKS, COLUMNS, ROW_BYTES, VALUES, chunk_of


def pack_by_the_book(chunk, base):
    """The layout as format.h describes it."""
    values = chunk.reshape(-1, 4, COLUMNS, 8).transpose(0, 2, 1, 3).reshape(-1, COLUMNS, 32)
    rests = (values >> 8 & 0x80 | values & 0x7F).astype(np.uint8)
    exponents = (values >> 7 & 0xFF).astype(np.int16)
    codes = np.where((exponents >= base) & (exponents < base + 7), exponents - base, 7)
    planes = np.stack([codes >> plane & 1 for plane in range(3)], axis=1).astype(np.uint8)
    body = np.concatenate(
        [
            rests.reshape(-1, COLUMNS, 2, 16).transpose(0, 2, 1, 3).ravel(),
            np.packbits(planes, axis=-1, bitorder="little").ravel(),
            exponents[codes == 7].astype(np.uint8),
        ]
    )
    return np.pad(body, (0, -len(body) % ROW_BYTES))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", CHUNKS)
def test_a_surveyed_chunk_round_trips(kind, seed):
    chunk, key = chunk_of(kind, seed), reference.make_key(seed)
    entry = reference.survey(key, chunk)
    assert entry["escapes"] == reference.escapes_of(chunk, entry["base"], entry["wide"])
    assert entry["nonzero"] == chunk.any()
    assert int(entry["hash"][1]) << 64 | int(entry["hash"][0]) == reference.hash_of(key, chunk)
    packed = reference.pack(chunk, entry["base"], entry["wide"])
    assert np.array_equal(reference.unpack(packed, entry["base"], entry["wide"]), chunk)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("base", [0, 1, 120, 248, 249])
def test_every_bit_pattern_round_trips_from_any_base(base, wide):
    chunk = chunk_of("every_pattern", base)
    assert np.array_equal(reference.unpack(reference.pack(chunk, base, wide), base, wide), chunk)


@pytest.mark.parametrize("kind", ["weights", "noise", "burst_of_escapes", "subnormals"])
def test_the_layout_is_the_one_that_the_format_describes(kind):
    chunk = chunk_of(kind, 0)
    base = int(reference.survey(reference.make_key(0), chunk)["base"])
    assert np.array_equal(reference.pack(chunk, base), pack_by_the_book(chunk, base))


@pytest.mark.parametrize("seed", range(10))
def test_normal_weights_of_any_scale_shrink_to_about_seven_tenths(seed):
    entry = reference.survey(reference.make_key(0), chunk_of("weights", seed))
    assert 0.68 < reference.packed_bytes(entry["escapes"], entry["wide"]) / CHUNK_BYTES < 0.72


def test_the_wide_layout_is_the_one_that_the_format_describes():
    chunk = chunk_of("fp32", 0)
    base = int(reference.survey(reference.make_key(0), chunk)["base"])
    halves = chunk.reshape(-1, 2, COLUMNS, 4, 2).transpose(4, 0, 2, 1, 3).reshape(2, -1)
    expected = np.concatenate([halves[0].view(np.uint8), pack_by_the_book(halves[1], base)])
    assert np.array_equal(reference.pack(chunk, base, wide=True), expected)


@pytest.mark.parametrize("scale", [1e-12, 3e-5, 0.02, 700])
def test_normal_fp32_of_any_scale_takes_the_wide_form_and_shrinks(scale):
    values = np.random.default_rng(0).normal(0, scale, VALUES // 2).astype(np.float32)
    entry = reference.survey(reference.make_key(0), values)
    assert entry["wide"]
    assert 0.84 < reference.packed_bytes(entry["escapes"], wide=True) / CHUNK_BYTES < 0.86


def test_the_survey_shows_that_noise_would_grow():
    entry = reference.survey(reference.make_key(0), chunk_of("noise", 0))
    assert reference.packed_bytes(entry["escapes"], entry["wide"]) > CHUNK_BYTES


@pytest.mark.parametrize("wide", [False, True])
def test_a_job_stays_inside_its_size_when_the_data_has_more_escapes_than_surveyed(wide):
    size = reference.packed_bytes(100, wide)
    room = np.full(size + VALUES, 0xEE, np.uint8)
    reference.pack_into(room[:size], chunk_of("noise", 0), 120, wide)
    assert (room[size:] == 0xEE).all()
    first = reference.unpack(room[:size], 120, wide)
    room[size:] = 0x11
    assert np.array_equal(reference.unpack(room[:size], 120, wide), first)
