"""Seeded properties of the CPU hash."""

import ctypes

import numpy as np
import pytest

from tests.native import reference
from tests.native.reference import (
    CHUNK_BYTES,
    COLUMNS,
    ROW_BYTES,
    ROWS,
    chunk_of,
    hash_of,
    make_key,
)

SEEDS = range(3)


def hash_by_the_book(key, data):
    """The hash as format.h describes it, in Python's own integers."""
    words = data.view(np.uint32).reshape(-1, 1, COLUMNS, 4)
    row_keys = key[: ROWS * 3 * 16].view(np.uint32).reshape(ROWS, 3, 1, 4)
    terms = (words + row_keys[: len(words)]).astype(np.uint64)
    sums = (terms[..., 0] * terms[..., 1] + terms[..., 2] * terms[..., 3]).sum(axis=0)
    column_words = np.ascontiguousarray(sums.T).view(np.uint32).ravel().tolist()
    column_keys = key[ROWS * 3 * 16 :].view(np.uint64).reshape(-1, 2).tolist()
    products = (
        w * (high << 64 | low) for w, (low, high) in zip(column_words, column_keys, strict=True)
    )
    return sum(products) % 2**128


@pytest.mark.parametrize("kind", ["noise", "weights", "zeros", "all_ones"])
@pytest.mark.parametrize("rows", [1, 177, ROWS])
def test_it_is_the_hash_that_the_format_describes(kind, rows):
    key, data = make_key(rows), chunk_of(kind, rows)[: rows * ROW_BYTES // 2]
    assert hash_of(key, data) == hash_by_the_book(key, data)


@pytest.mark.parametrize("kind", ["zeros", "all_ones", "weights"])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_flipped_bit_gives_another_hash(kind, seed):
    key, data = make_key(seed), chunk_of(kind, seed).view(np.uint8)
    bits = {0, CHUNK_BYTES * 8 - 1, *np.random.default_rng(seed).integers(0, CHUNK_BYTES * 8, 60)}
    hashes = {hash_of(key, data)}
    for bit in bits:
        data[bit // 8] ^= 1 << bit % 8
        hashes.add(hash_of(key, data))
        data[bit // 8] ^= 1 << bit % 8
    assert len(hashes) == len(bits) + 1


@pytest.mark.parametrize("piece", [2, 4, 8, 16, 512, ROW_BYTES, CHUNK_BYTES // 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_position_counts(piece, seed):
    key, data = make_key(seed), chunk_of("noise", seed)
    before = hash_of(key, data)
    pieces = data.view(np.uint8).reshape(-1, piece)
    first = 2 * np.random.default_rng(seed).integers(len(pieces) // 2)
    pieces[[first, first + 1]] = pieces[[first + 1, first]]
    assert hash_of(key, data) != before


@pytest.mark.parametrize("distance", [1, 2, 4, COLUMNS * 4])
def test_changes_that_cancel_in_a_sum_or_an_xor_are_seen(distance):
    key, words = make_key(0), chunk_of("noise", 0).view(np.uint32)
    moved, flipped = words.copy(), words.copy()
    moved[[0, distance]] += np.array([1, 2**32 - 1], np.uint32)
    flipped[[0, distance]] ^= 1 << 31
    assert len({hash_of(key, data) for data in (words, moved, flipped)}) == 3


def test_all_128_bits_depend_on_the_data():
    key, row = make_key(0), np.zeros(ROW_BYTES // 4, np.uint32)
    ones = np.zeros(128)
    for value in range(1000):
        row[7] = value
        ones += np.array(list(f"{hash_of(key, row):0128b}"), int)
    assert ones.min() > 400 and ones.max() < 600


def test_each_process_draws_its_own_key(run_python):
    def tail():
        library = reference.library()
        return ctypes.string_at(library.process_key(), library.key_size())[-32:].hex()

    other = run_python(
        """
        import ctypes
        from tests.native.reference import library
        print(ctypes.string_at(library().process_key(), library().key_size())[-32:].hex())
    """,
        fresh=True,
    )
    assert tail() == tail() != other.stdout.strip()
