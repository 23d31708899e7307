#include "support/booking.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>
#include <utility>

#include "support/error.h"
#include "support/host_limits.h"
#include "support/ledger.h"
#include "support/sizes.h"

namespace tmsi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kSpare = 256 * kMiB;
// How long to wait for bookings that do not shrink, and for those that do.
constexpr std::chrono::seconds kPatience(5), kLongestWait(60);

[[noreturn]] void refuse(uint64_t bytes, const HostLimit& limit, const std::string& more = "") {
  throw Error(TMSI_BACKUP_FAILED,
              "the backup needs " + describe_bytes(bytes) + " more of host memory, and only " +
                  describe_bytes(limit.left) + " is left " + limit.place + ", of which " +
                  std::to_string(kSpare / kMiB) + " MiB stay spare" + more +
                  ". Set TMS_HOST_LIMIT to spill to disk, and TMS_DISK_BACKUP_DIR to a folder on a "
                  "real disk");
}

HostLimit limit_with_room_for(uint64_t bytes) {
  HostLimit limit = tightest(host_limits());
  if (bytes + kSpare > limit.left) refuse(bytes, limit);
  return limit;
}

}  // namespace

void require_host_memory(uint64_t bytes) {
  if (bytes > 0) limit_with_room_for(bytes);
}

// A booking is entered first and checked afterwards, so of two processes at least one sees the
// other. If both do and only one fits, both withdraw, and a random delay lets one go first.
//
// Others' bookings may overstate what they will take from our limit: some of it is being touched,
// or lies in another cgroup or on another NUMA node. So one that fits without them waits for them.
//
// This delegates to another constructor so that the destructor runs if it throws.
HostBooking::HostBooking(uint64_t bytes, bool may_wait) : HostBooking() {
  if (bytes == 0) return;
  std::minstd_rand delays(std::random_device{}());
  const Clock::time_point start = Clock::now();
  Clock::time_point progress = start;
  for (uint64_t before = 0;;) {
    // In this order, memory that is touched in between is counted twice rather than not at all.
    const uint64_t others = ledger::total() - left_;
    const HostLimit limit = limit_with_room_for(bytes);
    if (others + bytes + kSpare <= limit.left) {
      if (left_ > 0) return;
      ledger::add(bytes);
      left_ = bytes;
      continue;
    }
    taken(left_);
    const Clock::time_point now = Clock::now();
    if (others < std::exchange(before, others)) progress = now;
    if (!may_wait || now - progress > kPatience || now - start > kLongestWait) {
      refuse(bytes, limit,
             ". Other pauses on this machine have booked " + describe_bytes(others) +
                 " and are slow to take it: see whether a process is stopped");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(delays() % 20000));
  }
}

void HostBooking::taken(uint64_t bytes) noexcept {
  uint64_t left = left_;
  while (!left_.compare_exchange_weak(left, left - std::min(left, bytes))) {
  }
  if (left > 0 && bytes > 0) ledger::remove(std::min(left, bytes));
}

}  // namespace tmsi
