// The saved contents of one address range, chunk by chunk.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "store/disk_store.h"
#include "store/host_store.h"

namespace tmsi {

enum class Place : uint8_t { kNowhere, kZero, kHost, kDisk };

struct Chunk {
  Place place = Place::kNowhere;
  bool hashed = false;
  uint8_t base = 0;     // of the packed exponents
  uint32_t bytes = 0;   // as stored
  uint32_t offset = 0;  // in the block's host slot
  codec::Hash hash{};   // of the plain contents

  bool stored() const { return place == Place::kHost || place == Place::kDisk; }
  bool packed() const { return bytes < kChunk; }
  codec::Job job(Address plain, Address packed_at) const { return {plain, packed_at, bytes, base}; }
};

struct Block {
  Address address = 0;
  std::array<Chunk, kBlockChunks> chunks;
  std::optional<HostSlot> host;
  std::optional<DiskSlot> disk;

  Address chunk_address(size_t chunk) const { return address + chunk * kChunk; }
  void clear() noexcept;
};

// Host memory mirrors the range: each block's slot lies at the block's own offset. So a flat
// backup, whose chunks are plain and at their own offsets too, reads exactly like the memory it
// came from.
class Backup {
 public:
  Backup(Device& device, Address address, size_t size);

  std::vector<Block> blocks;
  bool flat = false;
  bool viewed = false;  // its holder may write to a view, so the hashes prove nothing any more

  HostSlot& host_slot(Block& block);
  size_t host_bytes() const;
  size_t disk_bytes() const;

  // Both throw TMSI_NO_BACKUP where part of the range was not kept. `view` gives null unless the
  // range is flat and in host memory.
  void read(Address address, size_t size, char* destination) const;
  std::shared_ptr<char> view(Address address, size_t size);

 private:
  struct Piece {
    const Block* block;
    size_t chunk;
  };
  std::vector<Piece> pieces(Address address, size_t size) const;

  Device& device_;
  const Address address_;
  const size_t size_;
  std::shared_ptr<HostPages> pages_;
};

}  // namespace tmsi
