// Gives one device's paused spans their memory and contents back.
#pragma once

#include <vector>

#include "registry/span.h"
#include "support/meter.h"

namespace tmsi {

struct RestoreItem {
  Span* span;
  uint64_t* copied_bytes;  // increased by the bytes that are copied
};

// If it throws, no work is left queued, the backups are intact, and the spans must be released.
void restore(Device& device, std::vector<RestoreItem> items, size_t needed_bytes,
             const tmsi_options& options, Meter meter);

}  // namespace tmsi
