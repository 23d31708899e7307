// Room in host memory for extents, counted against one budget for the process.
#pragma once

#include <memory>
#include <vector>

#include "device/device.h"
#include "support/booking.h"

namespace tmsi {

// Up to an extent of host memory at a fixed place in `pages`. Only the first bytes() take memory.
class HostSlot : NonCopyable {
 public:
  HostSlot(Device& device, std::shared_ptr<HostPages> pages, size_t offset);
  ~HostSlot();

  char* data() const { return pages_->data() + offset_; }
  size_t bytes() const { return claimed_; }
  size_t uncommitted_bytes() const { return claimed_ - committed_; }
  bool pinned() const { return head_pinned() && (seam_ == 0 || tail_pinned_); }
  // Where one pinned range ends and a second begins, or 0. No copy may cross it.
  size_t seam() const { return seam_; }

  // Claims `wanted` bytes, whole pages, or as many as keep the process within `limit`. A shrink
  // happens at once; growth waits for commit(), which is slow and runs on worker threads.
  void resize(size_t wanted, uint64_t limit);
  void commit(HostBooking& booking);
  // If the slot's size will often change, `stable_bytes` is what it will not shrink below. That
  // much is pinned by itself, so that a change has to pin only the tail again. Otherwise pass 0.
  void set_pinned(bool wanted, size_t stable_bytes);
  // CUDA refuses a copy that crosses from one pinned range into another. This pins slots that
  // follow each other without a gap as one range, if any of them is pinned.
  static void pin_as_one(const std::vector<HostSlot*>& slots);

 private:
  bool head_pinned() const { return pin_ && *pin_; }
  bool try_to_pin(char* start, size_t size);
  void pin(size_t size);
  void unpin() noexcept;
  void unpin_tail() noexcept;

  Device& device_;
  const std::shared_ptr<HostPages> pages_;
  const size_t offset_;
  size_t claimed_ = 0;
  size_t committed_ = 0;
  // The start of the pinned range, or null once it is unpinned. Slots in one range share this.
  std::shared_ptr<char*> pin_;
  size_t seam_ = 0;
  bool tail_pinned_ = false;
};

}  // namespace tmsi
