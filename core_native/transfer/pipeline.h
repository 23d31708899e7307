// Moves chunks between a device and their backups, in one direction.
//
// Pinned host slots take the bulk route: a block at a time, plain chunks by direct copy and packed
// ones through staging memory on the device, on three lanes so that a kernel overlaps the copies.
// All else (disk, unpinned slots, a GPU too full for staging) takes the ring route: a chunk at a
// time through a lane's pinned buffer, with a thread for each lane, and no device memory at all.
#pragma once

#include <array>
#include <bitset>
#include <mutex>
#include <optional>
#include <vector>

#include "device/memory.h"
#include "store/backup.h"
#include "support/meter.h"
#include "transfer/lanes.h"

namespace tmsi {

using ChunkSet = std::bitset<kBlockChunks>;

enum class Direction { kSave, kRestore };

class Pipeline {
 public:
  // Staging is taken only if it leaves `needed_bytes` of device memory free.
  Pipeline(const Lanes& lanes, Direction direction, size_t needed_bytes, Meter meter);
  ~Pipeline() { lanes_.drain(); }

  // Starts on the stored chunks among `chunks`. Any thread may call it.
  void add(Block& block, ChunkSet chunks);
  // Sets device memory to a value.
  void fill(const Block& block, ChunkSet chunks, unsigned char value);
  void finish();

 private:
  static constexpr size_t kBulkLanes = 3;

  struct Staging {
    explicit Staging(Device& device)
        : range(device, kBulkLanes * kBlock), memory(device, range.address, range.size) {}
    Reservation range;
    Mapping memory;
  };
  struct RingItem {
    Block* block;
    size_t chunk;
  };

  bool has_staging();
  void move_bulk(Block& block, ChunkSet chunks);
  void copy(size_t lane, const Block& block, ChunkSet chunks, Address staging);
  void move_by_ring(const RingItem& item, size_t lane);

  const Lanes& lanes_;
  Device& device_;
  const Direction direction_;
  const Meter meter_;
  bool may_stage_;

  std::mutex mutex_;  // for all below
  std::optional<Staging> staging_;
  size_t turn_ = 0;
  std::array<size_t, kBulkLanes> in_flight_{};
  std::vector<RingItem> ring_;
};

}  // namespace tmsi
