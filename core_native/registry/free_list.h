// The unused parts of an address range.
#pragma once

#include <iterator>
#include <map>
#include <optional>

#include "support/sizes.h"

namespace tmsi {

class FreeList {
 public:
  size_t bytes() const { return bytes_; }

  // Returns the lowest address at which `size` bytes fit.
  std::optional<Address> take(size_t size) noexcept {
    if (size > bytes_) return std::nullopt;
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      auto& [end, start] = *hole;
      if (end - start < size) continue;
      const Address taken = start;
      start += size;
      bytes_ -= size;
      if (start == end) holes_.erase(hole);
      return taken;
    }
    return std::nullopt;
  }

  // Takes exactly this range, if all of it is free.
  bool take_at(Address start, size_t size) {
    const auto hole = holes_.lower_bound(start + size);
    if (hole == holes_.end() || hole->second > start) return false;
    if (hole->second < start) holes_.emplace_hint(hole, start, hole->second);
    hole->second = start + size;
    if (hole->first == hole->second) holes_.erase(hole);
    bytes_ -= size;
    return true;
  }

  void give(Address start, size_t size) {
    if (size == 0) return;
    auto hole = holes_.upper_bound(start);
    if (hole == holes_.end() || hole->second != start + size) {
      hole = holes_.emplace_hint(hole, start + size, start);
    }
    hole->second = start;
    if (hole != holes_.begin() && std::prev(hole)->first == start) {
      hole->second = std::prev(hole)->second;
      holes_.erase(std::prev(hole));
    }
    bytes_ += size;
  }

 private:
  std::map<Address, Address> holes_;  // end -> start, so that take() never changes a key
  size_t bytes_ = 0;
};

}  // namespace tmsi
