// The ring copies chunks one at a time through pinned buffers, with a thread for each. It takes no
// device memory, and serves the disk, unpinned host memory and a GPU too full for staging.
#pragma once

#include <vector>

#include "store/backup.h"
#include "support/meter.h"
#include "transfer/locked_streams.h"

namespace tmsi {

void copy_by_ring(const LockedStreams& streams, const std::vector<ChunkRef>& items, Meter meter);

}  // namespace tmsi
