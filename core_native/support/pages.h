// Anonymous host pages.
#pragma once

#include "support/sizes.h"

namespace tmsi {

// Maps `size` bytes that start on a chunk boundary and cost nothing until touched. Null on failure.
char* map_aligned(size_t size, int protection);

// Memory for backups and buffers: on huge pages where the system has them, and absent from forked
// children, since copy-on-write would part it from the pages that the GPU has pinned.
class HostPages {
 public:
  explicit HostPages(size_t size);
  ~HostPages();
  HostPages(const HostPages&) = delete;
  HostPages& operator=(const HostPages&) = delete;

  char* data() const { return data_; }

 private:
  char* data_;
  size_t size_;
};

// Faults the pages in. Their contents must not matter.
void touch(char* data, size_t size);

// Gives the pages back to the system. They read as zeros afterwards.
void forget(char* data, size_t size);

}  // namespace tmsi
