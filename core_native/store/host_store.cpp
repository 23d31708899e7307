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
  if (claimed_ != committed_) unpin();
  if (claimed_ >= committed_) return;
  forget(data() + claimed_, committed_ - claimed_);
  committed_ = claimed_;
}

void HostSlot::commit() {
  if (claimed_ == committed_) return;
  // Asked again for each slot, because an engine's ranks all take their memory at the same moment.
  require_host_memory(uncommitted_bytes());
  if (claimed_ % kChunk) use_small_pages(data() + claimed_ / kChunk * kChunk, kChunk);
  touch(data() + committed_, uncommitted_bytes());
  committed_ = claimed_;
}

void HostSlot::set_pinned(bool wanted) {
  if (!wanted) return unpin();
  if (!pinned() && committed_ > 0) pin(committed_);
}

void HostSlot::pin(size_t size) {
  pin_ = std::make_shared<char*>();
  if (device_.memory->pin(data(), size)) *pin_ = data();
  if (pinned()) return;
  warn("the driver refused to pin a backup of " + device_.name() + ", so it is copied more slowly");
}

void HostSlot::pin_as_one(const std::vector<HostSlot*>& slots) {
  HostSlot& first = *slots.front();
  const auto as_first = [&](const HostSlot* slot) {
    return first.pinned() ? slot->pin_ == first.pin_ : !slot->pinned();
  };
  if (std::all_of(slots.begin(), slots.end(), as_first)) return;
  first.device_.memory->synchronize();  // an upload from an earlier view may still be running
  size_t size = 0;
  for (HostSlot* slot : slots) {
    slot->unpin();
    size += slot->committed_;
  }
  first.pin(size);
  for (HostSlot* slot : slots) slot->pin_ = first.pin_;
}

void HostSlot::unpin() noexcept {
  if (!pinned()) return;
  retry_or_warn([&] { device_.memory->unpin(*pin_); });
  *pin_ = nullptr;
}

}  // namespace tmsi
