"""The core's CPU hash and codec, callable on NumPy arrays, and chunks to try them on."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from tests.fake_cuda import build

COLUMNS, ROWS, ROW_BYTES = 512, 256, 8192
CHUNK_BYTES = ROWS * ROW_BYTES
VALUES = CHUNK_BYTES // 2
BATCH_JOBS = 32
SURVEY = np.dtype(
    [
        ("address", "u8"),
        ("hash", "u8", 2),
        ("base", "u4"),
        ("escapes", "u4"),
        ("nonzero", "u4"),
        ("wide", "u4"),
    ],
    align=True,
)
JOB = np.dtype(
    [("plain", "u8"), ("packed", "u8"), ("packed_bytes", "u4"), ("base", "u2"), ("wide", "u2")]
)


@functools.cache
def library():
    sources = [Path(__file__).with_name("codec_exports.cpp"), build.CORE / "codec/reference.cpp"]

    def make(folder):
        flags = ["-std=c++17", "-O3", "-shared", "-fPIC", f"-I{build.CORE}"]
        build.run(build.CXX, *flags, *sources, "-o", folder / "codec.so")

    folder = build.cached("codec", [*sources, *build.CORE.glob("codec/*.h")], make)
    loaded = ctypes.CDLL(str(folder / "codec.so"))
    loaded.process_key.restype = ctypes.c_void_p
    return loaded


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def make_key(seed):
    return np.random.default_rng(seed).integers(0, 256, library().key_size(), np.uint8)


def hash_of(key, data):
    out = np.zeros(2, np.uint64)
    library().hash(pointer(key), pointer(data), ctypes.c_size_t(data.nbytes), pointer(out))
    return int(out[1]) << 64 | int(out[0])


def survey(key, chunk):
    entry = np.zeros(1, SURVEY)
    entry["address"] = chunk.ctypes.data
    library().survey(pointer(key), pointer(entry))
    return entry[0]


def packed_bytes(escapes, wide=False):
    return library().packed_bytes(int(escapes), bool(wide))


def pack_into(packed, chunk, base, wide=False):
    job = np.array([(chunk.ctypes.data, packed.ctypes.data, packed.nbytes, base, wide)], JOB)
    library().pack(pointer(job))
    return packed


def escapes_of(chunk, base, wide=False):
    exponents = ((chunk[1::2] if wide else chunk) >> 7 & 0xFF).astype(int)
    return int(((exponents < base) | (exponents > int(base) + 6)).sum())


def pack(chunk, base, wide=False):
    size = packed_bytes(escapes_of(chunk, base, wide), wide)
    return pack_into(np.full(size, 0xEE, np.uint8), chunk, base, wide)


def unpack(packed, base, wide=False):
    chunk = np.full(VALUES, 0xEEEE, np.uint16)
    job = np.array([(chunk.ctypes.data, packed.ctypes.data, packed.nbytes, base, wide)], JOB)
    library().unpack(pointer(job))
    return chunk


def _bf16(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _fp32(rng):
    return rng.normal(0, 0.02, VALUES // 2).astype(np.float32)


def _noise(rng):
    return rng.integers(0, 1 << 16, VALUES, np.uint16)


def _weights(rng):
    return _bf16(rng.normal(0, 10.0 ** rng.uniform(-6, 3), VALUES))


def _with_exponents(low, high):
    return lambda rng: _noise(rng) & 0x807F | rng.integers(low, high, VALUES, np.uint16) << 7


def _burst(rng):
    chunk = _weights(rng)
    start, length = rng.integers(VALUES - 70_000), rng.integers(1, 70_000)
    chunk[start : start + length] = _noise(rng)[:length]
    return chunk


def _one_value(rng):
    chunk = np.zeros(VALUES, np.uint16)
    chunk[rng.integers(VALUES)] = 1 << rng.integers(16)
    return chunk


CHUNKS = {
    "weights": _weights,
    "noise": _noise,
    "every_pattern": lambda rng: rng.permutation(VALUES).astype(np.uint16),
    "zeros": lambda rng: np.zeros(VALUES, np.uint16),
    "negative_zeros": lambda rng: np.full(VALUES, 0x8000, np.uint16),
    "all_ones": lambda rng: np.full(VALUES, 0xFFFF, np.uint16),
    "one_value": _one_value,
    "subnormals": _with_exponents(0, 8),
    "infinities_and_nans": _with_exponents(248, 256),
    "burst_of_escapes": _burst,
    "sparse": lambda rng: _weights(rng) * (rng.random(VALUES) < 0.5),
    "fp32": lambda rng: _fp32(rng).view(np.uint16),
    "fp32_squares": lambda rng: (_fp32(rng) ** 2).view(np.uint16),
    "fp32_from_bf16": lambda rng: (_fp32(rng).view(np.uint32) & 0xFFFF0000).view(np.uint16),
    "fp16": lambda rng: rng.normal(0, 0.02, VALUES).astype(np.float16).view(np.uint16),
}


def chunk_of(kind, seed):
    return CHUNKS[kind](np.random.default_rng(seed))
