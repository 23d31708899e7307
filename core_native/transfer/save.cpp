#include "transfer/save.h"

#include <algorithm>
#include <mutex>

#include "codec/reference.h"
#include "support/host_limits.h"
#include "support/parallel.h"
#include "transfer/pipeline.h"

namespace tmsi {
namespace {

// A smaller gain would not pay for the kernels.
constexpr size_t kLargestPacked = kChunk * 9 / 10;

// What a block is to hold. Each kept chunk starts out as plain, and bound for the host.
struct Plan {
  const SaveItem* item;
  Block* block;
  std::array<Chunk, kBlockChunks> chunks;
  ChunkSet to_write;
};

std::vector<Plan> start_plans(const std::vector<SaveItem>& items, const Discards& discards) {
  std::vector<Plan> plans;
  for (const SaveItem& item : items) {
    Span& span = *item.span;
    if (!span.backup)
      span.backup = std::make_unique<Backup>(span.device(), span.address(), span.size());
    for (Block& block : span.backup->blocks) {
      Plan& plan = plans.emplace_back(Plan{&item, &block, {}, {}});
      for (size_t i = 0; i < kBlockChunks; ++i) {
        if (!span.in_use(block.chunk_address(i)) || discards.cover(block.chunk_address(i)))
          continue;
        plan.chunks[i].place = Place::kHost;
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
    chunk.place = Place::kZero;
    chunk.bytes = 0;
    return;
  }
  // On the CPU, packing would be slower than the disk that it spares.
  const size_t packed = codec::packed_bytes(found.escapes);
  if (packed > kLargestPacked || device.ordinal == TMSI_CPU) return;
  chunk.bytes = static_cast<uint32_t>(packed);
  chunk.base = static_cast<uint8_t>(found.base);
}

void survey(Device& device, std::vector<Plan>& plans, bool pack) {
  constexpr size_t kCapacity = kChunk / sizeof(codec::Survey);
  auto* table = reinterpret_cast<codec::Survey*>(device.buffer(0));
  std::vector<Chunk*> listed;
  const auto flush = [&] {
    if (listed.empty()) return;
    device.survey(0, listed.size());
    device.wait(0);
    for (size_t i = 0; i < listed.size(); ++i) apply_survey(*listed[i], table[i], device, pack);
    listed.clear();
  };
  for (Plan& plan : plans) {
    for (size_t i = 0; i < kBlockChunks; ++i) {
      if (!plan.chunks[i].stored()) continue;
      table[listed.size()].address = plan.block->chunk_address(i);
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
  for (size_t i = 0; i < kBlockChunks; ++i) {
    Chunk& chunk = plan.chunks[i];
    if (!chunk.stored()) continue;
    chunk.offset = static_cast<uint32_t>(flat ? i * kChunk : end);
    end = chunk.offset + chunk.bytes;
  }
  // One chunk too many is kept, or a size that wavers would be pinned anew in each cycle.
  const size_t wanted = round_up(end, kChunk);
  const size_t held = plan.block->host ? plan.block->host->bytes() : 0;
  return wanted > 0 && held == wanted + kChunk ? held : wanted;
}

// What the budget has no room for is sent to disk.
void claim_host_memory(std::vector<Plan>& plans, bool flat, uint64_t limit) {
  std::vector<size_t> wanted;
  for (Plan& plan : plans) wanted.push_back(lay_out(plan, flat));
  // All that shrinks goes first, to leave its share of the budget to what grows.
  for (size_t p = 0; p < plans.size(); ++p) {
    std::optional<HostSlot>& slot = plans[p].block->host;
    if (slot && wanted[p] < slot->bytes()) slot->resize(wanted[p], UINT64_MAX);
  }
  size_t growth = 0;
  for (size_t p = 0; p < plans.size(); ++p) {
    Plan& plan = plans[p];
    size_t granted = 0;
    if (wanted[p] > 0) {
      HostSlot& slot = plan.item->span->backup->host_slot(*plan.block);
      slot.resize(wanted[p], limit);
      granted = slot.bytes();
      growth += slot.uncommitted_bytes();
    }
    for (Chunk& chunk : plan.chunks) {
      if (!chunk.stored() || chunk.offset + chunk.bytes <= granted) continue;
      chunk.place = Place::kDisk;
      chunk.offset = 0;
    }
  }
  require_host_memory(growth);
}

size_t disk_bytes(const Chunk& chunk) { return chunk.place == Place::kDisk ? chunk.bytes : 0; }

std::shared_ptr<DiskStore> claim_disk_space(std::vector<Plan>& plans, const char* folder) {
  std::shared_ptr<DiskStore> store;
  size_t growth = 0;
  for (Plan& plan : plans) {
    Block& block = *plan.block;
    const bool needed = std::any_of(plan.chunks.begin(), plan.chunks.end(), disk_bytes);
    if (needed && !store) store = DiskStore::in(folder);
    if (block.disk && (!needed || block.disk->store() != store.get())) {
      block.disk.reset();
      std::replace_if(block.chunks.begin(), block.chunks.end(), disk_bytes, Chunk{});
    }
    if (!needed) continue;
    if (!block.disk) block.disk.emplace(store);
    for (size_t i = 0; i < kBlockChunks; ++i) {
      growth +=
          disk_bytes(plan.chunks[i]) - std::min(disk_bytes(plan.chunks[i]), block.disk->size(i));
    }
  }
  if (store) store->file.require_room(growth);
  for (Plan& plan : plans) {
    for (size_t i = 0; plan.block->disk && i < kBlockChunks; ++i) {
      plan.block->disk->resize(i, disk_bytes(plan.chunks[i]));
    }
  }
  return store;
}

bool is_saved(const Chunk& wanted, const Chunk& held) {
  return wanted.hashed && held.hashed && wanted.hash == held.hash && wanted.place == held.place &&
         wanted.offset == held.offset && wanted.bytes == held.bytes && wanted.base == held.base;
}

// Several threads touch the host slots. They take turns to pin one and hand it on, because the
// driver pins one range at a time, and a copy would have to queue behind all that wait for that.
template <typename Then>
void commit_host_memory(std::vector<Plan>& plans, bool pin, const Then& then) {
  const auto slow = std::count_if(plans.begin(), plans.end(), [&](const Plan& plan) {
    return plan.block->host && plan.block->host->uncommitted_bytes() > 0;
  });
  const size_t workers = std::min(cpu_workers(), static_cast<size_t>(slow) + 1);
  std::mutex turn;
  parallel_for(plans.size(), workers, [&](size_t p, size_t) {
    std::optional<HostSlot>& slot = plans[p].block->host;
    if (slot) slot->commit();
    const std::lock_guard lock(turn);
    if (slot) slot->set_pinned(pin);
    then(plans[p]);
  });
}

// Returns whether the backups are to be flat.
bool measure(const Lanes& lanes, std::vector<Plan>& plans, const tmsi_options& options) {
  if (!lanes.device.has_kernels()) return true;
  if (options.pack || options.skip_unchanged) survey(lanes.device, plans, options.pack);
  return !options.pack;
}

}  // namespace

Discards::Discards(const tmsi_range* ranges, size_t count) {
  std::vector<tmsi_range> sorted(ranges, ranges + count);
  std::sort(sorted.begin(), sorted.end(),
            [](const tmsi_range& a, const tmsi_range& b) { return a.address < b.address; });
  for (const tmsi_range& range : sorted) {
    if (merged_.empty() || range.address > merged_.back().address + merged_.back().size) {
      merged_.push_back(range);
    }
    tmsi_range& last = merged_.back();
    last.size = std::max(last.size, range.address + range.size - last.address);
  }
}

bool Discards::cover(Address chunk) const {
  auto after = std::partition_point(merged_.begin(), merged_.end(), [&](const tmsi_range& range) {
    return range.address <= chunk;
  });
  return after != merged_.begin() && chunk + kChunk <= after[-1].address + after[-1].size;
}

void save(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
          const tmsi_options& options, Meter meter) {
  Phases phases("save");
  const Lanes lanes(device);
  std::vector<Plan> plans = start_plans(items, discards);
  const bool flat = measure(lanes, plans, options);
  phases.end("survey");
  claim_host_memory(plans, flat, options.host_limit);
  const std::shared_ptr<DiskStore> disk = claim_disk_space(plans, options.folder);
  for (Plan& plan : plans) {
    const bool may_skip = options.skip_unchanged && !plan.item->span->backup->viewed;
    for (size_t i = 0; i < kBlockChunks; ++i) {
      const Chunk& chunk = plan.chunks[i];
      if (chunk.stored() && !(may_skip && is_saved(chunk, plan.block->chunks[i]))) {
        plan.to_write.set(i);
        *plan.item->moved_bytes += chunk.bytes;
      }
    }
    plan.block->chunks = plan.chunks;
    meter.expect(plan.to_write.count() * kChunk);
  }
  phases.end("plan");
  Pipeline pipeline(lanes, Direction::kSave, 0, meter);
  commit_host_memory(plans, options.pin,
                     [&](Plan& plan) { pipeline.add(*plan.block, plan.to_write); });
  phases.end("pin and queue");
  pipeline.finish();
  if (disk) disk->file.settle();
  phases.end("copy");
}

void make_room(Device& device, const std::vector<SaveItem>& items, const tmsi_options& options) {
  std::vector<Plan> plans = start_plans(items, Discards(nullptr, 0));
  const bool flat = measure(Lanes(device), plans, options);
  claim_host_memory(plans, flat, options.host_limit);
  claim_disk_space(plans, options.folder);
  // What an earlier pause left stays valid only where it has the room that it had.
  for (Plan& plan : plans) {
    for (size_t i = 0; i < kBlockChunks; ++i) {
      if (!is_saved(plan.chunks[i], plan.block->chunks[i])) plan.block->chunks[i] = {};
    }
  }
  commit_host_memory(plans, options.pin, [](Plan&) {});
}

}  // namespace tmsi
