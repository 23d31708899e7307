// The sole use of a device's lanes, for as long as this lives.
#pragma once

#include <mutex>

#include "device/device.h"
#include "support/error.h"

namespace tmsi {

class Lanes {
 public:
  explicit Lanes(Device& owner) : device(owner), lock_(owner.lanes_mutex) { device.warm(); }

  // Also after a failure, so that no memory is unmapped or unpinned under work that was queued.
  ~Lanes() { drain(); }

  void wait() const {
    for (size_t lane = 0; lane < kLanes; ++lane) device.wait(lane);
  }
  void drain() const noexcept {
    for (size_t lane = 0; lane < kLanes; ++lane) insist([&] { device.wait(lane); });
  }

  Device& device;

 private:
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace tmsi
