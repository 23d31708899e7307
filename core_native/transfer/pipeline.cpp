#include "transfer/pipeline.h"

#include <cstring>
#include <utility>

#include "support/parallel.h"

namespace tmsi {

Pipeline::Pipeline(const Lanes& lanes, Direction direction, size_t needed_bytes, Meter meter)
    : lanes_(lanes), device_(lanes.device), direction_(direction), meter_(meter) {
  // Twice the staging, to leave room for page tables.
  may_stage_ = needed_bytes == 0 || device_.free_bytes() >= needed_bytes + 2 * kBulkLanes * kBlock;
}

bool Pipeline::has_staging() {
  if (may_stage_ && !staging_) {
    try {
      staging_.emplace(device_);
    } catch (const Error& error) {
      if (error.status != TMSI_OUT_OF_MEMORY) throw;
      may_stage_ = false;
    }
  }
  return may_stage_;
}

void Pipeline::add(Block& block, ChunkSet chunks) {
  std::lock_guard lock(mutex_);
  ChunkSet bulk;
  for (size_t i = 0; i < kBlockChunks; ++i) {
    const Chunk& chunk = block.chunks[i];
    if (!chunks[i] || !chunk.stored()) continue;
    if (chunk.place == Place::kHost && block.host->pinned() && (!chunk.packed() || has_staging())) {
      bulk.set(i);
    } else {
      ring_.push_back({&block, i});
    }
  }
  if (bulk.any()) move_bulk(block, bulk);
}

void Pipeline::fill(const Block& block, ChunkSet chunks, unsigned char value) {
  for (size_t first = 0; first < kBlockChunks; ++first) {
    size_t end = first;
    while (end < kBlockChunks && chunks[end]) ++end;
    if (end > first) {
      device_.fill(kBulkLanes, block.chunk_address(first), value, (end - first) * kChunk);
    }
    first = end;
  }
}

// A lane owns a block of the staging, so the order of its queue keeps that from being reused early.
void Pipeline::move_bulk(Block& block, ChunkSet chunks) {
  const size_t lane = turn_++ % kBulkLanes;
  if (meter_.watched()) {
    device_.wait(lane);
    meter_.advance(std::exchange(in_flight_[lane], chunks.count() * kChunk));
  }
  const Address staging = staging_ ? staging_->range.address + lane * kBlock : 0;
  codec::Batch batch{};
  size_t jobs = 0;
  for (size_t i = 0; i < kBlockChunks; ++i) {
    const Chunk& chunk = block.chunks[i];
    if (chunks[i] && chunk.packed()) {
      batch.jobs[jobs++] = chunk.job(block.chunk_address(i), staging + chunk.offset);
    }
  }
  if (jobs > 0 && direction_ == Direction::kSave) device_.pack(lane, batch, jobs);
  if (jobs == 0 || direction_ == Direction::kSave) return copy(lane, block, chunks, staging);
  // One copy at a time. Lanes that shared the link would end together, and unpack while it idles.
  device_.follow(lane);
  copy(lane, block, chunks, staging);
  device_.mark(lane);
  device_.unpack(lane, batch, jobs);
}

// One copy for each run of chunks that is unbroken on both sides.
void Pipeline::copy(size_t lane, const Block& block, ChunkSet chunks, Address staging) {
  Address start = 0;
  size_t offset = 0;
  size_t size = 0;
  const auto flush = [&] {
    if (size == 0) return;
    if (direction_ == Direction::kSave) {
      device_.copy_out(lane, block.host->data() + offset, start, size);
    } else {
      device_.copy_in(lane, start, block.host->data() + offset, size);
    }
  };
  for (size_t i = 0; i < kBlockChunks; ++i) {
    if (!chunks[i]) continue;
    const Chunk& chunk = block.chunks[i];
    const Address on_device = chunk.packed() ? staging + chunk.offset : block.chunk_address(i);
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

void Pipeline::move_by_ring(const RingItem& item, size_t lane) {
  Block& block = *item.block;
  const Chunk& chunk = block.chunks[item.chunk];
  const Address address = block.chunk_address(item.chunk);
  char* buffer = device_.buffer(lane);
  char* on_host = chunk.place == Place::kHost ? block.host->data() + chunk.offset : nullptr;
  const codec::Batch batch = {{chunk.job(address, device_.buffer_on_device(lane))}};
  if (direction_ == Direction::kSave) {
    chunk.packed() ? device_.pack(lane, batch, 1) : device_.copy_out(lane, buffer, address, kChunk);
    device_.wait(lane);
    on_host ? void(std::memcpy(on_host, buffer, chunk.bytes))
            : block.disk->write(item.chunk, buffer);
  } else {
    on_host ? void(std::memcpy(buffer, on_host, chunk.bytes))
            : block.disk->read(item.chunk, buffer);
    chunk.packed() ? device_.unpack(lane, batch, 1)
                   : device_.copy_in(lane, address, buffer, kChunk);
    device_.wait(lane);
  }
  meter_.advance(kChunk);
}

void Pipeline::finish() {
  parallel_for(ring_.size(), kLanes, [&](size_t i, size_t lane) { move_by_ring(ring_[i], lane); });
  lanes_.wait();
  for (size_t& bytes : in_flight_) meter_.advance(std::exchange(bytes, 0));
}

}  // namespace tmsi
