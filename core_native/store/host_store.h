// Room in host memory for extents, counted against one budget for the process.
#pragma once

#include <memory>

#include "device/device.h"

namespace tmsi {

// Up to an extent of host memory at a fixed place in `pages`. Only the first bytes() take memory.
class HostSlot : NonCopyable {
 public:
  HostSlot(Device& device, std::shared_ptr<HostPages> pages, size_t offset);
  ~HostSlot();

  char* data() const { return pages_->data() + offset_; }
  size_t bytes() const { return claimed_; }
  size_t uncommitted_bytes() const { return claimed_ - committed_; }
  bool pinned() const { return pinned_; }

  // Claims `wanted` bytes, whole chunks, or as many as keep the process within `limit`. A shrink
  // happens at once; growth waits for commit(), which is slow and runs on worker threads.
  void resize(size_t wanted, uint64_t limit);
  void commit();
  void set_pinned(bool wanted);

 private:
  void unpin() noexcept;

  Device& device_;
  const std::shared_ptr<HostPages> pages_;
  const size_t offset_;
  size_t claimed_ = 0;
  size_t committed_ = 0;
  bool pinned_ = false;
};

}  // namespace tmsi
