#include "registry/exports.h"

#include <unistd.h>

#include <algorithm>

#include "registry/registry.h"

namespace tmsi::exports {
namespace {

struct HeldWindow : registry::LocatedSpan {
  explicit HeldWindow(tmsi_range window) : LocatedSpan(window.address) {
    if (!span->is_held_window(window)) throw Error(TMSI_INVALID, "this window is not held");
  }
};

tmsi_range hold_one(tmsi_range range) {
  const registry::Located found(range);
  if (found.span->paused)
    throw Error(TMSI_NOT_SHAREABLE, "tag '" + found.tag->name + "' is paused");
  return found.span->hold(range);
}

}  // namespace

void hold(const tmsi_range* ranges, size_t count, tmsi_range* windows) {
  size_t done = 0;
  try {
    for (; done < count; ++done) windows[done] = hold_one(ranges[done]);
  } catch (...) {
    let_go(windows, done);
    throw;
  }
}

void let_go(const tmsi_range* windows, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const HeldWindow found(windows[i]);
    found.span->let_go(windows[i]);
    found.tag->remove_if_unused(*found.span);
  }
}

size_t make_descriptors(const tmsi_range* windows, size_t count, int32_t* descriptors,
                        uint64_t* sizes) {
  size_t made = 0;
  try {
    for (size_t i = 0; i < count; ++i) {
      const HeldWindow found(windows[i]);
      const std::vector<const PhysicalMemory*> slabs = found.span->memory_of(windows[i]);
      if (made + slabs.size() > TMSI_MAX_EXPORTS) break;
      for (const PhysicalMemory* slab : slabs) {
        descriptors[made] = slab->device.memory->export_descriptor(slab->handle);
        sizes[made++] = slab->size;
      }
    }
  } catch (...) {
    std::for_each(descriptors, descriptors + made, close);
    throw;
  }
  return made;
}

}  // namespace tmsi::exports
