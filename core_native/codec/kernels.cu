// The hash, the codec and a plain copy, compiled by NVRTC. A thread block has kColumns threads.
// They use no local memory, which a launch on a full GPU might fail to get.
#include "format.h"

using namespace tmsi::codec;

extern "C" {
__device__ Key tmsi_key;
}

namespace {

constexpr u32 kWarps = kColumns / 32;
constexpr u32 kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ void add(Hash& sum, u64 low, u64 high) {
  sum.low += low;
  sum.high += high + (sum.low < low);
}

__device__ __forceinline__ void put(u32* words, uint4 vector) {
  words[0] = vector.x;
  words[1] = vector.y;
  words[2] = vector.z;
  words[3] = vector.w;
}

__device__ __forceinline__ uint4 get(const u32* words) {
  return make_uint4(words[0], words[1], words[2], words[3]);
}

__device__ __forceinline__ u32 exponent(const u32* words, u32 i) {
  return words[i / 2] >> (7 + i % 2 * 16) & 0xFF;
}

// The lower or the upper halves of two words, as one word with a's first.
__device__ __forceinline__ u32 lower(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
__device__ __forceinline__ u32 upper(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }

// Returns where this column's `count` escapes start, and advances `next` past the whole tile's.
__device__ __forceinline__ u32 claim(u32 count, u32 tile, u32& next) {
  __shared__ u32 totals[2][kWarps];  // two sets, so that a tile needs one barrier
  const u32 warp = threadIdx.x / 32;
  u32 through = count;
#pragma unroll
  for (u32 step = 1; step < 32; step *= 2) {
    const u32 below = __shfl_up_sync(kWholeWarp, through, step);
    if (threadIdx.x % 32 >= step) through += below;
  }
  if (threadIdx.x % 32 == 31) totals[tile % 2][warp] = through;
  __syncthreads();
  u32 place = next + through - count;
#pragma unroll
  for (u32 other = 0; other < kWarps; ++other) {
    const u32 total = totals[tile % 2][other];
    if (other < warp) place += total;
    next += total;
  }
  return place;
}

struct Form {
  u32 base;
  bool wide;
};

__device__ __forceinline__ Form best_form(const uint4* chunk) {
  constexpr u32 kSample = kColumns * 8;
  __shared__ u32 counts[2][256];  // of all values' exponents, and of the upper halves' alone
  __shared__ u32 best[2];
  const u32 column = threadIdx.x;
  const u32 form = column / 256;
  const u32 base = column % 256;
  counts[form][base] = 0;
  if (base == 0) best[form] = 0;
  __syncthreads();
  u32 sample[4];
  put(sample, chunk[column % kRows * kColumns + column]);
#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    atomicAdd(&counts[0][exponent(sample, i)], 1u);
    if (i % 2) atomicAdd(&counts[1][exponent(sample, i)], 1u);
  }
  __syncthreads();
  if (base + kEscape <= 256) {
    u32 covered = 0;
#pragma unroll
    for (u32 i = 0; i < kEscape; ++i) covered += counts[form][base + i];
    atomicMax(&best[form], covered << 8 | (255 - base));
  }
  __syncthreads();
  const bool wide = kSample - (best[0] >> 8) > kSample / 2 - (best[1] >> 8) + kWideCost;
  return {255 - (best[wide] & 0xFF), wide};
}

// Reads a column's part of a row of bf16 values. In the wide form those are the upper halves of two
// of the chunk's rows, and the lower halves go straight to `lows`.
template <bool kWide>
__device__ __forceinline__ uint4 load_row(const uint4* chunk, uint4* lows, u32 row) {
  if (!kWide) return chunk[row * kColumns + threadIdx.x];
  const uint4 a = chunk[row * 2 * kColumns + threadIdx.x];
  const uint4 b = chunk[(row * 2 + 1) * kColumns + threadIdx.x];
  lows[row * kColumns + threadIdx.x] =
      make_uint4(lower(a.x, a.y), lower(a.z, a.w), lower(b.x, b.y), lower(b.z, b.w));
  return make_uint4(upper(a.x, a.y), upper(a.z, a.w), upper(b.x, b.y), upper(b.z, b.w));
}

// The reverse. `low` matters only in the wide form.
template <bool kWide>
__device__ __forceinline__ void store_row(uint4* chunk, u32 row, uint4 low, uint4 high) {
  if (!kWide) {
    chunk[row * kColumns + threadIdx.x] = high;
    return;
  }
  chunk[row * 2 * kColumns + threadIdx.x] = make_uint4(lower(low.x, high.x), upper(low.x, high.x),
                                                       lower(low.y, high.y), upper(low.y, high.y));
  chunk[(row * 2 + 1) * kColumns + threadIdx.x] = make_uint4(
      lower(low.z, high.z), upper(low.z, high.z), lower(low.w, high.w), upper(low.w, high.w));
}

template <bool kWide>
__device__ __forceinline__ void pack(const Job job) {
  using L = Layout<kWide>;
  const u32 column = threadIdx.x;
  const uint4* chunk = reinterpret_cast<const uint4*>(job.plain);
  u8* packed = reinterpret_cast<u8*>(job.packed);
  uint4* mantissas = reinterpret_cast<uint4*>(packed + L::kMantissasAt);
  u32* codes = reinterpret_cast<u32*>(packed + L::kCodesAt);
  u32 next = L::kEscapesAt;
  for (u32 tile = 0; tile < L::kTiles; ++tile) {
    u32 words[16];
#pragma unroll
    for (u32 row = 0; row < kTileRows; ++row) {
      put(words + row * 4,
          load_row<kWide>(chunk, reinterpret_cast<uint4*>(packed), tile * kTileRows + row));
    }
    u32 rests[8] = {};
    u32 planes[3] = {};
#pragma unroll
    for (u32 i = 0; i < 32; ++i) {
      const u32 value = words[i / 2] >> (i % 2 * 16);
      rests[i / 4] |= ((value >> 8 & 0x80) | (value & 0x7F)) << (i % 4 * 8);
      const u32 code = min(exponent(words, i) - job.base, u32(kEscape));
#pragma unroll
      for (u32 p = 0; p < 3; ++p) planes[p] |= (code >> p & 1) << i;
    }
    mantissas[tile * 2 * kColumns + column] = get(rests);
    mantissas[(tile * 2 + 1) * kColumns + column] = get(rests + 4);
#pragma unroll
    for (u32 p = 0; p < 3; ++p) codes[(tile * 3 + p) * kColumns + column] = planes[p];

    const u32 escaped = planes[0] & planes[1] & planes[2];
    u32 place = claim(__popc(escaped), tile, next);
#pragma unroll
    for (u32 i = 0; i < 32; ++i) {
      if ((escaped >> i & 1) && place < job.packed_bytes) packed[place++] = u8(exponent(words, i));
    }
  }
  for (u32 place = next + column; place < job.packed_bytes; place += kColumns) packed[place] = 0;
}

template <bool kWide>
__device__ __forceinline__ void unpack(const Job job) {
  using L = Layout<kWide>;
  const u32 column = threadIdx.x;
  uint4* chunk = reinterpret_cast<uint4*>(job.plain);
  const u8* packed = reinterpret_cast<const u8*>(job.packed);
  const uint4* mantissas = reinterpret_cast<const uint4*>(packed + L::kMantissasAt);
  const u32* codes = reinterpret_cast<const u32*>(packed + L::kCodesAt);
  u32 next = L::kEscapesAt;
  for (u32 tile = 0; tile < L::kTiles; ++tile) {
    u32 rests[8];
    put(rests, mantissas[tile * 2 * kColumns + column]);
    put(rests + 4, mantissas[(tile * 2 + 1) * kColumns + column]);
    u32 planes[3];
#pragma unroll
    for (u32 p = 0; p < 3; ++p) planes[p] = codes[(tile * 3 + p) * kColumns + column];

    const u32 escaped = planes[0] & planes[1] & planes[2];
    const u32 first = claim(__popc(escaped), tile, next);
    // All escapes are loaded before any is used, so that their latencies overlap.
    u32 powers[32];
#pragma unroll
    for (u32 i = 0; i < 32; ++i) {
      const u32 place = first + __popc(escaped & ((1u << i) - 1));
      powers[i] = (escaped >> i & 1) && place < job.packed_bytes ? packed[place] : 0;
    }
    uint4 lows[kTileRows] = {};
#pragma unroll
    for (u32 row = 0; kWide && row < kTileRows; ++row) {
      lows[row] =
          reinterpret_cast<const uint4*>(packed)[(tile * kTileRows + row) * kColumns + column];
    }
    u32 words[16] = {};
#pragma unroll
    for (u32 i = 0; i < 32; ++i) {
      const u32 code = (planes[0] >> i & 1) | (planes[1] >> i & 1) << 1 | (planes[2] >> i & 1) << 2;
      const u32 power = code == kEscape ? powers[i] : job.base + code;
      const u32 rest = rests[i / 4] >> (i % 4 * 8);
      words[i / 2] |= ((rest & 0x80) << 8 | power << 7 | (rest & 0x7F)) << (i % 2 * 16);
    }
#pragma unroll
    for (u32 row = 0; row < kTileRows; ++row) {
      store_row<kWide>(chunk, tile * kTileRows + row, lows[row], get(words + row * 4));
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kColumns, 2) tmsi_survey(Survey* table) {
  __shared__ u64 address;
  __shared__ Hash warp_hashes[kWarps];
  __shared__ u32 warp_escapes[kWarps];
  const u32 column = threadIdx.x;
  Survey& entry = table[blockIdx.x];
  if (column == 0) address = entry.address;  // the table is in host memory, so read it only once
  __syncthreads();
  const uint4* chunk = reinterpret_cast<const uint4*>(address);
  const Form form = best_form(chunk);

  // Both values of a word are handled at once, each in its own 16 bits.
  const u32 to_code = (256 - form.base) * 0x00010001;
  constexpr u32 kToCarry = (256 - kEscape) * 0x00010001;
  u32 escapes = 0;
  u32 any = 0;
  u64 sums[kHashRounds] = {};
#pragma unroll 4
  for (u32 row = 0; row < kRows; ++row) {
    u32 w[4];
    put(w, chunk[row * kColumns + column]);
#pragma unroll
    for (u32 round = 0; round < kHashRounds; ++round) {
      const uint4 k = *reinterpret_cast<const uint4*>(tmsi_key.row[row][round]);
      sums[round] += u64(w[0] + k.x) * (w[1] + k.y) + u64(w[2] + k.z) * (w[3] + k.w);
    }
    u32 carries = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 codes = ((w[i] >> 7 & 0x00FF00FF) + to_code) & 0x00FF00FF;
      carries += (codes + kToCarry) & 0x01000100;
      any |= w[i];
    }
    escapes += carries >> 8;
  }
  escapes = (form.wide ? 0 : escapes & 0xFFFF) + (escapes >> 16);

  Hash hash = {0, 0};
#pragma unroll
  for (u32 i = 0; i < kHashRounds * 2; ++i) {
    const u64 word = u32(sums[i / 2] >> (i % 2 * 32));
    const u64* k = tmsi_key.column[column][i];
    add(hash, k[0] * word, __umul64hi(k[0], word) + k[1] * word);
  }
#pragma unroll
  for (u32 step = 16; step > 0; step /= 2) {
    const u64 low = __shfl_down_sync(kWholeWarp, hash.low, step);
    const u64 high = __shfl_down_sync(kWholeWarp, hash.high, step);
    add(hash, low, high);
    escapes += __shfl_down_sync(kWholeWarp, escapes, step);
  }
  if (column % 32 == 0) {
    warp_hashes[column / 32] = hash;
    warp_escapes[column / 32] = escapes;
  }
  const bool nonzero = __syncthreads_or(any != 0);
  if (column != 0) return;
  for (u32 warp = 1; warp < kWarps; ++warp) {
    add(hash, warp_hashes[warp].low, warp_hashes[warp].high);
    escapes += warp_escapes[warp];
  }
  entry.hash = hash;
  entry.base = form.base;
  entry.wide = form.wide;
  entry.escapes = escapes;
  entry.nonzero = nonzero;
}

extern "C" __global__ void __launch_bounds__(kColumns) tmsi_pack(const Batch batch) {
  const Job job = batch.jobs[blockIdx.x];
  job.wide ? pack<true>(job) : pack<false>(job);
}

extern "C" __global__ void __launch_bounds__(kColumns) tmsi_unpack(const Batch batch) {
  const Job job = batch.jobs[blockIdx.x];
  job.wide ? unpack<true>(job) : unpack<false>(job);
}

extern "C" __global__ void __launch_bounds__(kColumns) tmsi_copy(const Copy copy) {
  uint4* to = reinterpret_cast<uint4*>(copy.to) + threadIdx.x;
  const uint4* from = reinterpret_cast<const uint4*>(copy.from) + threadIdx.x;
  for (u64 first = blockIdx.x * kTileRows; first < copy.rows; first += gridDim.x * kTileRows) {
    // A whole tile is loaded before any of it is stored, so that the link's latencies overlap.
    uint4 tile[kTileRows] = {};
#pragma unroll
    for (u32 i = 0; i < kTileRows; ++i) {
      if (first + i < copy.rows) tile[i] = from[(first + i) * kColumns];
    }
#pragma unroll
    for (u32 i = 0; i < kTileRows; ++i) {
      if (first + i < copy.rows) to[(first + i) * kColumns] = tile[i];
    }
  }
}
