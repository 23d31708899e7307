#include "codec/reference.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif
#include <sys/random.h>

#include <cerrno>
#include <cstring>
#include <system_error>
#include <vector>

namespace tmsi::codec {
namespace {

__extension__ using u128 = unsigned __int128;

constexpr u32 kColumnValues = 8;  // in one row
constexpr u32 kRowValues = kColumns * kColumnValues;

// A column's part of a row, which the processor handles at once.
using Values = u16 __attribute__((vector_size(kColumnValues * 2)));
using Bytes = u8 __attribute__((vector_size(kColumnValues)));
using Words = u32 __attribute__((vector_size(16)));
using Products = u64 __attribute__((vector_size(16)));

Products multiply_pairs(Words w) {
#ifdef __SSE2__  // compilers do not find this instruction by themselves
  return Products(_mm_mul_epu32(__m128i(w), __m128i(Products(w) >> 32)));
#else
  return Products{u64{w[0]} * w[1], u64{w[2]} * w[3]};
#endif
}

template <typename Vector>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

u32 lowest_bit_of_each_byte(u64 bytes) {
  return static_cast<u32>((bytes & 0x0101010101010101) * 0x0102040810204080 >> 56);
}

template <typename Visit>
void for_each_escape(const u32 (&planes)[3], const Visit& visit) {
  for (u32 left = planes[0] & planes[1] & planes[2]; left != 0; left &= left - 1) {
    visit(static_cast<u32>(__builtin_ctz(left)));
  }
}

u32 exponent(u16 value) { return value >> 7 & 0xFF; }

size_t value_index(u32 tile, u32 column, u32 i) {
  return (tile * kTileRows + i / kColumnValues) * kRowValues + column * kColumnValues +
         i % kColumnValues;
}

size_t mantissa_index(u32 tile, u32 column, u32 i) {
  return ((tile * 2 + i / 16) * kColumns + column) * 16 + i % 16;
}

size_t code_index(u32 tile, u32 column, u32 plane) {
  return (tile * 3 + plane) * kColumns + column;
}

struct Choice {
  u32 base = 0;
  u32 escapes = ~0u;  // in the sample
};

Choice best_base(const u16* values, bool wide) {
  u32 counts[256] = {};
  for (u32 column = 0; column < kColumns; ++column) {
    const u16* sample = values + column % kRows * kRowValues + column * kColumnValues;
    for (u32 i = wide; i < kColumnValues; i += wide ? 2 : 1) ++counts[exponent(sample[i])];
  }
  Choice best;
  for (u32 base = 0; base + kEscape <= 256; ++base) {
    u32 escapes = wide ? kRowValues / 2 : kRowValues;
    for (u32 i = 0; i < kEscape; ++i) escapes -= counts[base + i];
    if (escapes < best.escapes) best = {base, escapes};
  }
  return best;
}

// Calls visit(index among the halves, index in the chunk's words) for each fp32 value.
template <typename Visit>
void for_each_word(const Visit& visit) {
  for (size_t row = 0; row < kRows; ++row) {
    for (size_t column = 0; column < kColumns; ++column) {
      const size_t half = row / 2 * kRowValues + column * kColumnValues + row % 2 * 4;
      for (size_t i = 0; i < 4; ++i) visit(half + i, (row * kColumns + column) * 4 + i);
    }
  }
}

template <typename L>
void pack_values(const u16* values, const Job& job) {
  auto* packed = reinterpret_cast<u8*>(job.packed);
  auto* codes = reinterpret_cast<u32*>(packed + L::kCodesAt);
  const auto base = static_cast<u16>(job.base);
  u32 next = L::kEscapesAt;
  for (u32 tile = 0; tile < L::kTiles; ++tile) {
    for (u32 column = 0; column < kColumns; ++column) {
      u32 planes[3] = {};
      for (u32 i = 0; i < 32; i += kColumnValues) {
        const auto row = load<Values>(values + value_index(tile, column, i));
        const Values rests = (row >> 8 & 0x80) | (row & 0x7F);
        store(packed + L::kMantissasAt + mantissa_index(tile, column, i),
              __builtin_convertvector(rests, Bytes));
        const Values offsets = (row >> 7 & 0xFF) - base;
        const Values clamped = offsets | Values(offsets >= u16{kEscape});
        const auto row_codes = u64(__builtin_convertvector(clamped, Bytes));
        for (u32 p = 0; p < 3; ++p) planes[p] |= lowest_bit_of_each_byte(row_codes >> p) << i;
      }
      for (u32 p = 0; p < 3; ++p) codes[code_index(tile, column, p)] = planes[p];
      for_each_escape(planes, [&](u32 i) {
        const u32 power = exponent(values[value_index(tile, column, i)]);
        if (next < job.packed_bytes) packed[next++] = static_cast<u8>(power);
      });
    }
  }
  std::memset(packed + next, 0, job.packed_bytes - next);
}

template <typename L>
void unpack_values(u16* values, const Job& job) {
  const auto* packed = reinterpret_cast<const u8*>(job.packed);
  const auto* codes = reinterpret_cast<const u32*>(packed + L::kCodesAt);
  const auto base = static_cast<u16>(job.base);
  constexpr Values kBits = {1, 2, 4, 8, 16, 32, 64, 128};
  u32 next = L::kEscapesAt;
  for (u32 tile = 0; tile < L::kTiles; ++tile) {
    for (u32 column = 0; column < kColumns; ++column) {
      u32 planes[3];
      for (u32 p = 0; p < 3; ++p) planes[p] = codes[code_index(tile, column, p)];
      for (u32 i = 0; i < 32; i += kColumnValues) {
        Values powers = Values{} + base;
        for (u32 p = 0; p < 3; ++p) {
          const auto plane = static_cast<u16>(planes[p] >> i);
          const auto weight = static_cast<u16>(1u << p);
          powers += Values((kBits & plane) == kBits) & weight;
        }
        const auto stored = load<Bytes>(packed + L::kMantissasAt + mantissa_index(tile, column, i));
        const auto rests = __builtin_convertvector(stored, Values);
        store(values + value_index(tile, column, i),
              (rests & 0x80) << 8 | (powers & 0xFF) << 7 | (rests & 0x7F));
      }
      for_each_escape(planes, [&](u32 i) {
        const u32 power = next < job.packed_bytes ? packed[next++] : 0;
        u16& value = values[value_index(tile, column, i)];
        value = static_cast<u16>((value & 0x807Fu) | power << 7);
      });
    }
  }
}

Key random_key() {
  Key key;
  auto* bytes = reinterpret_cast<char*>(&key);
  for (size_t done = 0; done < sizeof key;) {
    const ssize_t got = getrandom(bytes + done, sizeof key - done, 0);
    if (got >= 0) {
      done += static_cast<size_t>(got);
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "getrandom");
    }
  }
  return key;
}

}  // namespace

const Key& process_key() {
  static const Key key = random_key();
  return key;
}

Hash hash(const Key& key, const void* data, size_t bytes) {
  Products sums[kColumns][kHashRounds] = {};
  const auto* next = static_cast<const char*>(data);
  for (size_t row = 0; row < bytes / kRowBytes; ++row) {
    for (u32 column = 0; column < kColumns; ++column, next += sizeof(Words)) {
      for (u32 round = 0; round < kHashRounds; ++round) {
        sums[column][round] += multiply_pairs(load<Words>(next) + load<Words>(key.row[row][round]));
      }
    }
  }
  u128 total = 0;
  for (u32 column = 0; column < kColumns; ++column) {
    for (u32 i = 0; i < kHashRounds * 2; ++i) {
      const auto word =
          static_cast<u32>((sums[column][i / 2][0] + sums[column][i / 2][1]) >> (i % 2 * 32));
      total += (u128{key.column[column][i][1]} << 64 | key.column[column][i][0]) * word;
    }
  }
  return {static_cast<u64>(total), static_cast<u64>(total >> 64)};
}

void survey(const Key& key, Survey& entry) {
  const auto* values = reinterpret_cast<const u16*>(entry.address);
  const Choice narrow = best_base(values, false);
  const Choice upper = best_base(values, true);
  const bool wide = narrow.escapes > upper.escapes + kWideCost;
  const u32 base = wide ? upper.base : narrow.base;
  const auto* words = reinterpret_cast<const u32*>(entry.address);
  u32 escapes[2] = {};  // among the lower and the upper halves
  u32 any = 0;
  for (u32 i = 0; i < kChunkBytes / 4; ++i) {
    escapes[0] += (words[i] >> 7 & 0xFF) - base >= kEscape;
    escapes[1] += (words[i] >> 23 & 0xFF) - base >= kEscape;
    any |= words[i];
  }
  const u32 total = (wide ? 0 : escapes[0]) + escapes[1];
  entry = {entry.address, hash(key, values, kChunkBytes), base, total, any != 0, wide};
}

void pack(const Job& job) {
  if (!job.wide) return pack_values<Layout<false>>(reinterpret_cast<const u16*>(job.plain), job);
  const auto* words = reinterpret_cast<const u32*>(job.plain);
  auto* lows = reinterpret_cast<u16*>(job.packed);
  std::vector<u16> highs(Layout<true>::kValues);
  for_each_word([&](size_t half, size_t word) {
    lows[half] = static_cast<u16>(words[word]);
    highs[half] = static_cast<u16>(words[word] >> 16);
  });
  pack_values<Layout<true>>(highs.data(), job);
}

void unpack(const Job& job) {
  if (!job.wide) return unpack_values<Layout<false>>(reinterpret_cast<u16*>(job.plain), job);
  auto* words = reinterpret_cast<u32*>(job.plain);
  const auto* lows = reinterpret_cast<const u16*>(job.packed);
  std::vector<u16> highs(Layout<true>::kValues);
  unpack_values<Layout<true>>(highs.data(), job);
  for_each_word(
      [&](size_t half, size_t word) { words[word] = u32{highs[half]} << 16 | lows[half]; });
}

}  // namespace tmsi::codec
