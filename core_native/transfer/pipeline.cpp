#include "transfer/pipeline.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace tmsi {
namespace {

// The jobs that pack or unpack `chunks`. Their packed bytes lie from `start` as in the host slot.
codec::Batch jobs(const Extent& extent, ChunkSet chunks, Address shift, Address start) {
  codec::Batch batch{};
  size_t count = 0;
  for (size_t i = 0; i < kExtentChunks; ++i) {
    const Chunk& chunk = extent.chunks[i];
    if (!chunks[i]) continue;
    batch.jobs[count++] = chunk.job(extent.chunk_address(i) + shift, start + chunk.offset);
  }
  return batch;
}

}  // namespace

Pipeline::Pipeline(const LockedStreams& streams, size_t needed_bytes, bool background, Meter meter)
    : streams_(streams), device_(streams.device), background_(background), meter_(meter) {
  // Twice the staging, to leave room for page tables.
  may_stage_ =
      needed_bytes == 0 || device_.memory->free_bytes() >= needed_bytes + 2 * TMSI_STAGING_BYTES;
}

bool Pipeline::has_staging() {
  if (may_stage_ && !staging_address_) {
    try {
      staging_address_ = staging_.emplace(device_).range.address;
    } catch (const Error& error) {
      if (error.status != TMSI_OUT_OF_MEMORY) throw;
      may_stage_ = false;
    }
  }
  return may_stage_;
}

void Pipeline::add(Extent& extent, ChunkSet chunks, Address shift) {
  ChunkSet bulk;
  for (size_t i = 0; i < kExtentChunks; ++i) {
    const Chunk& chunk = extent.chunks[i];
    if (!chunks[i] || !chunk.stored()) continue;
    if (chunk.where == Where::kHost && extent.host->pinned() &&
        (!chunk.packed() || has_staging())) {
      bulk.set(i);
    } else {
      ring_.push_back({&extent, i, shift});
    }
  }
  if (bulk.any()) waiting_.push_back({&extent, bulk, shift});
  feed();
}

void Pipeline::fill(const Extent& extent, ChunkSet chunks, unsigned char value, Address shift) {
  for (size_t first = 0; first < kExtentChunks; ++first) {
    size_t end = first;
    while (end < kExtentChunks && chunks[end]) ++end;
    if (end > first) {
      streams_->fill(kFillStream, extent.chunk_address(first) + shift, value,
                     (end - first) * kChunk);
    }
    first = end;
  }
}

bool Pipeline::is_busy(size_t stream) const {
  return in_flight_[stream] > 0 && !streams_->idle(stream);
}

void Pipeline::feed() {
  if (in_rounds_) {
    for (size_t stream = 0; stream < kBulkStreams; ++stream) {
      if (is_busy(stream)) return;
    }
    unpack_copied();
  }
  for (size_t stream = 0; stream < kBulkStreams && !waiting_.empty(); ++stream) {
    if (!in_rounds_ && is_busy(stream)) continue;
    const Work work = waiting_.front();
    waiting_.pop_front();
    meter_.advance(std::exchange(in_flight_[stream], work.chunks.count() * kChunk));
    start(stream, work);
  }
}

// Each stream owns an extent of the staging.
void Pipeline::start(size_t stream, const Work& work) {
  const Extent& extent = *work.extent;
  ChunkSet packed;
  for (size_t i = 0; i < kExtentChunks; ++i)
    packed[i] = work.chunks[i] && extent.chunks[i].packed();
  if (packed.none()) return copy(stream, work, 0);
  const Address staging = staging_address_ + stream * kExtent;
  const codec::Batch batch = jobs(extent, packed, work.shift, staging);
  if (streams_.direction == Direction::kSave) streams_->pack(stream, batch, packed.count());
  copy(stream, work, staging);
  if (streams_.direction == Direction::kRestore) to_unpack_[stream] = {batch, packed.count()};
  if (!in_rounds_) unpack_copied();
}

// Each kernel runs after its stream's copy, and before the next one overwrites the staging.
void Pipeline::unpack_copied() {
  for (size_t stream = 0; stream < kBulkStreams; ++stream) {
    Unpacking& next = to_unpack_[stream];
    if (next.count > 0) streams_->unpack(stream, next.batch, std::exchange(next.count, 0));
  }
}

// One copy for each run of chunks that is contiguous on the device and on the host.
void Pipeline::copy(size_t stream, const Work& work, Address staging) {
  const Extent& extent = *work.extent;
  Address start = 0;
  size_t offset = 0;
  size_t size = 0;
  const auto flush = [&] {
    const size_t seam = extent.host->seam();
    const size_t before_seam = offset < seam ? std::min(size, seam - offset) : 0;
    copy_range(stream, start, extent.host->data() + offset, before_seam);
    copy_range(stream, start + before_seam, extent.host->data() + offset + before_seam,
               size - before_seam);
  };
  for (size_t i = 0; i < kExtentChunks; ++i) {
    if (!work.chunks[i]) continue;
    const Chunk& chunk = extent.chunks[i];
    const Address on_device =
        chunk.packed() ? staging + chunk.offset : extent.chunk_address(i) + work.shift;
    if (on_device != start + size || chunk.offset != offset + size) {
      flush();
      start = on_device;
      offset = chunk.offset;
      size = 0;
    }
    size += chunk.bytes;
  }
  flush();
}

void Pipeline::copy_range(size_t stream, Address on_device, char* on_host, size_t size) {
  if (size == 0) return;
  if (streams_.direction == Direction::kSave) {
    streams_->copy_out(stream, on_host, on_device, size);
  } else if (stream < kCopyEngineStreams || background_ || !streams_->has_kernels()) {
    streams_->copy_in(stream, on_device, on_host, size);
  } else {
    streams_->copy_by_kernel(stream, on_device, device_.memory->device_address(on_host), size);
  }
}

void Pipeline::finish() {
  for (feed(); !waiting_.empty(); feed()) {
    // Polling takes the driver's locks, which the thread that launches the other work needs too.
    background_ ? std::this_thread::sleep_for(std::chrono::microseconds(300))
                : std::this_thread::yield();
  }
  unpack_copied();
  copy_by_ring(streams_, ring_, meter_);
  for (size_t stream = 0; stream < kStreams; ++stream) streams_->wait(stream);
  for (size_t& bytes : in_flight_) meter_.advance(std::exchange(bytes, 0));
}

}  // namespace tmsi
