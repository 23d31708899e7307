// The units in which memory is handled.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/format.h"

namespace tmsi {

using Address = uint64_t;

constexpr size_t kMiB = size_t{1} << 20;

// What is hashed, packed and placed as one. Also the size of a GPU page and of a huge host page.
constexpr size_t kChunk = codec::kChunkBytes;

// What is pinned as one, and moved by one kernel launch and one copy.
constexpr size_t kBlockChunks = codec::kBatchJobs;
constexpr size_t kBlock = kBlockChunks * kChunk;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

inline char* pointer(Address address) { return reinterpret_cast<char*>(address); }
inline Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

}  // namespace tmsi
