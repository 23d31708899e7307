// Counts progress for the caller to poll. A callback would need the GIL while we hold our locks.
#pragma once

#include "tmsi.h"

namespace tmsi {

class Meter {
 public:
  explicit Meter(tmsi_meter* target) : target_(target) {}

  void expect(uint64_t bytes) const {
    if (target_) __atomic_fetch_add(&target_->total, bytes, __ATOMIC_RELAXED);
  }
  void advance(uint64_t bytes) const {
    if (target_) __atomic_fetch_add(&target_->done, bytes, __ATOMIC_RELAXED);
  }

 private:
  tmsi_meter* target_;
};

}  // namespace tmsi
