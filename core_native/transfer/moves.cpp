#include "transfer/moves.h"

#include <algorithm>
#include <list>
#include <map>

#include "registry/registry.h"
#include "support/parallel.h"
#include "transfer/restore.h"

namespace tmsi {
namespace {

// A tag that is held for a move.
struct Held {
  Held(Tag& held, int32_t how) : tag(held), keep(how), lock(held.mutex) {
    tag.publish_stats();
    tag.moving = true;
  }
  ~Held() {
    tag.publish_stats();
    tag.moving = false;
  }

  tmsi_keep keep_of(const Span& span) const {
    if (keep != TMSI_KEEP_AS_ALLOCATED) return static_cast<tmsi_keep>(keep);
    if (span.keep != TMSI_KEEP_GRAPH) return span.keep;
    return tag.keeps_graphs ? TMSI_KEEP_HOST : TMSI_KEEP_NONE;
  }

  Tag& tag;
  const int32_t keep;
  const std::lock_guard<std::mutex> lock;
  uint64_t moved_bytes = 0;
};

// Those of the tags whose state is `paused`.
std::list<Held> hold(const std::vector<tmsi_request>& requests, bool paused) {
  std::map<int32_t, int32_t> in_order;
  for (const tmsi_request& request : requests) {
    if (request.keep < TMSI_KEEP_AS_ALLOCATED || request.keep > TMSI_KEEP_DISK) {
      throw Error(TMSI_INVALID, "there is no backup kind " + std::to_string(request.keep));
    }
    in_order[request.tag] = request.keep;
  }
  std::list<Held> held;
  for (const auto& [id, keep] : in_order) {
    if (held.emplace_back(registry::tag(id), keep).tag.paused != paused) held.pop_back();
  }
  return held;
}

struct Sorted {
  std::vector<Span*> all;
  std::vector<Span*> dropped;
  std::map<Device*, std::vector<SaveItem>> kept;  // has every device, also with nothing to keep
};

Sorted sort_spans(std::list<Held>& held) {
  Sorted sorted;
  for (Held& one : held) {
    for (Span& span : one.tag.spans) {
      sorted.all.push_back(&span);
      std::vector<SaveItem>& kept = sorted.kept[&span.device()];
      const tmsi_keep keep = one.keep_of(span);
      if (keep == TMSI_KEEP_NONE) {
        sorted.dropped.push_back(&span);
      } else {
        // A copy in host memory would free nothing on the CPU.
        const bool to_disk = keep == TMSI_KEEP_DISK || span.device().ordinal == TMSI_CPU;
        kept.push_back({&span, to_disk, &one.moved_bytes});
      }
    }
  }
  return sorted;
}

// Unpinning and unmapping gigabytes is slow enough to share out.
void drop_backups(const std::vector<Span*>& spans) noexcept {
  const auto count =
      std::count_if(spans.begin(), spans.end(), [](const Span* span) { return !!span->backup; });
  parallel_for(spans.size(), std::min(cpu_workers(), static_cast<size_t>(count)),
               [&](size_t i, size_t) { spans[i]->backup.reset(); });
}

bool lost_contents(const Span& span) {
  if (!span.backup) return true;
  for (const Block& block : span.backup->blocks) {
    for (size_t i = 0; i < kBlockChunks; ++i) {
      if (block.chunks[i].place == Place::kNowhere && span.in_use(block.chunk_address(i)))
        return true;
    }
  }
  return false;
}

[[noreturn]] void fail_for_room(Device& device, size_t needed_bytes) {
  throw Error(TMSI_OUT_OF_MEMORY, "it needs " + describe_bytes(needed_bytes) + " on " +
                                      device.name() + ", which has " +
                                      describe_bytes(device.free_bytes()) + " free");
}

}  // namespace

void pause(const std::vector<tmsi_request>& requests, const Discards& discards,
           const tmsi_options& options, Meter meter) {
  Phases phases("pause");
  std::list<Held> held = hold(requests, false);
  const Sorted spans = sort_spans(held);
  for (const auto& entry : spans.kept) entry.first->synchronize();
  phases.end("wait for the device");
  try {
    drop_backups(spans.dropped);
    for (const auto& [device, items] : spans.kept) {
      if (!items.empty()) save(*device, items, discards, options, meter);
    }
    phases.end("save");
    for (Span* span : spans.all) span->hide();
    phases.end("unmap");
  } catch (...) {
    for (Span* span : spans.all) span->show();
    drop_backups(spans.all);  // half written, and the device still has the contents
    throw;
  }
  for (Span* span : spans.all) {
    span->release();
    span->paused = true;
  }
  for (Held& one : held) {
    one.tag.paused = true;
    one.tag.undefined = std::any_of(one.tag.spans.begin(), one.tag.spans.end(), lost_contents);
    one.tag.last_move_bytes = one.moved_bytes;
  }
  phases.end("release");
}

void resume(const std::vector<int32_t>& tags, const tmsi_options& options, Meter meter) {
  Phases phases("resume");
  std::vector<tmsi_request> requests;
  for (const int32_t tag : tags) requests.push_back({tag, TMSI_KEEP_AS_ALLOCATED});
  std::list<Held> held = hold(requests, true);

  struct Work {
    std::vector<RestoreItem> items;
    size_t bytes = 0;
  };
  std::map<Device*, Work> by_device;
  std::vector<Span*> spans;
  for (Held& one : held) {
    for (Span& span : one.tag.spans) {
      if (!span.paused) continue;  // allocated during the pause
      spans.push_back(&span);
      by_device[&span.device()].items.push_back({&span, &one.moved_bytes});
      by_device[&span.device()].bytes += span.used_bytes();
    }
  }
  // Asked first, so that a resume that waits for memory does not keep snatching what little is
  // free.
  for (const auto& [device, work] : by_device) {
    if (device->free_bytes() < work.bytes) fail_for_room(*device, work.bytes);
  }
  const auto turn_back = [&] {
    for (Span* span : spans) span->release();
  };
  for (const auto& [device, work] : by_device) {
    try {
      restore(*device, work.items, work.bytes, options.poison, meter);
    } catch (const Error& error) {
      turn_back();
      if (error.status == TMSI_OUT_OF_MEMORY) fail_for_room(*device, work.bytes);
      throw;
    } catch (...) {
      turn_back();
      throw;
    }
  }
  phases.end("restore");
  for (Span* span : spans) span->paused = false;
  for (Held& one : held) {
    one.tag.paused = false;
    one.tag.last_move_bytes = one.moved_bytes;
  }
  if (!options.retain) drop_backups(spans);
  phases.end("free backups");
}

void prepare(const std::vector<tmsi_request>& requests, const tmsi_options& options) {
  std::list<Held> held = hold(requests, false);
  const Sorted spans = sort_spans(held);
  try {
    for (const auto& [device, items] : spans.kept) {
      if (!items.empty()) make_room(*device, items, options);
    }
  } catch (...) {
    drop_backups(spans.all);
    throw;
  }
}

}  // namespace tmsi
