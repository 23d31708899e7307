// Moves chunks one at a time through pinned buffers, with a thread for each buffer. It serves the
// disk, unpinned host memory and a GPU that is too full for staging: it takes no device memory.
#pragma once

#include <vector>

#include "store/backup.h"
#include "support/meter.h"
#include "transfer/lanes.h"

namespace tmsi {

enum class Direction { kSave, kRestore };

struct RingItem {
  Block* block;
  size_t chunk;
};

void move_by_ring(const Lanes& lanes, Direction direction, const std::vector<RingItem>& items,
                  Meter meter);

}  // namespace tmsi
