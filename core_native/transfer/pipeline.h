// Copies chunks between a device and their backups, in one direction.
//
// There are two routes. Pinned host slots take the bulk route, an extent at a time: plain chunks
// are copied directly, and packed ones through staging memory on the device, so that kernels
// overlap copies. Everything else takes the ring.
#pragma once

#include <deque>
#include <optional>

#include "device/handles.h"
#include "transfer/ring.h"

namespace tmsi {

class Pipeline {
 public:
  // Staging is taken only if it leaves `needed_bytes` of device memory free. tmsi.h explains
  // `background`.
  Pipeline(const LockedStreams& streams, size_t needed_bytes, bool background, Meter meter);
  // Gives it TMSI_STAGING_BYTES of device memory, so that it takes none of its own.
  void lend_staging(Address staging) { staging_address_ = staging; }
  // For a restore beside other kernels. One extent's unpacking uses a quarter of a large GPU, but
  // a matrix product that needs all of the GPU waits for it. So the streams unpack at the same
  // time, although the link is idle meanwhile.
  void unpack_in_rounds() { in_rounds_ = true; }
  ~Pipeline() { streams_.drain(); }

  // Queues the stored chunks among `chunks`. `shift` is added to their addresses on the device.
  // Only one thread at a time may call any of these.
  void add(Extent& extent, ChunkSet chunks, Address shift = 0);
  // Sets device memory to a value.
  void fill(const Extent& extent, ChunkSet chunks, unsigned char value, Address shift = 0);
  // Gives each idle stream an extent. Call it between other steps, to keep the link busy.
  void feed();
  // Copies all that is left, and waits for it.
  void finish();

 private:
  // While the driver wipes freed memory, the GPU's copy engines bring data in at half speed. A copy
  // kernel is a little slower than they normally are, but is not affected. So two streams use each
  // way, and since a stream takes an extent whenever it is idle, the faster way does more.
  static constexpr size_t kCopyEngineStreams = 2;
  static constexpr size_t kBulkStreams = 4;
  static constexpr size_t kFillStream = kBulkStreams;
  static_assert(kFillStream < kStreams && kBulkStreams * kExtent == TMSI_STAGING_BYTES);

  struct Work {
    const Extent* extent;
    ChunkSet chunks;
    Address shift;
  };

  struct Unpacking {
    codec::Batch batch;
    size_t count = 0;
  };

  struct Staging {
    explicit Staging(Device& device)
        : range(device, TMSI_STAGING_BYTES),
          memory(device, range.size),
          mapping(memory, range.address) {}
    Reservation range;
    PhysicalMemory memory;
    Mapping mapping;
  };

  bool has_staging();
  bool is_busy(size_t stream) const;
  void start(size_t stream, const Work& work);
  void unpack_copied();
  void copy(size_t stream, const Work& work, Address staging);
  void copy_range(size_t stream, Address on_device, char* on_host, size_t size);

  const LockedStreams& streams_;
  Device& device_;
  const bool background_;
  const Meter meter_;
  bool in_rounds_ = false;
  bool may_stage_;
  std::optional<Staging> staging_;
  Address staging_address_ = 0;
  std::deque<Work> waiting_;
  std::array<size_t, kBulkStreams> in_flight_{};  // bytes
  std::array<Unpacking, kBulkStreams> to_unpack_;
  std::vector<ChunkRef> ring_;
};

}  // namespace tmsi
