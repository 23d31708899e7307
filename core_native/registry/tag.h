// A tag is a name for memory that is paused and resumed together.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <string>

#include "registry/span.h"

namespace tmsi {

class Tag {
 public:
  Tag(int number, std::string text, std::atomic<bool>& flag)
      : id(number), name(std::move(text)), paused(flag) {}

  const int id;
  const std::string name;
  std::atomic<bool>& paused;  // set at the start of a pause; changed only under the mutex
  std::atomic<bool> keeps_graphs{false};
  std::atomic<bool> in_transfer{false};

  // Never waits for a transfer: during one, it returns the figures from before it.
  tmsi_stats stats();

  // Guards all below, and is held for a whole transfer. Take several in the order of their ids.
  // torch waits for it with its allocator's lock held, and perhaps the GIL: take neither under it.
  std::mutex mutex;

  // `margin` bytes of a GPU are left free.
  Address allocate(Device& device, tmsi_backup_kind kind, size_t size, size_t margin);
  void free(Span& span, Address segment);
  void remove_if_unused(Span& span) noexcept;
  // Frees parts of a segment. Its first bytes stay, so that no other segment gets its address.
  void shrink(Span& span, Address segment, const std::vector<tmsi_range>& unused);
  void publish_stats() noexcept;  // for stats() to return during a transfer

  std::list<Span> spans;  // oldest first
  bool undefined = false;
  uint64_t last_move_bytes = 0;

 private:
  Address allocate_small(Device& device, tmsi_backup_kind kind, size_t size, size_t margin);
  Address allocate_in_new_span(Device& device, tmsi_backup_kind kind, size_t size,
                               size_t slab_size);

  std::mutex published_mutex_;
  tmsi_stats published_{};
};

// Holds a tag's mutex for a transfer, so that `Tag::stats` does not wait for it.
class TransferLock {
 public:
  explicit TransferLock(Tag& tag) : tag_(tag), lock_(tag.mutex) {
    tag_.publish_stats();
    tag_.in_transfer = true;
  }
  ~TransferLock() {
    tag_.publish_stats();
    tag_.in_transfer = false;
  }

 private:
  Tag& tag_;
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace tmsi
