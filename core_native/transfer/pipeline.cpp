#include "transfer/pipeline.h"

#include <thread>
#include <utility>

namespace tmsi {
namespace {

// For the packed form of `chunks`, laid out from `start` as in the block's host slot.
codec::Batch jobs(const Block& block, ChunkSet chunks, Address start) {
  codec::Batch batch{};
  size_t count = 0;
  for (size_t i = 0; i < kBlockChunks; ++i) {
    const Chunk& chunk = block.chunks[i];
    if (chunks[i]) batch.jobs[count++] = chunk.job(block.chunk_address(i), start + chunk.offset);
  }
  return batch;
}

}  // namespace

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
      device_.fill(kFillLane, block.chunk_address(first), value, (end - first) * kChunk);
    }
    first = end;
  }
}

// Copies in can be held up just after GPU memory has been freed. Until the first one has arrived,
// kernels unpack straight from the host, which is slower than a copy but needs no copy engine.
std::optional<size_t> Pipeline::bypass_lane() {
  if (first_copy_ != FirstCopy::kQueued) return std::nullopt;
  while (!device_.idle(kStagingLane)) {
    for (const size_t lane : kBypassLanes) {
      if (device_.idle(lane)) return lane;
    }
    std::this_thread::yield();
  }
  first_copy_ = FirstCopy::kArrived;
  return std::nullopt;
}

// A lane owns a block of the staging, so the order of its queue keeps that from being reused early.
void Pipeline::move_bulk(Block& block, ChunkSet chunks) {
  ChunkSet packed;
  for (size_t i = 0; i < kBlockChunks; ++i) packed[i] = chunks[i] && block.chunks[i].packed();
  const std::optional<size_t> bypass = packed.any() ? bypass_lane() : std::nullopt;
  if (bypass) {
    const Address on_host = device_.reach(block.host->data());
    device_.unpack(*bypass, jobs(block, packed, on_host), packed.count());
    meter_.advance(packed.count() * kChunk);
    chunks &= ~std::exchange(packed, {});
    if (chunks.none()) return;
  }

  const size_t lane = turn_++ % kBulkLanes;
  if (meter_.watched()) {
    device_.wait(lane);
    meter_.advance(std::exchange(in_flight_[lane], chunks.count() * kChunk));
  }
  if (packed.none()) return copy(lane, block, chunks, 0);
  const Address staging = staging_->range.address + lane * kBlock;
  if (direction_ == Direction::kSave) {
    device_.pack(lane, jobs(block, packed, staging), packed.count());
    return copy(lane, block, chunks, staging);
  }
  device_.chain(lane, kStagingLane);
  copy(kStagingLane, block, chunks, staging);
  device_.chain(kStagingLane, lane);
  device_.unpack(lane, jobs(block, packed, staging), packed.count());
  if (first_copy_ == FirstCopy::kNotQueued) first_copy_ = FirstCopy::kQueued;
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

void Pipeline::finish() {
  move_by_ring(lanes_, direction_, ring_, meter_);
  lanes_.wait();
  for (size_t& bytes : in_flight_) meter_.advance(std::exchange(bytes, 0));
}

}  // namespace tmsi
