// Moves chunks between a device and their backups, in one direction.
//
// Pinned host slots take the bulk route: a block at a time, plain chunks by direct copy and packed
// ones through staging memory on the device, so that kernels overlap the copies. All else takes the
// ring.
#pragma once

#include <array>
#include <bitset>
#include <mutex>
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

  // Starts on the stored chunks among `chunks`. Any thread may call it.
  void add(Block& block, ChunkSet chunks);
  // Sets device memory to a value.
  void fill(const Block& block, ChunkSet chunks, unsigned char value);
  void finish();

 private:
  static constexpr size_t kBulkLanes = 3;
  static constexpr size_t kFillLane = kBulkLanes;
  static constexpr size_t kStagingLane = kFillLane + 1;  // copies in, back to back
  static constexpr std::array<size_t, 2> kBypassLanes = {kStagingLane + 1, kStagingLane + 2};
  static_assert(kBypassLanes.back() < kLanes);

  struct Staging {
    explicit Staging(Device& device)
        : range(device, kBulkLanes * kBlock), memory(device, range.address, range.size) {}
    Reservation range;
    Mapping memory;
  };

  bool has_staging();
  void move_bulk(Block& block, ChunkSet chunks);
  void copy(size_t lane, const Block& block, ChunkSet chunks, Address staging);
  std::optional<size_t> bypass_lane();

  const Lanes& lanes_;
  Device& device_;
  const Direction direction_;
  const Meter meter_;
  bool may_stage_;

  std::mutex mutex_;  // for all below
  std::optional<Staging> staging_;
  size_t turn_ = 0;
  enum class FirstCopy { kNotQueued, kQueued, kArrived } first_copy_ = FirstCopy::kNotQueued;
  std::array<size_t, kBulkLanes> in_flight_{};
  std::vector<RingItem> ring_;
};

}  // namespace tmsi
