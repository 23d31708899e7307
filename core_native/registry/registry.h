// All tags, and which of them owns an address.
#pragma once

#include <mutex>
#include <string>

#include "registry/tag.h"

namespace tmsi::registry {

// Throws TMSI_FORKED in a child of a process that had tags. That child owns none of the memory, and
// its copies of our locks may be held by threads that it does not have.
void require_not_forked();
bool forked();

// Tags last as long as the process.
Tag& tag_named(const std::string& name);
Tag& tag(int id);
int tag_count();

// The caller holds the tag's mutex.
void enter(Tag& tag, Span& span);
void leave(Span& span) noexcept;

// Takes no tag's mutex, so it is quick, and safe in a forked child.
bool owns(Address address);

// The segment around an address, with its tag's mutex held. Throws TMSI_NOT_OURS if there is none.
struct Located {
  explicit Located(Address address);

  Tag* tag = nullptr;
  std::unique_lock<std::mutex> lock;
  Span* span = nullptr;
  Address segment = 0;
  size_t size = 0;
};

}  // namespace tmsi::registry
