#include "store/backup.h"

#include <cstring>

#include "codec/reference.h"
#include "support/numa.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

// Returns the chunk's plain contents: in place if possible, else in `scratch`, which holds 2
// chunks.
const char* plain_contents(ChunkRef ref, char* scratch) {
  const Chunk& chunk = ref.chunk();
  if (chunk.where == Where::kZero) return static_cast<char*>(std::memset(scratch, 0, kChunk));
  char* stored =
      chunk.where == Where::kHost ? ref.extent->host->data() + chunk.offset : scratch + kChunk;
  if (chunk.where == Where::kDisk) ref.extent->disk->read(ref.index, stored);
  if (!chunk.packed()) return stored;
  codec::unpack(chunk.job(address_of(scratch), address_of(stored)));
  return scratch;
}

}  // namespace

ChunkSet Extent::chunks_in(Where where) const {
  ChunkSet found;
  for (size_t i = 0; i < kExtentChunks; ++i) found[i] = chunks[i].where == where;
  return found;
}

void Extent::clear() noexcept {
  chunks.fill({});
  if (host) host->resize(0, 0);
  disk.reset();
}

Backup::Backup(Device& device, Address address, size_t size)
    : extents(round_up(size, kExtent) / kExtent), device_(device), address_(address), size_(size) {
  for (size_t i = 0; i < extents.size(); ++i) extents[i].address = address + i * kExtent;
}

HostSlot& Backup::host_slot(Extent& extent) {
  if (!pages_) {
    pages_ = std::make_shared<HostPages>(size_);
    prefer_node(pages_->data(), size_, device_.memory->numa_node());
  }
  if (!extent.host) extent.host.emplace(device_, pages_, extent.address - address_);
  return *extent.host;
}

size_t Backup::host_bytes() const {
  size_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.host ? extent.host->bytes() : 0;
  return bytes;
}

size_t Backup::disk_bytes() const {
  size_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.disk ? extent.disk->bytes() : 0;
  return bytes;
}

std::vector<ChunkRef> Backup::chunks_of(Address address, size_t size) {
  std::vector<ChunkRef> found;
  for (size_t i = (address - address_) / kChunk; address_ + i * kChunk < address + size; ++i) {
    found.push_back({&extents[i / kExtentChunks], i % kExtentChunks});
    if (found.back().chunk().where == Where::kNowhere) {
      throw Error(TMSI_NO_BACKUP, "the last pause dropped these contents");
    }
  }
  return found;
}

void Backup::read(Address address, size_t size, char* destination) {
  const std::vector<ChunkRef> all = chunks_of(address, size);
  const size_t workers = cpu_workers();
  const HostPages scratch(workers * 2 * kChunk);
  parallel_for(all.size(), workers, [&](size_t i, size_t worker) {
    const char* contents = plain_contents(all[i], scratch.data() + worker * 2 * kChunk);
    const Address start = all[i].address();
    const Address from = std::max(start, address);
    const Address to = std::min(start + kChunk, address + size);
    std::memcpy(destination + (from - address), contents + (from - start), to - from);
  });
}

std::shared_ptr<char> Backup::view(Address address, size_t size) {
  for (const ChunkRef ref : chunks_of(address, size)) {
    if (!flat || ref.chunk().where != Where::kHost) return nullptr;
  }
  const size_t offset = address - address_;
  if (offset / kExtent != (offset + size - 1) / kExtent) pin_run_as_one(offset / kExtent);
  std::shared_ptr<void> owner = views_.lock();
  if (!owner) views_ = owner = std::make_shared<std::shared_ptr<HostPages>>(pages_);
  viewed = true;
  return {owner, pages_->data() + offset};
}

// The run is the whole gapless stretch of slots around an extent, so that it is pinned only once.
void Backup::pin_run_as_one(size_t extent) {
  const auto bytes = [&](size_t i) { return extents[i].host ? extents[i].host->bytes() : 0; };
  while (extent > 0 && bytes(extent - 1) == kExtent) --extent;
  std::vector<HostSlot*> run;
  for (; extent < extents.size() && bytes(extent) > 0; ++extent) {
    run.push_back(&*extents[extent].host);
    if (bytes(extent) < kExtent) break;
  }
  HostSlot::pin_as_one(run);
}

}  // namespace tmsi
