#include "transfer/ring.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "support/booking.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

// A disk completes requests in bursts. This many keep it busy while a burst is being handled.
constexpr size_t kDiskBuffers = 64;

// The streams' own buffers, and extra ones up to `wanted` if the host can spare the memory.
class Buffers : NonCopyable {
 public:
  Buffers(const LockedStreams& streams, size_t wanted) : streams_(streams) {
    if (wanted <= kStreams || streams.device.is_cpu()) return;
    const size_t bytes = (wanted - kStreams) * kChunk;
    try {
      const HostBooking booking(bytes, /*may_wait=*/false);
      touch(more_.emplace(bytes).data(), bytes);
    } catch (const Error&) {
      return;
    }
    if (memory_.pin(more_->data(), bytes)) count_ = wanted;
  }
  ~Buffers() {
    if (count_ == kStreams) return;
    streams_.drain();
    retry_or_warn([&] { memory_.unpin(more_->data()); });
  }

  size_t count() const { return count_; }
  char* on_host(size_t i) const { return range_of(i) + offset_of(i); }
  Address on_device(size_t i) const { return memory_.device_address(range_of(i)) + offset_of(i); }

 private:
  char* range_of(size_t i) const { return i < kStreams ? streams_->buffer(0) : more_->data(); }
  static size_t offset_of(size_t i) { return (i < kStreams ? i : i - kStreams) * kChunk; }

  const LockedStreams& streams_;
  Memory& memory_ = *streams_.device.memory;
  std::optional<HostPages> more_;
  size_t count_ = kStreams;
};

void copy_one(const LockedStreams& streams, ChunkRef ref, const Buffers& buffers, size_t worker) {
  const size_t stream = worker % kStreams;
  char* buffer = buffers.on_host(worker);
  const Chunk& chunk = ref.chunk();
  const Address address = ref.address();
  char* on_host = chunk.where == Where::kHost ? ref.extent->host->data() + chunk.offset : nullptr;
  const codec::Batch batch = {{chunk.job(address, chunk.packed() ? buffers.on_device(worker) : 0)}};
  if (streams.direction == Direction::kSave) {
    if (chunk.packed()) streams->pack(stream, batch, 1);
    if (!chunk.packed()) streams->copy_out(stream, buffer, address, kChunk);
    streams->wait(stream);
    if (on_host) std::memcpy(on_host, buffer, chunk.bytes);
    if (!on_host) ref.extent->disk->write(ref.index, buffer);
  } else {
    if (on_host) std::memcpy(buffer, on_host, chunk.bytes);
    if (!on_host) ref.extent->disk->read(ref.index, buffer);
    if (chunk.packed()) streams->unpack(stream, batch, 1);
    if (!chunk.packed()) streams->copy_in(stream, address, buffer, kChunk);
    streams->wait(stream);
  }
}

}  // namespace

void copy_by_ring(const LockedStreams& streams, const std::vector<ChunkRef>& items, Meter meter) {
  const auto on_disk = std::count_if(
      items.begin(), items.end(), [](ChunkRef ref) { return ref.chunk().where == Where::kDisk; });
  // Pinning an extra buffer takes time, so each has to carry at least four chunks.
  const Buffers buffers(streams, std::min(static_cast<size_t>(on_disk) / 4, kDiskBuffers));
  parallel_for(items.size(), buffers.count(), [&](size_t i, size_t worker) {
    copy_one(streams, items[i], buffers, worker);
    meter.advance(kChunk);
  });
}

}  // namespace tmsi
