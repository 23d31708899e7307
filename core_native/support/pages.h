// Anonymous host pages.
#pragma once

#include "support/cleanup.h"
#include "support/sizes.h"

namespace tmsi {

// Maps `size` bytes that start on a chunk boundary and cost nothing until touched. Null on failure.
char* map_aligned(size_t size, int protection);

// Memory for backups and buffers, on huge pages where the system has them. Forked children do not
// inherit it: copy-on-write could leave this process with other pages than the GPU has pinned.
class HostPages : NonCopyable {
 public:
  explicit HostPages(size_t size);
  ~HostPages();

  char* data() const { return data_; }

 private:
  char* data_;
  size_t size_;
};

// Makes the system allocate the pages now, by writing a zero into each.
void touch(char* data, size_t size);

// Without this, touching one byte of HostPages may take a whole huge page.
void use_small_pages(char* data, size_t size);

// Gives the pages back to the system. They read as zeros afterwards.
void forget(char* data, size_t size);

}  // namespace tmsi
