// Exclusive use of a device's streams in one direction, for as long as this object lives.
#pragma once

#include "device/device.h"

namespace tmsi {

enum class Direction { kSave, kRestore };

class LockedStreams {
 public:
  LockedStreams(Device& owner, Direction way)
      : device(owner),
        direction(way),
        streams_(way == Direction::kSave ? *owner.save_streams : *owner.restore_streams),
        lock_(streams_.mutex) {
    streams_.warm();
  }
  // Waits after a failure too, so that no memory is unmapped or unpinned under queued work.
  ~LockedStreams() { drain(); }

  Streams* operator->() const { return &streams_; }
  void drain() const noexcept {
    for (size_t i = 0; i < kStreams; ++i) retry_or_warn([&] { streams_.wait(i); });
  }

  Device& device;
  const Direction direction;

 private:
  Streams& streams_;
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace tmsi
