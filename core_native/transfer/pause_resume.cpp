#include "transfer/pause_resume.h"

#include <algorithm>
#include <functional>
#include <list>
#include <map>

#include "registry/registry.h"
#include "support/parallel.h"
#include "support/phase_timer.h"
#include "transfer/restore.h"

namespace tmsi {
namespace {

// A tag that is locked for a transfer.
struct LockedTag {
  LockedTag(Tag& wanted, int32_t backup_kind) : tag(wanted), kind(backup_kind), lock(wanted) {}

  tmsi_backup_kind kind_of(const Span& span) const {
    if (kind != TMSI_KIND_AS_ALLOCATED) return static_cast<tmsi_backup_kind>(kind);
    if (span.kind != TMSI_KIND_GRAPH) return span.kind;
    return tag.keeps_graphs ? TMSI_KIND_HOST : TMSI_KIND_NONE;
  }

  Tag& tag;
  const int32_t kind;
  const TransferLock lock;
  uint64_t copied_bytes = 0;
};

// Locks the tags, and returns those that are paused, or else those that are not.
std::list<LockedTag> lock_tags(const std::vector<tmsi_request>& requests, bool paused) {
  std::map<int32_t, int32_t> in_order;
  for (const tmsi_request& request : requests) {
    if (request.kind < TMSI_KIND_AS_ALLOCATED || request.kind > TMSI_KIND_DISK) {
      throw Error(TMSI_INVALID, "there is no backup kind " + std::to_string(request.kind));
    }
    in_order[request.tag] = request.kind;
  }
  std::list<LockedTag> locked;
  for (const auto& [id, kind] : in_order) {
    if (locked.emplace_back(registry::tag(id), kind).tag.paused != paused) locked.pop_back();
  }
  return locked;
}

struct SortedSpans {
  std::vector<Span*> all;
  std::vector<Span*> dropped;
  std::map<Device*, std::vector<SaveItem>> saved;  // has an entry for every device
};

SortedSpans sort_spans(std::list<LockedTag>& locked) {
  SortedSpans sorted;
  for (LockedTag& one : locked) {
    for (Span& span : one.tag.spans) {
      sorted.all.push_back(&span);
      std::vector<SaveItem>& saved = sorted.saved[&span.device()];
      const tmsi_backup_kind kind = one.kind_of(span);
      // On the CPU, a backup in host memory would free nothing.
      const bool to_disk = kind == TMSI_KIND_DISK || span.device().is_cpu();
      if (kind == TMSI_KIND_NONE) sorted.dropped.push_back(&span);
      if (kind != TMSI_KIND_NONE) saved.push_back({&span, to_disk, &one.copied_bytes});
    }
  }
  return sorted;
}

// Unpinning and unmapping gigabytes is slow, so several threads do it.
void drop_backups(const std::vector<Span*>& spans) noexcept {
  const auto count =
      std::count_if(spans.begin(), spans.end(), [](const Span* span) { return !!span->backup; });
  parallel_for(spans.size(), std::min(cpu_workers(), static_cast<size_t>(count)),
               [&](size_t i, size_t) { spans[i]->backup.reset(); });
}

bool lost_contents(const Span& span) {
  if (!span.backup) return true;
  return std::any_of(span.backup->extents.begin(), span.backup->extents.end(), [&](auto& extent) {
    return (span.used_chunks(extent) & extent.chunks_in(Where::kNowhere)).any();
  });
}

[[noreturn]] void fail_for_room(Device& device, size_t needed_bytes) {
  const size_t free = device.memory->free_bytes();
  std::string text = "it needs " + describe_bytes(needed_bytes) + " on " + device.name() +
                     ", which has " + describe_bytes(free) + " free";
  if (free >= needed_bytes) text += ", but the driver did not hand all of that out";
  throw Error(TMSI_OUT_OF_MEMORY, text);
}

}  // namespace

void pause(const std::vector<tmsi_request>& requests, const Discards& discards,
           const tmsi_options& options, Meter meter) {
  PhaseTimer timer("pause");
  std::list<LockedTag> locked = lock_tags(requests, false);
  const SortedSpans spans = sort_spans(locked);
  if (std::any_of(spans.all.begin(), spans.all.end(), std::mem_fn(&Span::is_held))) {
    throw Error(TMSI_HELD, "another process holds some of this memory");
  }
  try {
    for (LockedTag& one : locked) one.tag.paused = true;  // so that guards refuse new work from now
    for (const auto& entry : spans.saved) entry.first->memory->synchronize();
    timer.end("wait for the device");
    drop_backups(spans.dropped);
    for (const auto& [device, items] : spans.saved) {
      if (!items.empty()) save(*device, items, discards, options, meter);
    }
    timer.end("save");
    for (Span* span : spans.all) span->unmap();
    timer.end("unmap");
  } catch (...) {
    for (Span* span : spans.all) span->remap();
    for (LockedTag& one : locked) one.tag.paused = false;
    drop_backups(spans.all);  // they are half written, and the device still has the contents
    throw;
  }
  for (Span* span : spans.all) {
    span->release();
    span->paused = true;
  }
  for (LockedTag& one : locked) {
    one.tag.undefined = std::any_of(one.tag.spans.begin(), one.tag.spans.end(), lost_contents);
    one.tag.last_move_bytes = one.copied_bytes;
  }
  timer.end("release");
}

void resume(const std::vector<int32_t>& tags, const tmsi_options& options, Meter meter) {
  PhaseTimer timer("resume");
  std::vector<tmsi_request> requests;
  for (const int32_t tag : tags) requests.push_back({tag, TMSI_KIND_AS_ALLOCATED});
  std::list<LockedTag> locked = lock_tags(requests, true);

  std::map<Device*, std::vector<RestoreItem>> items;
  std::map<Device*, size_t> needed_bytes;
  std::vector<Span*> spans;
  for (LockedTag& one : locked) {
    for (Span& span : one.tag.spans) {
      if (!span.paused) continue;  // allocated during the pause
      spans.push_back(&span);
      items[&span.device()].push_back({&span, &one.copied_bytes});
      needed_bytes[&span.device()] += span.used_bytes();
    }
  }
  // Checked before anything is mapped, so that a resume that is retried until memory is free does
  // not take memory from other processes on each attempt.
  for (const auto& [device, bytes] : needed_bytes) {
    if (device->memory->free_bytes() < bytes) fail_for_room(*device, bytes);
  }
  Device* last = nullptr;
  try {
    for (const auto& [device, bytes] : needed_bytes) {
      last = device;
      restore(*device, items[device], bytes, options, meter);
    }
  } catch (const std::exception& failure) {
    for (Span* span : spans) span->release();
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error && error->status == TMSI_OUT_OF_MEMORY) fail_for_room(*last, needed_bytes[last]);
    throw;
  }
  timer.end("restore");
  for (Span* span : spans) span->paused = false;
  for (LockedTag& one : locked) {
    one.tag.paused = false;
    one.tag.last_move_bytes = one.copied_bytes;
  }
  if (!options.retain) drop_backups(spans);
  timer.end("free backups");
}

void prepare(const std::vector<tmsi_request>& requests, const Discards& discards,
             const tmsi_options& options) {
  std::list<LockedTag> locked = lock_tags(requests, false);
  const SortedSpans spans = sort_spans(locked);
  try {
    for (const auto& [device, items] : spans.saved) {
      if (!items.empty()) make_room(*device, items, discards, options);
    }
  } catch (...) {
    drop_backups(spans.all);
    throw;
  }
}

}  // namespace tmsi
