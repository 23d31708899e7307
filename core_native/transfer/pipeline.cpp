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
  if (bulk.any()) waiting_.push_back({&block, bulk});
  feed();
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

void Pipeline::feed() {
  for (size_t lane = 0; lane < kBulkLanes && !waiting_.empty(); ++lane) {
    if (in_flight_[lane] > 0 && !device_.idle(lane)) continue;
    const Load load = waiting_.front();
    waiting_.pop_front();
    meter_.advance(std::exchange(in_flight_[lane], load.chunks.count() * kChunk));
    start(lane, *load.block, load.chunks);
  }
}

// Each lane owns a block of the staging.
void Pipeline::start(size_t lane, const Block& block, ChunkSet chunks) {
  ChunkSet packed;
  for (size_t i = 0; i < kBlockChunks; ++i) packed[i] = chunks[i] && block.chunks[i].packed();
  if (packed.none()) return copy(lane, block, chunks, 0);
  const Address staging = staging_->range.address + lane * kBlock;
  const codec::Batch batch = jobs(block, packed, staging);
  if (direction_ == Direction::kSave) device_.pack(lane, batch, packed.count());
  copy(lane, block, chunks, staging);
  if (direction_ == Direction::kRestore) device_.unpack(lane, batch, packed.count());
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
    } else if (lane < kEngineLanes || !device_.has_kernels()) {
      device_.copy_in(lane, start, block.host->data() + offset, size);
    } else {
      device_.copy_by_kernel(lane, start, device_.reach(block.host->data()) + offset, size);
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
  for (feed(); !waiting_.empty(); feed()) std::this_thread::yield();
  move_by_ring(lanes_, direction_, ring_, meter_);
  lanes_.wait();
  for (size_t& bytes : in_flight_) meter_.advance(std::exchange(bytes, 0));
}

}  // namespace tmsi
