#include "transfer/compact.h"

#include "registry/registry.h"
#include "transfer/locked_streams.h"

namespace tmsi {

void compact(Device& device, size_t wanted_free) {
  device.memory->synchronize();
  for (int id = 0; id < registry::tag_count(); ++id) {
    Tag& tag = registry::tag(id);
    const std::lock_guard lock(tag.mutex);
    const LockedStreams streams(device, Direction::kRestore);
    if (!streams->has_kernels()) return;
    for (Span& span : tag.spans) {
      if (&span.device() != &device || span.mapped_bytes() <= span.used_bytes()) continue;
      if (device.memory->free_bytes() >= wanted_free) return;
      span.compact([&](Address to, Address from, size_t size) {
        streams->copy_by_kernel(0, to, from, size);
        if (!retry_or_warn([&] { streams->wait(0); })) {
          throw Error(TMSI_DRIVER, device.name() + " has failed");
        }
      });
    }
  }
}

}  // namespace tmsi
