#include "store/backup.h"

#include <cstring>

#include "codec/reference.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

// The chunk's plain contents, where they are or in `scratch`, which has room for two chunks.
const char* plain_contents(const Block& block, size_t index, char* scratch) {
  const Chunk& chunk = block.chunks[index];
  if (chunk.place == Place::kZero) return static_cast<char*>(std::memset(scratch, 0, kChunk));
  char* stored = scratch + kChunk;
  if (chunk.place == Place::kHost) {
    stored = block.host->data() + chunk.offset;
  } else {
    block.disk->read(index, stored);
  }
  if (!chunk.packed()) return stored;
  codec::unpack(chunk.job(address_of(scratch), address_of(stored)));
  return scratch;
}

}  // namespace

void Block::clear() noexcept {
  chunks.fill({});
  if (host) host->resize(0, 0);
  disk.reset();
}

Backup::Backup(Device& device, Address address, size_t size)
    : blocks(round_up(size, kBlock) / kBlock), device_(device), address_(address), size_(size) {
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i].address = address + i * kBlock;
}

HostSlot& Backup::host_slot(Block& block) {
  if (!pages_) pages_ = std::make_shared<HostPages>(size_);
  if (!block.host) block.host.emplace(device_, pages_, block.address - address_);
  return *block.host;
}

size_t Backup::host_bytes() const {
  size_t bytes = 0;
  for (const Block& block : blocks) bytes += block.host ? block.host->bytes() : 0;
  return bytes;
}

size_t Backup::disk_bytes() const {
  size_t bytes = 0;
  for (const Block& block : blocks) bytes += block.disk ? block.disk->bytes() : 0;
  return bytes;
}

std::vector<Backup::Piece> Backup::pieces(Address address, size_t size) const {
  std::vector<Piece> found;
  for (size_t i = (address - address_) / kChunk; address_ + i * kChunk < address + size; ++i) {
    const Piece piece = {&blocks[i / kBlockChunks], i % kBlockChunks};
    if (piece.block->chunks[piece.chunk].place == Place::kNowhere) {
      throw Error(TMSI_NO_BACKUP, "these contents were not kept");
    }
    found.push_back(piece);
  }
  return found;
}

void Backup::read(Address address, size_t size, char* destination) const {
  const std::vector<Piece> all = pieces(address, size);
  const size_t workers = cpu_workers();
  const HostPages scratch(workers * 2 * kChunk);
  parallel_for(all.size(), workers, [&](size_t i, size_t worker) {
    const auto [block, chunk] = all[i];
    const char* contents = plain_contents(*block, chunk, scratch.data() + worker * 2 * kChunk);
    const Address start = block->chunk_address(chunk);
    const Address from = std::max(start, address);
    const Address to = std::min(start + kChunk, address + size);
    std::memcpy(destination + (from - address), contents + (from - start), to - from);
  });
}

std::shared_ptr<char> Backup::view(Address address, size_t size) {
  for (const auto [block, chunk] : pieces(address, size)) {
    if (!flat || block->chunks[chunk].place != Place::kHost) return nullptr;
  }
  viewed = true;
  return {pages_, pages_->data() + (address - address_)};
}

}  // namespace tmsi
