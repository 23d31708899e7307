#include "registry/span.h"

#include <algorithm>

namespace tmsi {

Span::Span(Device& device, size_t size, tmsi_backup_kind backup_kind, bool is_shared)
    : kind(backup_kind), shared(is_shared), range_(device, size), users_(size / kChunk) {}

size_t Span::mapped_bytes() const {
  size_t bytes = 0;
  for (const auto& entry : slabs_) bytes += entry.second.memory.size;
  return bytes;
}

bool Span::in_use(Address chunk) const {
  const size_t index = (chunk - address()) / kChunk;
  return index < users_.size() && users_[index] > 0;
}

ChunkSet Span::used_chunks(const Extent& extent) const {
  ChunkSet used;
  for (size_t i = 0; i < kExtentChunks; ++i) used[i] = in_use(extent.chunk_address(i));
  return used;
}

size_t Span::used_bytes() const {
  return size() - static_cast<size_t>(std::count(users_.begin(), users_.end(), 0)) * kChunk;
}

void Span::count_users(Address segment, size_t size, int change) noexcept {
  const size_t offset = segment - address();
  for (size_t i = offset / kChunk; i * kChunk < offset + size; ++i) users_[i] += change;
}

std::optional<Address> Span::place(size_t size) {
  for (auto& entry : slabs_) {
    FreeList& holes = entry.second.holes;
    const std::optional<Address> segment = holes.take(size);
    if (!segment) continue;
    try {
      segments_.emplace(*segment, size);
    } catch (...) {
      holes.give(*segment, size);
      throw;
    }
    segment_bytes_ += size;
    count_users(*segment, size, +1);
    return segment;
  }
  return std::nullopt;
}

std::optional<Address> Span::place_in_new_slab(size_t size, size_t slab_size) {
  Address gap = address();
  for (auto next = slabs_.begin();; ++next) {
    const Address end = next == slabs_.end() ? address() + range_.size : next->first;
    if (end - gap >= size) {
      add_slab(gap, std::min(slab_size, end - gap));
      try {
        return place(size);
      } catch (...) {
        slabs_.erase(gap);
        throw;
      }
    }
    if (next == slabs_.end()) return std::nullopt;
    gap = next->first + next->second.memory.size;
  }
}

void Span::add_slab(Address start, size_t size) {
  FreeList holes;
  Address free = start;
  for (auto segment = segments_.lower_bound(start);
       segment != segments_.end() && segment->first < start + size; ++segment) {
    holes.give(free, segment->first - free);
    free = segment->first + segment->second;
  }
  holes.give(free, start + size - free);
  slabs_.try_emplace(start, device(), start, size).first->second.holes = std::move(holes);
}

void Span::remove(Address segment) {
  const size_t size = segments_.at(segment);
  if (!paused) {
    const auto slab = std::prev(slabs_.upper_bound(segment));
    slab->second.holes.give(segment, size);
    if (slab->second.holes.bytes() == slab->second.memory.size) slabs_.erase(slab);
  }
  segments_.erase(segment);
  segment_bytes_ -= size;
  count_users(segment, size, -1);
  if (!backup || segments_.empty()) return;  // the caller destroys an empty span
  for (Extent& extent : backup->extents) {
    if (used_chunks(extent).none()) extent.clear();
  }
}

void Span::unmap() {
  for (auto& entry : slabs_) entry.second.mapping.unmap();
}

void Span::remap() noexcept {
  for (auto& entry : slabs_) retry_or_warn([&] { entry.second.mapping.map(); });
}

void Span::map_new_memory() {
  for (Address start = address(); start < address() + size(); start += kChunk) {
    Address end = start;
    while (in_use(end)) end += kChunk;
    if (end > start) add_slab(start, end - start);
    start = end;
  }
}

}  // namespace tmsi
