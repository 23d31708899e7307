#include "transfer/restore.h"

#include <algorithm>

#include "support/phase_timer.h"
#include "transfer/pipeline.h"

namespace tmsi {
namespace {

constexpr unsigned char kPoison = 0xFF;  // a NaN in every floating-point format that has one

ChunkSet stored_chunks(const Span& span, const Extent& extent) {
  return span.used_chunks(extent) &
         (extent.chunks_in(Where::kHost) | extent.chunks_in(Where::kDisk));
}

void count(const RestoreItem& item, Meter meter) {
  for (const Extent& extent : item.span->backup->extents) {
    const ChunkSet stored = stored_chunks(*item.span, extent);
    meter.expect(stored.count() * kChunk);
    for (size_t i = 0; i < kExtentChunks; ++i)
      *item.copied_bytes += stored[i] * extent.chunks[i].bytes;
  }
}

void refill(Pipeline& pipeline, const Span& span, Backup& backup, bool poison) {
  for (Extent& extent : backup.extents) {
    const ChunkSet used = span.used_chunks(extent);
    pipeline.add(extent, stored_chunks(span, extent));
    pipeline.fill(extent, used & extent.chunks_in(Where::kZero), 0);
    if (poison) pipeline.fill(extent, used & extent.chunks_in(Where::kNowhere), kPoison);
  }
}

void map_all(const std::vector<RestoreItem>& items) {
  for (const RestoreItem& item : items) item.span->map_new_memory();
}

}  // namespace

void restore(Device& device, std::vector<RestoreItem> items, size_t needed_bytes,
             const tmsi_options& options, Meter meter) {
  PhaseTimer timer("restore");
  const bool poison = options.poison;
  // Spans with contents go first, so that the others are mapped while those are in flight.
  const auto no_backup =
      std::stable_partition(items.begin(), items.end(),
                            [](const RestoreItem& item) { return item.span->backup != nullptr; });
  if (no_backup == items.begin() && !poison) {
    map_all(items);
    timer.end("map");
    return;
  }
  std::for_each(items.begin(), no_backup, [&](const RestoreItem& item) { count(item, meter); });
  // Mapping blocks other threads' kernel launches, so a background restore does it all at once.
  const bool map_first = options.background;
  if (map_first) map_all(items);
  const LockedStreams streams(device, Direction::kRestore);
  Pipeline pipeline(streams, map_first ? 0 : needed_bytes, options.background, meter);
  if (options.background) pipeline.unpack_in_rounds();
  for (const RestoreItem& item : items) {
    Span& span = *item.span;
    if (!map_first) span.map_new_memory();
    if (span.backup) {
      refill(pipeline, span, *span.backup, poison);
    } else if (poison) {
      Backup nothing(device, span.address(), span.size());
      refill(pipeline, span, nothing, poison);
    } else {
      pipeline.feed();
    }
  }
  timer.end("map and queue");
  pipeline.finish();
  timer.end("copy");
}

}  // namespace tmsi
