#include "transfer/save.h"

#include <algorithm>
#include <mutex>

#include "codec/reference.h"
#include "support/booking.h"
#include "support/parallel.h"
#include "support/phase_timer.h"
#include "transfer/pipeline.h"

namespace tmsi {
namespace {

// A chunk that would not shrink to this size is not worth the time that packing takes. The wide
// form starts from 0.84, and an optimizer's state often lies above 0.9, so it has a limit of its
// own.
constexpr size_t kLargestPacked = kChunk * 9 / 10;
constexpr size_t kLargestWide = kChunk * 98 / 100;

// What an extent's backup is to hold. Chunks start as plain and in host memory; later steps refine
// it.
struct Plan {
  const SaveItem* item;
  Extent* extent;
  std::array<Chunk, kExtentChunks> chunks;
  ChunkSet to_write;
  size_t stable_bytes;  // see HostSlot::set_pinned
};

std::vector<Plan> start_plans(const std::vector<SaveItem>& items, const Discards& discards) {
  std::vector<Plan> plans;
  for (const SaveItem& item : items) {
    Span& span = *item.span;
    if (span.backup && span.backup->only_for_views) span.backup.reset();
    if (!span.backup)
      span.backup = std::make_unique<Backup>(span.device(), span.address(), span.size());
    for (Extent& extent : span.backup->extents) {
      Plan& plan = plans.emplace_back(Plan{&item, &extent, {}, {}, 0});
      const ChunkSet used = span.used_chunks(extent);
      for (size_t i = 0; i < kExtentChunks; ++i) {
        if (!used[i] || discards.cover(extent.chunk_address(i))) continue;
        plan.chunks[i].where = Where::kHost;
        plan.chunks[i].bytes = kChunk;
      }
    }
  }
  return plans;
}

void apply_survey(Chunk& chunk, const codec::Survey& found, const Device& device, bool pack) {
  chunk.hash = found.hash;
  chunk.hashed = true;
  if (!pack) return;
  if (!found.nonzero) {
    chunk.where = Where::kZero;
    chunk.bytes = 0;
    return;
  }
  // On the CPU, packing would be slower than writing the whole chunk to disk.
  const size_t packed = codec::packed_bytes(found.escapes, found.wide);
  if (packed > (found.wide ? kLargestWide : kLargestPacked) || device.is_cpu()) return;
  chunk.bytes = static_cast<uint32_t>(packed);
  chunk.base = static_cast<uint8_t>(found.base);
  chunk.wide = found.wide;
}

void survey(const LockedStreams& streams, std::vector<Plan>& plans, bool pack) {
  constexpr size_t kCapacity = kChunk / sizeof(codec::Survey);
  auto* table = reinterpret_cast<codec::Survey*>(streams->buffer(0));
  std::vector<Chunk*> listed;
  const auto flush = [&] {
    if (listed.empty()) return;
    streams->survey(0, listed.size());
    streams->wait(0);
    for (size_t i = 0; i < listed.size(); ++i)
      apply_survey(*listed[i], table[i], streams.device, pack);
    listed.clear();
  };
  for (Plan& plan : plans) {
    for (size_t i = 0; i < kExtentChunks; ++i) {
      if (!plan.chunks[i].stored()) continue;
      table[listed.size()].address = plan.extent->chunk_address(i);
      listed.push_back(&plan.chunks[i]);
      if (listed.size() == kCapacity) flush();
    }
  }
  flush();
}

// Sets the chunks' offsets, and returns the size that the host slot should have.
size_t lay_out(Plan& plan, bool flat) {
  plan.item->span->backup->flat = flat;
  if (plan.item->to_disk) return 0;
  size_t end = 0;
  size_t without_escapes = 0;
  for (size_t i = 0; i < kExtentChunks; ++i) {
    Chunk& chunk = plan.chunks[i];
    if (!chunk.stored()) continue;
    chunk.offset = static_cast<uint32_t>(flat ? i * kChunk : end);
    end = chunk.offset + chunk.bytes;
    without_escapes +=
        chunk.packed() ? codec::packed_bytes(0, chunk.wide) : codec::packed_bytes(0, true);
  }
  // Slots are whole huge pages. That would undo a sixth of the gain on fp32, so those end sooner.
  // The number of escapes in an optimizer's state differs at every step, and so does their size.
  const bool wide = std::any_of(plan.chunks.begin(), plan.chunks.end(),
                                [](const Chunk& chunk) { return chunk.wide; });
  const size_t unit = wide ? kChunk / 16 : kChunk;
  if (wide) plan.stable_bytes = without_escapes / kChunk * kChunk;
  // A slot that is a little too large stays, or small changes in size would pin it again and again.
  const size_t held = plan.extent->host ? plan.extent->host->bytes() : 0;
  return end > 0 && held >= end && held <= round_up(end, unit) + unit ? held : round_up(end, unit);
}

// Chunks that do not fit under the limit go to disk. Returns the bytes that are not yet touched.
size_t claim_host_memory(std::vector<Plan>& plans, bool flat, uint64_t limit) {
  std::vector<size_t> wanted;
  for (Plan& plan : plans) wanted.push_back(lay_out(plan, flat));
  // Slots shrink first, which leaves room under the limit for those that grow.
  for (size_t p = 0; p < plans.size(); ++p) {
    std::optional<HostSlot>& slot = plans[p].extent->host;
    if (slot && wanted[p] < slot->bytes()) slot->resize(wanted[p], UINT64_MAX);
  }
  size_t growth = 0;
  for (size_t p = 0; p < plans.size(); ++p) {
    Plan& plan = plans[p];
    size_t granted = 0;
    if (wanted[p] > 0) {
      HostSlot& slot = plan.item->span->backup->host_slot(*plan.extent);
      slot.resize(wanted[p], limit);
      granted = slot.bytes();
      growth += slot.uncommitted_bytes();
    }
    for (Chunk& chunk : plan.chunks) {
      if (!chunk.stored() || chunk.offset + chunk.bytes <= granted) continue;
      chunk.where = Where::kDisk;
      chunk.offset = 0;
    }
  }
  require_host_memory(growth);  // so that no disk space is taken for a pause that cannot work
  return growth;
}

size_t disk_bytes(const Chunk& chunk) { return chunk.where == Where::kDisk ? chunk.bytes : 0; }

std::shared_ptr<DiskStore> claim_disk_space(std::vector<Plan>& plans, const char* folder) {
  std::shared_ptr<DiskStore> store;
  size_t growth = 0;
  for (Plan& plan : plans) {
    Extent& extent = *plan.extent;
    const bool needed = std::any_of(plan.chunks.begin(), plan.chunks.end(), disk_bytes);
    if (needed && !store) store = DiskStore::in(folder);
    if (extent.disk && (!needed || extent.disk->store() != store.get())) {
      extent.disk.reset();
      std::replace_if(extent.chunks.begin(), extent.chunks.end(), disk_bytes, Chunk{});
    }
    if (!needed) continue;
    if (!extent.disk) extent.disk.emplace(store);
    for (size_t i = 0; i < kExtentChunks; ++i) {
      const size_t bytes = disk_bytes(plan.chunks[i]);
      growth += bytes - std::min(bytes, extent.disk->size(i));
    }
  }
  HostBooking booking(store ? store->file.require_room(growth) : 0);
  for (Plan& plan : plans) {
    for (size_t i = 0; plan.extent->disk && i < kExtentChunks; ++i) {
      const size_t bytes = disk_bytes(plan.chunks[i]);
      const size_t added = bytes - std::min(bytes, plan.extent->disk->size(i));
      plan.extent->disk->resize(i, bytes);
      booking.taken(added);
    }
  }
  return store;
}

bool is_saved(const Chunk& wanted, const Chunk& held) {
  return wanted.hashed && held.hashed && wanted.hash == held.hash && wanted.where == held.where &&
         wanted.offset == held.offset && wanted.bytes == held.bytes && wanted.base == held.base &&
         wanted.wide == held.wide;
}

// Several threads touch the host slots. They take turns to pin one and call `then`: the driver
// pins one range at a time, and a copy would have to wait behind every thread that is queued to
// pin.
template <typename Then>
void commit_host_memory(std::vector<Plan>& plans, HostBooking& booking, bool pin,
                        const Then& then) {
  const auto slow = std::count_if(plans.begin(), plans.end(), [&](const Plan& plan) {
    return plan.extent->host && plan.extent->host->uncommitted_bytes() > 0;
  });
  const size_t workers = std::min(cpu_workers(), static_cast<size_t>(slow) + 1);
  std::mutex turn;
  parallel_for(plans.size(), workers, [&](size_t p, size_t) {
    std::optional<HostSlot>& slot = plans[p].extent->host;
    if (slot) slot->commit(booking);
    const std::lock_guard lock(turn);
    if (slot) slot->set_pinned(pin, plans[p].stable_bytes);
    then(plans[p]);
  });
}

// Returns whether the backups are to be flat.
bool survey_if_useful(const LockedStreams& streams, std::vector<Plan>& plans,
                      const tmsi_options& options) {
  if (!streams->has_kernels()) return true;
  if (options.pack || options.skip_unchanged) survey(streams, plans, options.pack);
  return !options.pack;
}

}  // namespace

Discards::Discards(std::vector<tmsi_range> ranges) {
  std::sort(ranges.begin(), ranges.end(), [](auto a, auto b) { return a.address < b.address; });
  for (const tmsi_range& range : ranges) {
    if (merged_.empty() || range.address > merged_.back().address + merged_.back().size) {
      merged_.push_back(range);
    }
    tmsi_range& last = merged_.back();
    last.size = std::max(last.size, range.address + range.size - last.address);
  }
}

bool Discards::cover(Address chunk) const {
  auto after = std::partition_point(merged_.begin(), merged_.end(),
                                    [&](auto range) { return range.address <= chunk; });
  return after != merged_.begin() && chunk + kChunk <= after[-1].address + after[-1].size;
}

void save(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
          const tmsi_options& options, Meter meter) {
  PhaseTimer timer("save");
  const LockedStreams streams(device, Direction::kSave);
  std::vector<Plan> plans = start_plans(items, discards);
  const bool flat = survey_if_useful(streams, plans, options);
  timer.end("survey");
  const size_t growth = claim_host_memory(plans, flat, options.host_limit);
  const std::shared_ptr<DiskStore> disk = claim_disk_space(plans, options.folder);
  HostBooking booking(growth);
  for (Plan& plan : plans) {
    const bool may_skip = options.skip_unchanged && !plan.item->span->backup->viewed;
    for (size_t i = 0; i < kExtentChunks; ++i) {
      const Chunk& chunk = plan.chunks[i];
      if (chunk.stored() && !(may_skip && is_saved(chunk, plan.extent->chunks[i]))) {
        plan.to_write.set(i);
        *plan.item->copied_bytes += chunk.bytes;
      }
    }
    plan.extent->chunks = plan.chunks;
    meter.expect(plan.to_write.count() * kChunk);
  }
  timer.end("plan");
  Pipeline pipeline(streams, 0, options.background, meter);
  commit_host_memory(plans, booking, options.pin,
                     [&](Plan& plan) { pipeline.add(*plan.extent, plan.to_write); });
  timer.end("pin and queue");
  pipeline.finish();
  if (disk) disk->file.flush();
  timer.end("copy");
}

void make_room(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
               const tmsi_options& options) {
  std::vector<Plan> plans = start_plans(items, discards);
  const bool flat = survey_if_useful(LockedStreams(device, Direction::kSave), plans, options);
  const size_t growth = claim_host_memory(plans, flat, options.host_limit);
  claim_disk_space(plans, options.folder);
  HostBooking booking(growth);
  // A chunk from an earlier pause stays valid only if its contents and its position are the same.
  for (Plan& plan : plans) {
    for (size_t i = 0; i < kExtentChunks; ++i) {
      if (!is_saved(plan.chunks[i], plan.extent->chunks[i])) plan.extent->chunks[i] = {};
    }
  }
  commit_host_memory(plans, booking, options.pin, [](Plan&) {});
}

}  // namespace tmsi
