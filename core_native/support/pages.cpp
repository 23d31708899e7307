#include "support/pages.h"

#include <sys/mman.h>

#include <cerrno>

#include "support/error.h"

namespace tmsi {

char* map_aligned(size_t size, int protection) {
  void* mapped =
      mmap(nullptr, size + kChunk, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* aligned = pointer(round_up(address_of(mapped), kChunk));
  const size_t before = address_of(aligned) - address_of(mapped);
  if (before > 0) munmap(mapped, before);
  munmap(aligned + size, kChunk - before);
  return aligned;
}

HostPages::HostPages(size_t size) : data_(map_aligned(size, PROT_READ | PROT_WRITE)), size_(size) {
  if (!data_) {
    throw Error(TMSI_BACKUP_FAILED, "the system refused " + describe_bytes(size) +
                                        " of host memory: " + describe_errno(errno) +
                                        ". Set TMS_HOST_LIMIT to spill to disk");
  }
  madvise(data_, size_, MADV_HUGEPAGE);
  madvise(data_, size_, MADV_DONTFORK);
}

HostPages::~HostPages() { munmap(data_, size_); }

void touch(char* data, size_t size) {
  volatile char* bytes = data;
  for (size_t at = 0; at < size; at += 4096) bytes[at] = 0;
}

void use_small_pages(char* data, size_t size) { madvise(data, size, MADV_NOHUGEPAGE); }

void forget(char* data, size_t size) { madvise(data, size, MADV_DONTNEED); }

}  // namespace tmsi
