// The hash and the codec on the CPU. They give the same bytes as the kernels.
#pragma once

#include <cstddef>

#include "codec/format.h"

namespace tmsi::codec {

// Drawn from the system's random source at first use. Forked children share it.
const Key& process_key();

// `bytes` is a whole number of rows, a chunk at most.
Hash hash(const Key& key, const void* data, size_t bytes);

void survey(const Key& key, Survey& entry);
void pack(const Job& job);
void unpack(const Job& job);

constexpr u32 packed_bytes(u32 escapes, bool wide) {
  const u32 fixed = wide ? Layout<true>::kEscapesAt : Layout<false>::kEscapesAt;
  return (fixed + escapes + kRowBytes - 1) / kRowBytes * kRowBytes;
}

inline bool operator==(const Hash& a, const Hash& b) { return a.low == b.low && a.high == b.high; }

}  // namespace tmsi::codec
