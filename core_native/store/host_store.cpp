#include "store/host_store.h"

#include <algorithm>
#include <atomic>

#include "support/host_limits.h"

namespace tmsi {
namespace {

std::atomic<uint64_t> all_claimed{0};

}  // namespace

HostSlot::HostSlot(Device& device, std::shared_ptr<HostPages> pages, size_t offset)
    : device_(device), pages_(std::move(pages)), offset_(offset) {}

HostSlot::~HostSlot() {
  unpin();
  all_claimed -= claimed_;
}

void HostSlot::resize(size_t wanted, uint64_t limit) {
  uint64_t all = all_claimed;
  size_t granted;
  do {
    const uint64_t left = limit - std::min(limit, all - claimed_);
    granted = std::min(wanted, left / kChunk * kChunk);
  } while (!all_claimed.compare_exchange_weak(all, all - claimed_ + granted));
  claimed_ = granted;
  if (claimed_ >= committed_) return;
  unpin();
  forget(data() + claimed_, committed_ - claimed_);
  committed_ = claimed_;
}

void HostSlot::commit() {
  if (claimed_ == committed_) return;
  // Asked again for each slot, because an engine's ranks all take their memory at the same moment.
  require_host_memory(uncommitted_bytes());
  unpin();
  touch(data() + committed_, uncommitted_bytes());
  committed_ = claimed_;
}

void HostSlot::set_pinned(bool wanted) {
  if (!wanted) return unpin();
  if (pinned_ || committed_ == 0) return;
  pinned_ = device_.memory->pin(data(), committed_);
  if (!pinned_)
    warn("the driver refused to pin a backup of " + device_.name() +
         ", so it is copied more slowly");
}

void HostSlot::unpin() noexcept {
  if (pinned_) retry_or_warn([&] { device_.memory->unpin(data()); });
  pinned_ = false;
}

}  // namespace tmsi
