// Approval to take host memory, which no other process on the machine can then count on.
#pragma once

#include <atomic>
#include <cstdint>

#include "support/cleanup.h"

namespace tmsi {

// Throws TMSI_BACKUP_FAILED unless `bytes` fit now with room to spare. It books nothing.
void require_host_memory(uint64_t bytes);

// Covers the time from the approval until the memory is taken, after which the system's own figures
// show it. Hold only one at a time, or it may wait for the other.
class HostBooking : NonCopyable {
 public:
  // Throws TMSI_BACKUP_FAILED unless `bytes` fit beside all other bookings, with room to spare.
  explicit HostBooking(uint64_t bytes, bool may_wait = true);
  ~HostBooking() { taken(left_); }

  // Any thread calls it once that much more has been touched. Bytes past the booking are ignored.
  void taken(uint64_t bytes) noexcept;

 private:
  HostBooking() = default;

  std::atomic<uint64_t> left_{0};
};

}  // namespace tmsi
