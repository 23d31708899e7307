#include "transfer/restore.h"

#include <algorithm>

#include "transfer/pipeline.h"

namespace tmsi {
namespace {

constexpr unsigned char kPoison = 0xFF;  // a NaN in every floating-point format that has one

ChunkSet chunks_in(Place place, const Span& span, const Block& block) {
  ChunkSet found;
  for (size_t i = 0; i < kBlockChunks; ++i) {
    found[i] = block.chunks[i].place == place && span.in_use(block.chunk_address(i));
  }
  return found;
}

ChunkSet stored_chunks(const Span& span, const Block& block) {
  return chunks_in(Place::kHost, span, block) | chunks_in(Place::kDisk, span, block);
}

void count(const RestoreItem& item, Meter meter) {
  for (const Block& block : item.span->backup->blocks) {
    const ChunkSet stored = stored_chunks(*item.span, block);
    meter.expect(stored.count() * kChunk);
    for (size_t i = 0; i < kBlockChunks; ++i)
      *item.moved_bytes += stored[i] * block.chunks[i].bytes;
  }
}

void refill(Pipeline& pipeline, const Span& span, Backup& backup, bool poison) {
  for (Block& block : backup.blocks) {
    pipeline.add(block, stored_chunks(span, block));
    pipeline.fill(block, chunks_in(Place::kZero, span, block), 0);
    if (poison) pipeline.fill(block, chunks_in(Place::kNowhere, span, block), kPoison);
  }
}

}  // namespace

void restore(Device& device, std::vector<RestoreItem> items, size_t needed_bytes, bool poison,
             Meter meter) {
  Phases phases("restore");
  // Spans with contents go first, so that the others are mapped while those are in flight.
  const auto bare = std::stable_partition(items.begin(), items.end(), [](const RestoreItem& item) {
    return item.span->backup != nullptr;
  });
  if (bare == items.begin() && !poison) {
    for (const RestoreItem& item : items) item.span->map();
    phases.end("map");
    return;
  }
  std::for_each(items.begin(), bare, [&](const RestoreItem& item) { count(item, meter); });
  const Lanes lanes(device);
  Pipeline pipeline(lanes, Direction::kRestore, needed_bytes, meter);
  for (const RestoreItem& item : items) {
    Span& span = *item.span;
    span.map();
    if (span.backup) {
      refill(pipeline, span, *span.backup, poison);
    } else if (poison) {
      Backup nothing(device, span.address(), span.size());
      refill(pipeline, span, nothing, poison);
    } else {
      pipeline.feed();
    }
  }
  phases.end("map and queue");
  pipeline.finish();
  phases.end("copy");
}

}  // namespace tmsi
