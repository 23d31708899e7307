#include "store/host_store.h"

#include <algorithm>
#include <atomic>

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
  if (claimed_ != committed_) seam_ > 0 && claimed_ > seam_ ? unpin_tail() : unpin();
  if (claimed_ >= committed_) return;
  forget(data() + claimed_, committed_ - claimed_);
  committed_ = claimed_;
}

void HostSlot::commit(HostBooking& booking) {
  if (claimed_ == committed_) return;
  // Asked again for each slot, because other programs take memory without a booking.
  require_host_memory(uncommitted_bytes());
  if (claimed_ % kChunk) use_small_pages(data() + claimed_ / kChunk * kChunk, kChunk);
  touch(data() + committed_, uncommitted_bytes());
  booking.taken(uncommitted_bytes());
  committed_ = claimed_;
}

void HostSlot::set_pinned(bool wanted, size_t stable_bytes) {
  if (!wanted || (seam_ > 0 && stable_bytes == 0)) unpin();
  if (!wanted || pinned() || committed_ == 0) return;
  if (!head_pinned()) {
    const size_t seam = stable_bytes < committed_ ? stable_bytes : 0;
    pin(seam > 0 ? seam : committed_);
    seam_ = head_pinned() ? seam : 0;
  }
  if (seam_ > 0) tail_pinned_ = try_to_pin(data() + seam_, committed_ - seam_);
}

bool HostSlot::try_to_pin(char* start, size_t size) {
  if (device_.memory->pin(start, size)) return true;
  warn("the driver refused to pin a backup of " + device_.name() + ", so it is copied more slowly");
  return false;
}

void HostSlot::pin(size_t size) {
  pin_ = std::make_shared<char*>();
  if (try_to_pin(data(), size)) *pin_ = data();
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
  unpin_tail();
  seam_ = 0;
  if (!head_pinned()) return;
  retry_or_warn([&] { device_.memory->unpin(*pin_); });
  *pin_ = nullptr;
}

void HostSlot::unpin_tail() noexcept {
  if (tail_pinned_) retry_or_warn([&] { device_.memory->unpin(data() + seam_); });
  tail_pinned_ = false;
}

}  // namespace tmsi
