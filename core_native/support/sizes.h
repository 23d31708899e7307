// The units in which memory is handled.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/format.h"

namespace tmsi {

using Address = uint64_t;

constexpr size_t kMiB = size_t{1} << 20;

// A chunk is the unit that is hashed, packed and stored: 2 MiB, like a GPU page and a huge page.
constexpr size_t kChunk = codec::kChunkBytes;

// An extent is 32 neighbouring chunks. It is pinned at once, and packed by one kernel launch.
constexpr size_t kExtentChunks = codec::kBatchJobs;
constexpr size_t kExtent = kExtentChunks * kChunk;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

inline char* pointer(Address address) { return reinterpret_cast<char*>(address); }
inline Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

}  // namespace tmsi
