// All tags, and which of them owns an address.
#pragma once

#include "registry/tag.h"

namespace tmsi::registry {

constexpr const char* kNotOurs = "this memory was not allocated in a region";

// Throws TMSI_FORKED in a child that was forked after the first tag was made. That child owns none
// of the memory, and its copies of our locks may be held by threads that it does not have.
void require_not_forked();
bool forked();

// Tags last as long as the process.
Tag& tag_named(const std::string& name);
Tag& tag(int id);
int tag_count();
extern std::atomic<bool> paused_flags[TMSI_MAX_TAGS];

// Makes a span's addresses known, or forgets them. The caller holds the tag's mutex.
void add_span(Tag& tag, Span& span);
void remove_span(Span& span) noexcept;

// Takes no tag's mutex, so it is quick, and safe in a forked child.
bool owns(Address address);

// Finds the span around an address, and holds its tag's mutex. Throws TMSI_NOT_OURS if none.
struct LocatedSpan {
  explicit LocatedSpan(Address address);

  Tag* tag = nullptr;
  std::unique_lock<std::mutex> lock;
  Span* span = nullptr;
};

// The same for the segment around an address.
struct Located : LocatedSpan {
  explicit Located(Address address);
  // Also throws unless the range lies within one piece, and is not empty.
  explicit Located(tmsi_range range);

  Address segment = 0;
  Address piece = 0;  // of the segment, around the address
  size_t size = 0;    // of that piece
};

}  // namespace tmsi::registry
