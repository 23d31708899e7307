// Exclusive use of a device's streams, for as long as this object lives.
#pragma once

#include "device/device.h"

namespace tmsi {

class LockedStreams {
 public:
  explicit LockedStreams(Device& owner) : device(owner), lock_(owner.streams->mutex) {
    device.streams->warm();
  }
  // Waits after a failure too, so that no memory is unmapped or unpinned under queued work.
  ~LockedStreams() { drain(); }

  Streams* operator->() const { return device.streams.get(); }
  void drain() const noexcept {
    for (size_t i = 0; i < kStreams; ++i) retry_or_warn([&] { device.streams->wait(i); });
  }

  Device& device;

 private:
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace tmsi
