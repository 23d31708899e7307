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

void Span::count_users(Address start, size_t size, int change) noexcept {
  const size_t offset = start - address();
  for (size_t i = offset / kChunk; size && i * kChunk < offset + size; ++i) users_[i] += change;
}

std::optional<Address> Span::place(size_t size) {
  const std::optional<Address> segment = holes_.take(size);
  if (!segment) return std::nullopt;
  try {
    pieces_.emplace(*segment, Piece{size, *segment, size});
  } catch (...) {
    holes_.give(*segment, size);
    throw;
  }
  segment_bytes_ += size;
  count_users(*segment, size, +1);
  return segment;
}

std::optional<Address> Span::place_in_new_slab(size_t size, size_t slab_size) {
  Address gap = address();
  for (auto next = slabs_.begin();; ++next) {
    const Address end = next == slabs_.end() ? address() + range_.size : next->first;
    if (end - gap >= size) {
      slab_size = std::min(slab_size, end - gap);
      add_slab(gap, slab_size);
      try {
        holes_.give(gap, slab_size);
        return place(size);
      } catch (...) {
        holes_.take_at(gap, slab_size);
        slabs_.erase(gap);
        throw;
      }
    }
    if (next == slabs_.end()) return std::nullopt;
    gap = next->first + next->second.memory.size;
  }
}

void Span::add_slab(Address start, size_t size, bool in_host) {
  slabs_.try_emplace(start, device(), start, size, in_host);
}

void Span::add_slabs_for_used_chunks(Address start, Address end, bool in_host) {
  for (; start < end; start += kChunk) {
    Address run_end = start;
    while (run_end < end && in_use(run_end)) run_end += kChunk;
    if (run_end > start) add_slab(start, run_end - start, in_host);
    start = run_end;
  }
}

void Span::find_holes() {
  FreeList holes;
  for (const auto& [start, slab] : slabs_) holes.give(start, slab.memory.size);
  for (const auto& [start, piece] : pieces_) holes.take_at(start, piece.size);
  holes_ = std::move(holes);
}

bool Span::has_any(Address segment, Address start, Address end) const {
  auto piece = std::prev(pieces_.upper_bound(start));  // the segment's first piece is never cut off
  for (; piece != pieces_.end() && piece->first < end; ++piece) {
    if (piece->second.segment == segment && piece->first + piece->second.size > start) return true;
  }
  return false;
}

void Span::give_up(Address segment, Address start, Address end) {
  auto next = std::prev(pieces_.upper_bound(start));
  while (next != pieces_.end() && next->first < end) {
    const auto piece = next++;
    const Address from = std::max(start, piece->first);
    const Address to = std::min(end, piece->first + piece->second.size);
    if (piece->second.segment != segment || from >= to) continue;
    cut(piece, from, to);
    if (!paused) make_available(from, to);
  }
  if (backup && !pieces_.empty()) drop_unused_backups();  // the caller destroys an empty span
}

void Span::cut(std::map<Address, Piece>::iterator piece, Address start, Address end) {
  Piece& kept = piece->second;
  if (const size_t rest = piece->first + kept.size - end) {
    pieces_.emplace(end, Piece{rest, kept.segment, kept.segment_size});
    count_users(end, rest, +1);
  }
  count_users(piece->first, kept.size, -1);
  kept.size = start - piece->first;
  count_users(piece->first, kept.size, +1);
  if (kept.size == 0) pieces_.erase(piece);
  segment_bytes_ -= end - start;
}

void Span::make_available(Address start, Address end) {
  holes_.give(start, end - start);
  free_empty_slabs(start, end);
}

void Span::free_empty_slabs(Address start, Address end) {
  auto slab = slabs_.upper_bound(start);
  if (slab != slabs_.begin()) --slab;
  while (slab != slabs_.end() && slab->first < end) {
    const bool empty = !slab->second.holds && holes_.take_at(slab->first, slab->second.memory.size);
    slab = empty ? slabs_.erase(slab) : std::next(slab);
  }
}

tmsi_range Span::hold(tmsi_range range) noexcept {
  auto slab = std::prev(slabs_.upper_bound(range.address));
  tmsi_range window{slab->first, 0};
  for (; slab != slabs_.end() && slab->first < range.address + range.size; ++slab) {
    ++slab->second.holds;
    ++holds_;
    window.size += slab->second.memory.size;
  }
  return window;
}

void Span::let_go(tmsi_range window) noexcept {
  const Address end = window.address + window.size;
  for (auto slab = slabs_.find(window.address); slab != slabs_.lower_bound(end); ++slab) {
    --slab->second.holds;
    --holds_;
  }
  retry_or_warn([&] { free_empty_slabs(window.address, end); });
}

bool Span::is_held_window(tmsi_range window) const {
  Address at = window.address;
  do {
    const auto slab = slabs_.find(at);
    if (slab == slabs_.end() || !slab->second.holds) return false;
    at += slab->second.memory.size;
  } while (at < window.address + window.size);
  return at == window.address + window.size;
}

std::vector<const PhysicalMemory*> Span::memory_of(tmsi_range window) const {
  std::vector<const PhysicalMemory*> memory;
  for (Address at = window.address; at < window.address + window.size; at += memory.back()->size) {
    memory.push_back(&slabs_.at(at).memory);
  }
  return memory;
}

void Span::drop_unused_backups() noexcept {
  if (backup->has_views()) {
    backup->only_for_views = true;
    return;
  }
  for (Extent& extent : backup->extents) {
    if (used_chunks(extent).none()) extent.clear();
  }
}

void Span::compact(const Copy& copy) {
  for (auto slab = slabs_.begin(); slab != slabs_.end();) {
    const Address start = slab->first;
    const Address end = start + slab->second.memory.size;
    size_t used = 0;
    for (Address chunk = start; chunk < end; chunk += kChunk) used += in_use(chunk) ? kChunk : 0;
    if (used < end - start && !slab->second.holds) shrink_slab(start, end, copy);
    slab = slabs_.lower_bound(end);
  }
}

// Without room for both the old slab and the new ones, the contents go by way of the host. Only an
// attempt tells, because the driver counts a few megabytes as free that it does not hand out.
void Span::shrink_slab(Address start, Address end, const Copy& copy) {
  try {
    return replace_slab(start, false, copy);
  } catch (const Error& error) {
    if (error.status != TMSI_OUT_OF_MEMORY) throw;
  }
  replace_slab(start, true, copy);
  bring_back(start, end, copy);
}

// If another process takes the memory that has just come free, the tensors still work.
void Span::bring_back(Address start, Address end, const Copy& copy) noexcept {
  for (auto slab = slabs_.lower_bound(start); slab != slabs_.end() && slab->first < end;) {
    const Address address = slab->first;
    if (!retry_or_warn([&] { replace_slab(address, false, copy); })) {
      warn("some tensors stay in host memory, and are slow, until their tag is paused and resumed");
    }
    slab = slabs_.upper_bound(address);
  }
}

// The old memory moves to spare addresses, from which the new slabs are filled.
void Span::replace_slab(Address start, bool in_host, const Copy& copy) {
  const size_t size = slabs_.at(start).memory.size;
  const Reservation spare(device(), size);
  auto old = slabs_.extract(start);
  const auto after = slabs_.lower_bound(start);
  try {
    old.mapped().mapping.unmap();
    const Mapping source(old.mapped().memory, spare.address);
    add_slabs_for_used_chunks(start, start + size, in_host);
    for (auto slab = slabs_.lower_bound(start); slab != after; ++slab) {
      copy(slab->first, spare.address + (slab->first - start), slab->second.memory.size);
    }
    find_holes();
  } catch (...) {
    slabs_.erase(slabs_.lower_bound(start), after);
    retry_or_warn([&] { old.mapped().mapping.map(); });
    slabs_.insert(std::move(old));
    throw;
  }
}

void Span::unmap() {
  for (auto& entry : slabs_) entry.second.mapping.unmap();
}

void Span::remap() noexcept {
  for (auto& entry : slabs_) retry_or_warn([&] { entry.second.mapping.map(); });
}

void Span::release() noexcept {
  slabs_.clear();
  holes_ = {};
}

void Span::map_new_memory() {
  add_slabs_for_used_chunks(address(), address() + size());
  find_holes();
}

}  // namespace tmsi
