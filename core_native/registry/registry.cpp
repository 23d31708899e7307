#include "registry/registry.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <map>

namespace tmsi::registry {
namespace {

struct Entry {
  Address end = 0;
  Tag* tag = nullptr;
  Span* span = nullptr;
};

// The innermost lock: nothing else is taken under it. It is held across a fork.
std::mutex mutex;
std::map<Address, Entry>& entries = *new std::map<Address, Entry>;
Tag* tags[TMSI_MAX_TAGS];
std::atomic<int> count{0};
std::atomic<bool> is_forked{false};

[[maybe_unused]] const int at_fork = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                                                    [] {
                                                      is_forked = count > 0;
                                                      mutex.unlock();
                                                    });

Entry find(Address address) {
  std::lock_guard lock(mutex);
  auto after = entries.upper_bound(address);
  if (after == entries.begin() || address >= (--after)->second.end) return {};
  return after->second;
}

}  // namespace

std::atomic<bool> paused_flags[TMSI_MAX_TAGS];

bool forked() { return is_forked; }

void require_not_forked() {
  if (!is_forked) return;
  throw Error(TMSI_FORKED,
              "this process was forked from one that uses the memory saver, and the regions belong "
              "to the parent. Start it with the 'spawn' method, or fork before the first region");
}

Tag& tag_named(const std::string& name) {
  if (name.empty() || name.size() > TMSI_MAX_TAG_BYTES) {
    throw Error(TMSI_INVALID, "a tag has 1 to " + std::to_string(TMSI_MAX_TAG_BYTES) +
                                  " bytes of UTF-8, not " + std::to_string(name.size()));
  }
  std::lock_guard lock(mutex);
  Tag** end = tags + count;
  Tag** found = std::find_if(tags, end, [&](const Tag* known) { return known->name == name; });
  if (found != end) return **found;
  if (count == TMSI_MAX_TAGS) {
    throw Error(TMSI_INVALID, "a process has at most " + std::to_string(TMSI_MAX_TAGS) +
                                  " tags. Use an existing one");
  }
  *end = new Tag(count, name, paused_flags[count]);
  ++count;
  return **end;
}

Tag& tag(int id) {
  if (id < 0 || id >= count) throw Error(TMSI_INVALID, "there is no tag " + std::to_string(id));
  return *tags[id];
}

int tag_count() { return count; }

void add_span(Tag& owner, Span& span) {
  std::lock_guard lock(mutex);
  entries[span.address()] = {span.address() + span.size(), &owner, &span};
}

void remove_span(Span& span) noexcept {
  std::lock_guard lock(mutex);
  entries.erase(span.address());
}

bool owns(Address address) { return find(address).tag != nullptr; }

LocatedSpan::LocatedSpan(Address address) : tag(find(address).tag) {
  if (tag) {
    lock = std::unique_lock(tag->mutex);
    // Looked up again, because the span may have been freed before the mutex was held.
    if (const Entry entry = find(address); entry.tag == tag) span = entry.span;
  }
  if (!span) throw Error(TMSI_NOT_OURS, kNotOurs);
}

Located::Located(Address address) : LocatedSpan(address) {
  auto after = span->pieces().upper_bound(address);
  if (after != span->pieces().begin()) {
    --after;
    std::tie(piece, size, segment) =
        std::tie(after->first, after->second.size, after->second.segment);
  }
  if (address >= piece + size) throw Error(TMSI_NOT_OURS, kNotOurs);
}

Located::Located(tmsi_range range) : Located(range.address) {
  if (range.size == 0 || range.size > piece + size - range.address) {
    throw Error(TMSI_INVALID, "the range is empty, or runs past the end of its segment");
  }
}

}  // namespace tmsi::registry
