// The hash and the packed format of a chunk. Both the host compiler and NVRTC read this file.
//
// A chunk is 256 rows of 512 columns of 16 bytes. On the GPU, a thread block handles a chunk and
// a thread handles a column.
//
// Hash. Each column is reduced by three NH hashes (the one in UMAC) with independent keys, to six
// 32-bit words. The hash is the sum of all columns' words, each times its own 128-bit key, modulo
// 2^128. Two different chunks collide with probability at most 2^-96 + 2^-97 over the key.
//
// Packing. The chunk is read as bf16 values. A tile is four rows, so a column has 32 values in a
// tile, numbered in address order. Exponents from `base` to `base + 6` get the 3-bit codes 0 to 6,
// and all others the code 7. A packed chunk holds, in turn:
//   mantissas  [tile][2][column][16] bytes: sign and mantissa of values 0 to 15, then of 16 to 31
//   codes      [tile][3][column] 32-bit words: bit i of word p is bit p of value i's code
//   escapes    the exponent of each value with code 7, by tile, column and value
//   zeros      up to a whole row
#pragma once

namespace tmsi {
namespace codec {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kColumns = 512;
constexpr u32 kRows = 256;
constexpr u32 kRowBytes = kColumns * 16;
constexpr u32 kChunkBytes = kRows * kRowBytes;
constexpr u32 kChunkValues = kChunkBytes / 2;
constexpr u32 kTileRows = 4;
constexpr u32 kTiles = kRows / kTileRows;
constexpr u32 kEscape = 7;  // the code, and so also the number of exponents that need no escape
constexpr u32 kCodesAt = kChunkValues;
constexpr u32 kEscapesAt = kCodesAt + kChunkValues / 8 * 3;
constexpr u32 kHashRounds = 3;
constexpr u32 kBatchJobs = 32;

// The module's global `tmsi_key`.
struct alignas(16) Key {
  u32 row[kRows][kHashRounds][4];
  u64 column[kColumns][kHashRounds * 2][2];  // low half, high half
};

struct Hash {
  u64 low;
  u64 high;
};

// tmsi_survey(Survey* table): thread block i reads table[i].address and fills in the rest.
// `base` is the lowest that leaves the fewest escapes in a sample: column i of row i % 256, for all
// i.
struct Survey {
  u64 address;
  Hash hash;
  u32 base;
  u32 escapes;
  u32 nonzero;  // 0 or 1
};

struct Job {
  u64 plain;
  u64 packed;
  u32 packed_bytes;  // a limit, which holds even if the data changed after the survey
  u32 base;
};

// tmsi_pack(Batch) and tmsi_unpack(Batch): thread block i does jobs[i].
struct Batch {
  Job jobs[kBatchJobs];
};

// tmsi_copy(Copy): any number of thread blocks share out the rows.
struct Copy {
  u64 to;
  u64 from;
  u64 rows;
};

}  // namespace codec
}  // namespace tmsi
