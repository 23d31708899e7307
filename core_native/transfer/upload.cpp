#include "transfer/upload.h"

#include <algorithm>

#include "transfer/pipeline.h"

namespace tmsi {
namespace {

static_assert(kChunk == TMSI_CHUNK_BYTES);

// Chunks of one extent that all move by the same distance.
struct Run {
  Span* span;
  Extent* extent;
  Address shift;
  ChunkSet chunks;
};

Span& paused_span_at(Tag& tag, Span* likely, Address chunk) {
  const auto holds = [&](const Span& span) { return chunk - span.address() < span.size(); };
  if (likely && holds(*likely)) return *likely;
  const auto found = std::find_if(tag.spans.begin(), tag.spans.end(), holds);
  if (found == tag.spans.end()) throw Error(TMSI_INVALID, "the tag has no such chunk");
  if (!found->paused || !found->backup) throw Error(TMSI_NO_BACKUP, "this memory has no backup");
  return *found;
}

std::vector<Run> runs_of(Tag& tag, const std::vector<Address>& chunks, Address destination) {
  std::vector<Run> runs;
  for (const Address chunk : chunks) {
    Span& span = paused_span_at(tag, runs.empty() ? nullptr : runs.back().span, chunk);
    const size_t number = (chunk - span.address()) / kChunk;
    Extent& extent = span.backup->extents[number / kExtentChunks];
    if (extent.chunks[number % kExtentChunks].where == Where::kNowhere) {
      throw Error(TMSI_NO_BACKUP, "the last pause dropped these contents");
    }
    const Address shift = destination - chunk;
    if (runs.empty() || runs.back().extent != &extent || runs.back().shift != shift) {
      runs.push_back({&span, &extent, shift, {}});
    }
    runs.back().chunks.set(number % kExtentChunks);
    destination += kChunk;
  }
  return runs;
}

}  // namespace

void upload(Tag& tag, const std::vector<Address>& chunks, Address destination, Address staging) {
  const TransferLock lock(tag);
  const std::vector<Run> runs = runs_of(tag, chunks, destination);
  if (runs.empty()) return;
  const LockedStreams streams(runs.front().span->device(), Direction::kRestore);
  Pipeline pipeline(streams, 0, /*background=*/true, Meter(nullptr));
  pipeline.lend_staging(staging);
  for (const Run& run : runs) {
    pipeline.add(*run.extent, run.chunks, run.shift);
    pipeline.fill(*run.extent, run.chunks & run.extent->chunks_in(Where::kZero), 0, run.shift);
  }
  pipeline.finish();
}

}  // namespace tmsi
