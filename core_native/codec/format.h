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
//
// The wide form is for fp32, whose upper half is a bf16 value. Each two rows give one row of upper
// halves and one of lower halves, eight to a column and in address order. The 128 rows of lower
// halves come first, as they are. Then come the rows of upper halves, packed as above.
#pragma once

namespace tmsi {
namespace codec {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kColumns = 512;
constexpr u32 kRows = 256;
constexpr u32 kRowBytes = kColumns * 16;
constexpr u32 kChunkBytes = kRows * kRowBytes;
constexpr u32 kChunkValues = kChunkBytes / 2;
constexpr u32 kTileRows = 4;
constexpr u32 kEscape = 7;  // the code, and so also the number of exponents that need no escape
constexpr u32 kHashRounds = 3;
constexpr u32 kBatchJobs = 32;

// The number of tiles, and the offset of each part of a packed chunk.
template <bool kWide>
struct Layout {
  static constexpr u32 kValues = kWide ? kChunkValues / 2 : kChunkValues;
  static constexpr u32 kTiles = kValues / (kColumns * 32);
  static constexpr u32 kMantissasAt = kWide ? kChunkBytes / 2 : 0;
  static constexpr u32 kCodesAt = kMantissasAt + kValues;
  static constexpr u32 kEscapesAt = kCodesAt + kValues / 8 * 3;
};

// The survey picks the wide form if that has this many fewer escapes in its sample, which makes up
// for the longer fixed part. The sample is one row's worth of the chunk.
constexpr u32 kWideCost = (Layout<true>::kEscapesAt - Layout<false>::kEscapesAt) / kRows;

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
  u32 wide;     // 0 or 1
};

struct Job {
  u64 plain;
  u64 packed;
  u32 packed_bytes;  // a limit, which holds even if the data changed after the survey
  u16 base;
  u16 wide;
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
