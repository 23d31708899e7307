#include "transfer/ring.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "support/host_limits.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

// A disk answers in bursts, and needs a queue deep enough to last while those chunks are handled.
constexpr size_t kDiskBuffers = 64;

// The lanes' own buffers, and for one move as many more as are wanted, if the host can spare them.
class Buffers {
 public:
  Buffers(const Lanes& lanes, size_t wanted) : lanes_(lanes) {
    if (wanted <= kLanes || lanes.device.ordinal == TMSI_CPU) return;
    const size_t bytes = (wanted - kLanes) * kChunk;
    if (host_available_bytes() < 4 * bytes) return;
    more_.emplace(bytes);
    touch(more_->data(), bytes);
    if (lanes.device.pin(more_->data(), bytes)) count_ = wanted;
  }
  ~Buffers() {
    if (count_ == kLanes) return;
    lanes_.drain();
    insist([&] { lanes_.device.unpin(more_->data()); });
  }
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;

  size_t count() const { return count_; }
  char* on_host(size_t index) const { return range_of(index) + offset_of(index); }
  Address on_device(size_t index) const {
    return lanes_.device.reach(range_of(index)) + offset_of(index);
  }

 private:
  char* range_of(size_t index) const {
    return index < kLanes ? lanes_.device.buffer(0) : more_->data();
  }
  static size_t offset_of(size_t index) {
    return (index < kLanes ? index : index - kLanes) * kChunk;
  }

  const Lanes& lanes_;
  std::optional<HostPages> more_;
  size_t count_ = kLanes;
};

void move_one(Device& device, Direction direction, const RingItem& item, const Buffers& buffers,
              size_t worker) {
  const size_t lane = worker % kLanes;
  char* buffer = buffers.on_host(worker);
  Block& block = *item.block;
  const Chunk& chunk = block.chunks[item.chunk];
  const Address address = block.chunk_address(item.chunk);
  char* on_host = chunk.place == Place::kHost ? block.host->data() + chunk.offset : nullptr;
  const codec::Batch batch = {{chunk.job(address, chunk.packed() ? buffers.on_device(worker) : 0)}};
  if (direction == Direction::kSave) {
    chunk.packed() ? device.pack(lane, batch, 1) : device.copy_out(lane, buffer, address, kChunk);
    device.wait(lane);
    on_host ? void(std::memcpy(on_host, buffer, chunk.bytes))
            : block.disk->write(item.chunk, buffer);
  } else {
    on_host ? void(std::memcpy(buffer, on_host, chunk.bytes))
            : block.disk->read(item.chunk, buffer);
    chunk.packed() ? device.unpack(lane, batch, 1) : device.copy_in(lane, address, buffer, kChunk);
    device.wait(lane);
  }
}

}  // namespace

void move_by_ring(const Lanes& lanes, Direction direction, const std::vector<RingItem>& items,
                  Meter meter) {
  const auto on_disk = std::count_if(items.begin(), items.end(), [](const RingItem& item) {
    return item.block->chunks[item.chunk].place == Place::kDisk;
  });
  // A further buffer pays for its pinning once it carries a few chunks.
  const Buffers buffers(lanes, std::min(static_cast<size_t>(on_disk) / 4, kDiskBuffers));
  parallel_for(items.size(), buffers.count(), [&](size_t i, size_t worker) {
    move_one(lanes.device, direction, items[i], buffers, worker);
    meter.advance(kChunk);
  });
}

}  // namespace tmsi
