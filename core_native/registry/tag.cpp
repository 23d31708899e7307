#include "registry/tag.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "registry/registry.h"

namespace tmsi {
namespace {

constexpr size_t kAlignment = 512;  // what torch's caching allocator assumes
constexpr size_t kLargestSmall = 32 * kMiB;
constexpr size_t kSharedSpan = 128 * kMiB;
constexpr size_t kLargestSegment = size_t{1} << 46;

// To save driver calls, a new slab may be as large as this fraction (1/16) of the small segments.
constexpr size_t kLookAheadShare = 16;

void require_margin(Device& device, size_t size, size_t margin) {
  if (margin == 0 || device.is_cpu()) return;
  const size_t free = device.memory->free_bytes();
  if (free >= size && free - size >= margin) return;
  throw Error(TMSI_OUT_OF_MEMORY, describe_bytes(size) + " would cut into the margin of " +
                                      describe_bytes(margin) + " on " + device.name());
}

bool accepts(const Span& span, const Device& device, tmsi_backup_kind kind) {
  return !span.paused && span.kind == kind && &span.device() == &device;
}

// Work that is still queued may use memory that its caller has already given back.
void wait_for_device(const Span& span) {
  if (span.paused || retry_or_warn([&] { span.device().memory->synchronize(); })) return;
  throw Error(TMSI_DRIVER, "memory was not freed, because " + span.device().name() + " has failed");
}

}  // namespace

Address Tag::allocate(Device& device, tmsi_backup_kind kind, size_t size, size_t margin) {
  if (size > kLargestSegment)
    throw Error(TMSI_OUT_OF_MEMORY, describe_bytes(size) + " is more than any device has");
  size = round_up(size, kAlignment);
  for (Span& span : spans) {
    if (!span.shrunk || !accepts(span, device, kind)) continue;
    if (const auto segment = span.place(size)) return *segment;
  }
  if (size <= kLargestSmall) return allocate_small(device, kind, size, margin);
  require_margin(device, size, margin);
  return allocate_in_new_span(device, kind, size, round_up(size, kChunk));
}

Address Tag::allocate_small(Device& device, tmsi_backup_kind kind, size_t size, size_t margin) {
  std::vector<Span*> candidates;
  size_t small_bytes = 0;
  for (auto span = spans.rbegin(); span != spans.rend(); ++span) {
    if (!span->shared || !accepts(*span, device, kind)) continue;
    if (const auto segment = span->place(size)) return *segment;
    small_bytes += span->segment_bytes();
    if (span->size() - span->segment_bytes() >= size) candidates.push_back(&*span);
  }
  const auto in_new_slab = [&](size_t slab_size) {
    require_margin(device, slab_size, margin);
    for (Span* span : candidates) {
      if (const auto segment = span->place_in_new_slab(size, slab_size)) return *segment;
    }
    return allocate_in_new_span(device, kind, size, slab_size);
  };
  const size_t least = round_up(size, kChunk);
  const size_t ahead = std::min(small_bytes / kLookAheadShare, kLargestSmall) / least * least;
  try {
    if (ahead > least) return in_new_slab(ahead);
  } catch (const Error& error) {
    if (error.status != TMSI_OUT_OF_MEMORY) throw;
  }
  return in_new_slab(least);
}

Address Tag::allocate_in_new_span(Device& device, tmsi_backup_kind kind, size_t size,
                                  size_t slab_size) {
  const bool shared = size <= kLargestSmall;
  std::list<Span> fresh;
  Span& span = fresh.emplace_back(device, shared ? kSharedSpan : slab_size, kind, shared);
  const Address segment = span.place_in_new_slab(size, slab_size).value();
  registry::add_span(*this, span);
  spans.splice(spans.end(), fresh);
  return segment;
}

void Tag::free(Span& span, Address segment) {
  wait_for_device(span);
  span.give_up(segment, segment, segment + span.pieces().at(segment).segment_size);
  remove_if_unused(span);
}

void Tag::remove_if_unused(Span& span) noexcept {
  if (!span.pieces().empty() || span.is_held()) return;
  registry::remove_span(span);
  spans.remove_if([&](const Span& other) { return &other == &span; });
}

void Tag::shrink(Span& span, Address segment, const std::vector<tmsi_range>& unused) {
  bool waited = false;
  for (const tmsi_range& range : unused) {
    const Address start = round_up(std::max(range.address, segment + kAlignment), kAlignment);
    const Address end = (range.address + range.size) / kAlignment * kAlignment;
    if (start >= end || !span.has_any(segment, start, end)) continue;
    if (!std::exchange(waited, true)) wait_for_device(span);
    span.shrunk = true;
    span.give_up(segment, start, end);
  }
}

void Tag::publish_stats() noexcept {
  tmsi_stats now{};
  for (const Span& span : spans) {
    now.size_bytes += span.segment_bytes();
    now.device_bytes += span.mapped_bytes();
    if (span.device().is_cpu()) now.cpu_bytes += span.mapped_bytes();
    if (!span.backup) continue;
    now.host_bytes += span.backup->host_bytes();
    now.disk_bytes += span.backup->disk_bytes();
  }
  now.last_move_bytes = last_move_bytes;
  now.paused = paused;
  now.undefined = undefined;
  std::lock_guard lock(published_mutex_);
  published_ = now;
}

tmsi_stats Tag::stats() {
  // Only a transfer holds the mutex for long, and it publishes the figures first.
  std::unique_lock lock(mutex, std::try_to_lock);
  while (!lock.owns_lock() && !in_transfer) {
    std::this_thread::yield();
    lock.try_lock();
  }
  if (lock.owns_lock()) publish_stats();
  std::lock_guard published_lock(published_mutex_);
  return published_;
}

}  // namespace tmsi
