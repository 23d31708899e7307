// Moves chunks between a device and their backups, in one direction.
//
// Pinned host slots take the bulk route: a block at a time, plain chunks by direct copy and packed
// ones through staging memory on the device, so that kernels overlap the copies. All else takes the
// ring.
#pragma once

#include <array>
#include <bitset>
#include <deque>
#include <optional>
#include <vector>

#include "device/memory.h"
#include "store/backup.h"
#include "support/meter.h"
#include "transfer/ring.h"

namespace tmsi {

using ChunkSet = std::bitset<kBlockChunks>;

class Pipeline {
 public:
  // Staging is taken only if it leaves `needed_bytes` of device memory free.
  Pipeline(const Lanes& lanes, Direction direction, size_t needed_bytes, Meter meter);
  ~Pipeline() { lanes_.drain(); }

  // Takes on the stored chunks among `chunks`. For one thread at a time, like all of these.
  void add(Block& block, ChunkSet chunks);
  // Sets device memory to a value.
  void fill(const Block& block, ChunkSet chunks, unsigned char value);
  // Gives each idle lane a block. Call it between other steps, to keep the link busy.
  void feed();
  void finish();

 private:
  // While the driver wipes freed memory, copy engines bring data in at half their speed. Kernels
  // keep theirs, which is a little lower. So the last lanes copy in by kernel, and as each lane
  // takes a block when it is idle, the faster way gets the larger share.
  static constexpr size_t kEngineLanes = 2;
  static constexpr size_t kBulkLanes = 4;
  static constexpr size_t kFillLane = kBulkLanes;
  static_assert(kFillLane < kLanes);

  struct Load {
    const Block* block;
    ChunkSet chunks;
  };

  struct Staging {
    explicit Staging(Device& device)
        : range(device, kBulkLanes * kBlock), memory(device, range.address, range.size) {}
    Reservation range;
    Mapping memory;
  };

  bool has_staging();
  void start(size_t lane, const Block& block, ChunkSet chunks);
  void copy(size_t lane, const Block& block, ChunkSet chunks, Address staging);

  const Lanes& lanes_;
  Device& device_;
  const Direction direction_;
  const Meter meter_;
  bool may_stage_;
  std::optional<Staging> staging_;
  std::deque<Load> waiting_;
  std::array<size_t, kBulkLanes> in_flight_{};  // bytes
  std::vector<RingItem> ring_;
};

}  // namespace tmsi
