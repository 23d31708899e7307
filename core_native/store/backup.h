// The saved contents of one address range, chunk by chunk.
#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <vector>

#include "store/disk_store.h"
#include "store/host_store.h"

namespace tmsi {

// Where a chunk is stored. One that is all zeros needs no room.
enum class Where : uint8_t { kNowhere, kZero, kHost, kDisk };

// What a backup knows of one chunk.
struct Chunk {
  Where where = Where::kNowhere;
  bool hashed = false;
  bool wide = false;    // packed as fp32
  uint8_t base = 0;     // of the packed exponents
  uint32_t bytes = 0;   // as stored
  uint32_t offset = 0;  // in the extent's host slot
  codec::Hash hash{};   // of the plain contents

  bool stored() const { return where == Where::kHost || where == Where::kDisk; }
  bool packed() const { return bytes < kChunk; }
  codec::Job job(Address plain, Address packed_at) const {
    return {plain, packed_at, bytes, base, wide};
  }
};

using ChunkSet = std::bitset<kExtentChunks>;  // of one extent

struct Extent {
  Address address = 0;
  std::array<Chunk, kExtentChunks> chunks;
  std::optional<HostSlot> host;
  std::optional<DiskSlot> disk;

  Address chunk_address(size_t chunk) const { return address + chunk * kChunk; }
  ChunkSet chunks_in(Where where) const;
  void clear() noexcept;
};

// One chunk of an extent.
struct ChunkRef {
  Extent* extent;
  size_t index;
  Address shift = 0;  // added to the chunk's own address, to copy it to another place

  const Chunk& chunk() const { return extent->chunks[index]; }
  Address address() const { return extent->chunk_address(index) + shift; }
};

// Each extent's host slot lies at the extent's own offset in one reservation of host pages. A
// backup is flat if its chunks are not packed and lie at their own offsets too: it is then an exact
// image.
class Backup {
 public:
  Backup(Device& device, Address address, size_t size);

  std::vector<Extent> extents;
  bool flat = false;
  bool viewed = false;  // a view can be written to, so the hashes may be out of date
  // Memory was freed under a view. The view keeps its values, so the next pause starts afresh.
  bool only_for_views = false;
  bool has_views() const { return !views_.expired(); }

  HostSlot& host_slot(Extent& extent);
  size_t host_bytes() const;
  size_t disk_bytes() const;

  // Both throw TMSI_NO_BACKUP where part of the range has no backup. `view` gives null unless the
  // range is flat and in host memory.
  void read(Address address, size_t size, char* destination);
  std::shared_ptr<char> view(Address address, size_t size);

 private:
  std::vector<ChunkRef> chunks_of(Address address, size_t size);
  void pin_run_as_one(size_t extent);

  Device& device_;
  const Address address_;
  const size_t size_;
  std::shared_ptr<HostPages> pages_;
  std::weak_ptr<void> views_;  // what all views share
};

}  // namespace tmsi
