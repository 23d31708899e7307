// The C boundary: checks arguments, and turns exceptions into statuses.
#include <atomic>
#include <cstdio>

#include "device/driver.h"
#include "device/nvrtc.h"
#include "hook/cpu_allocator.h"
#include "hook/links.h"
#include "hook/peers.h"
#include "registry/exports.h"
#include "registry/imports.h"
#include "registry/registry.h"
#include "support/host_limits.h"
#include "support/ledger.h"
#include "tmsi.h"
#include "transfer/archive.h"
#include "transfer/compact.h"
#include "transfer/locked_streams.h"
#include "transfer/pause_resume.h"
#include "transfer/upload.h"

using namespace tmsi;

struct tmsi_archive : Archive {
  using Archive::Archive;
};

namespace {

// Plain arrays, so that they work when the host is out of memory and while a thread is exiting.
thread_local char last_error[8192];
thread_local char last_note[8192];

std::atomic<uint64_t> margin{0};

tmsi_status fail(tmsi_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <typename Call>
tmsi_status guarded(const Call& call) noexcept {
  try {
    call();
    return TMSI_OK;
  } catch (const Error& error) {
    return fail(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return fail(TMSI_BACKUP_FAILED, "the host is out of memory. Free some, and try again");
  } catch (const std::exception& error) {
    return fail(TMSI_INTERNAL, error.what());
  }
}

template <typename Call>
tmsi_status unless_forked(const Call& call) noexcept {
  return guarded([&] {
    registry::require_not_forked();
    call();
  });
}

Backup& backup_of(const registry::Located& found) {
  if (!found.span->backup) throw Error(TMSI_NO_BACKUP, "this memory has no backup");
  return *found.span->backup;
}

tmsi_segment describe(const Tag& tag, const Span& span, Address segment, size_t size) {
  return {segment, size, tag.id, span.device().ordinal, span.paused};
}

}  // namespace

const char* tmsi_last_error(void) { return last_error; }

const char* tmsi_next_note(int32_t* is_warning) {
  std::optional<Note> note;
  unless_forked([&] { note = next_note(); });
  if (!note) return nullptr;
  *is_warning = note->is_warning;
  std::snprintf(last_note, sizeof last_note, "%s", note->text.c_str());
  return last_note;
}

tmsi_status tmsi_require_owner(void) { return guarded(registry::require_not_forked); }

tmsi_status tmsi_tag(const char* name, int32_t* tag) {
  return unless_forked([&] { *tag = registry::tag_named(name).id; });
}

const char* tmsi_tag_name(int32_t tag) {
  return tag >= 0 && tag < registry::tag_count() ? registry::tag(tag).name.c_str() : nullptr;
}

tmsi_status tmsi_tag_stats(int32_t tag, tmsi_stats* stats) {
  return unless_forked([&] { *stats = registry::tag(tag).stats(); });
}

const void* tmsi_paused_flags(void) { return registry::paused_flags; }

tmsi_status tmsi_keep_graphs(int32_t tag) {
  return unless_forked([&] { registry::tag(tag).keeps_graphs = true; });
}

tmsi_status tmsi_alloc(int32_t zone, int32_t device, size_t size, void** address) {
  return unless_forked([&] {
    *address = nullptr;
    Tag& tag = registry::tag(zone < 0 ? -1 : zone / TMSI_ZONES_PER_TAG);
    if (size == 0) return;
    Device& owner = Device::get(device);
    watch_for_peers(owner);
    const auto kind = static_cast<tmsi_backup_kind>(zone % TMSI_ZONES_PER_TAG);
    std::lock_guard lock(tag.mutex);
    *address = pointer(tag.allocate(owner, kind, size, margin));
  });
}

tmsi_status tmsi_free(void* address) {
  if (!registry::owns(address_of(address))) return fail(TMSI_NOT_OURS, registry::kNotOurs);
  return unless_forked([&] {
    const registry::Located found(address_of(address));
    if (found.segment != address_of(address)) throw Error(TMSI_INVALID, "no segment starts here");
    found.tag->free(*found.span, found.segment);
  });
}

tmsi_status tmsi_shrink(uint64_t segment, const tmsi_range* unused, size_t count) {
  return unless_forked([&] {
    const registry::Located found(segment);
    if (found.segment != segment) throw Error(TMSI_INVALID, "no segment starts here");
    found.tag->shrink(*found.span, segment, {unused, unused + count});
  });
}

tmsi_status tmsi_compact(int32_t device, uint64_t wanted_free) {
  return unless_forked([&] { compact(Device::get(device), wanted_free); });
}

void tmsi_set_margin(uint64_t bytes) { margin = bytes; }

tmsi_status tmsi_segments(tmsi_segment* segments, size_t capacity, size_t* count) {
  return unless_forked([&] {
    *count = 0;
    for (int id = 0; id < registry::tag_count(); ++id) {
      Tag& tag = registry::tag(id);
      std::lock_guard lock(tag.mutex);
      for (const Span& span : tag.spans) {
        for (const auto& [address, piece] : span.pieces()) {
          if (*count < capacity) segments[*count] = describe(tag, span, address, piece.size);
          ++*count;
        }
      }
    }
  });
}

int32_t tmsi_owns(uint64_t address) { return registry::owns(address); }

tmsi_status tmsi_segment_at(uint64_t address, tmsi_segment* segment) {
  if (!registry::owns(address)) return fail(TMSI_NOT_OURS, registry::kNotOurs);
  return unless_forked([&] {
    const registry::Located found(address);
    *segment = describe(*found.tag, *found.span, found.piece, found.size);
  });
}

tmsi_status tmsi_pause(const tmsi_request* requests, size_t count, const tmsi_range* discard,
                       size_t discard_count, const tmsi_options* options, tmsi_meter* meter) {
  return unless_forked([&] {
    const Discards discards({discard, discard + discard_count});
    pause({requests, requests + count}, discards, *options, Meter(meter));
  });
}

tmsi_status tmsi_resume(const int32_t* tags, size_t count, const tmsi_options* options,
                        tmsi_meter* meter) {
  return unless_forked([&] { resume({tags, tags + count}, *options, Meter(meter)); });
}

tmsi_status tmsi_prepare(const tmsi_request* requests, size_t count, const tmsi_range* discard,
                         size_t discard_count, const tmsi_options* options) {
  return unless_forked([&] {
    prepare({requests, requests + count}, Discards({discard, discard + discard_count}), *options);
  });
}

tmsi_status tmsi_backup_read(uint64_t address, size_t size, void* destination) {
  return unless_forked([&] {
    const registry::Located found(tmsi_range{address, size});
    backup_of(found).read(address, size, static_cast<char*>(destination));
  });
}

tmsi_status tmsi_backup_view(uint64_t address, size_t size, void** view, void** lease) {
  return unless_forked([&] {
    const registry::Located found(tmsi_range{address, size});
    const std::shared_ptr<char> shared = backup_of(found).view(address, size);
    *lease = shared ? new std::shared_ptr<char>(shared) : nullptr;
    *view = shared.get();
  });
}

void tmsi_backup_end_lease(void* lease) {
  // A forked child has not inherited the pages, and may have mapped others in their place.
  if (!registry::forked()) delete static_cast<std::shared_ptr<char>*>(lease);
}

tmsi_status tmsi_backup_upload(int32_t tag, const uint64_t* chunks, size_t count,
                               uint64_t destination, uint64_t staging) {
  return unless_forked(
      [&] { upload(registry::tag(tag), {chunks, chunks + count}, destination, staging); });
}

void tmsi_set_exports(int32_t wanted) { set_cuda_exports(wanted); }

tmsi_status tmsi_hold(const tmsi_range* ranges, size_t count, tmsi_range* windows) {
  return unless_forked([&] { exports::hold(ranges, count, windows); });
}

tmsi_status tmsi_let_go(const tmsi_range* windows, size_t count) {
  return unless_forked([&] { exports::let_go(windows, count); });
}

tmsi_status tmsi_export(const tmsi_range* windows, size_t count, int32_t* descriptors,
                        uint64_t* sizes, size_t* exported) {
  return unless_forked(
      [&] { *exported = exports::make_descriptors(windows, count, descriptors, sizes); });
}

tmsi_status tmsi_import(int32_t device, const int32_t* descriptors, const uint64_t* sizes,
                        size_t count, int32_t writable, uint64_t* address) {
  return unless_forked([&] {
    Device& owner = Device::get(device);
    watch_for_peers(owner);
    const Access access = writable ? Access::kReadWrite : Access::kRead;
    *address = imports::map(owner, descriptors, sizes, count, access);
  });
}

tmsi_status tmsi_unimport(uint64_t address) {
  return unless_forked([&] { imports::unmap(address); });
}

int32_t tmsi_is_imported(uint64_t address) { return imports::contains(address); }

tmsi_status tmsi_set_nvrtc(const char* library) {
  return guarded([&] { nvrtc::set_library(library); });
}

tmsi_status tmsi_warm(int32_t device) {
  return unless_forked([&] {
    LockedStreams(Device::get(device), Direction::kSave);
    LockedStreams(Device::get(device), Direction::kRestore);
  });
}

tmsi_status tmsi_hook_cpu_allocator(void) { return unless_forked(hook_cpu_allocator); }

tmsi_status tmsi_redirect(const char* symbol, void* replacement) {
  return guarded([&] { redirect(symbol, replacement, Libraries::kAll); });
}

int32_t tmsi_route_cpu(int32_t zone) { return route_cpu(zone); }

tmsi_status tmsi_archive_open(const char* folder, tmsi_archive** archive) {
  return guarded([&] { *archive = new tmsi_archive(folder); });
}

tmsi_status tmsi_archive_write(tmsi_archive* archive, const tmsi_range* pieces, size_t count,
                               tmsi_meter* meter) {
  return guarded([&] { archive->write({pieces, pieces + count}, Meter(meter)); });
}

tmsi_status tmsi_archive_read(tmsi_archive* archive, const uint64_t* addresses, size_t count,
                              int32_t device, tmsi_meter* meter) {
  return guarded([&] { archive->read({addresses, addresses + count}, device, Meter(meter)); });
}

void tmsi_archive_close(tmsi_archive* archive) { delete archive; }

tmsi_status tmsi_probe_driver(int32_t* version, int32_t* device_count) {
  return guarded([&] {
    TMSI_CALL(DriverGetVersion, version);
    TMSI_CALL(Init, 0);
    TMSI_CALL(DeviceGetCount, device_count);
  });
}

tmsi_status tmsi_probe_device(int32_t device, char* name, size_t capacity,
                              int32_t* has_virtual_memory) {
  return guarded([&] {
    CUdevice handle;
    TMSI_CALL(DeviceGet, &handle, device);
    TMSI_CALL(DeviceGetName, name, static_cast<int>(capacity), handle);
    *has_virtual_memory =
        device_attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  });
}

tmsi_status tmsi_probe_nvrtc(int32_t* major, int32_t* minor) {
  return guarded([&] { std::tie(*major, *minor) = nvrtc::version(); });
}

tmsi_status tmsi_probe_host_limit(size_t index, char* place, size_t capacity, uint64_t* left) {
  return guarded([&] {
    const std::vector<HostLimit> limits = host_limits();
    const HostLimit limit = index < limits.size() ? limits[index] : HostLimit{};
    std::snprintf(place, capacity, "%s", limit.place.c_str());
    *left = limit.left;
  });
}

tmsi_status tmsi_probe_bookings(uint64_t* booked_bytes) {
  return guarded([&] {
    ledger::require_working();
    *booked_bytes = ledger::total();
  });
}

tmsi_status tmsi_probe_folder(const char* folder, int32_t* direct_io, int32_t* in_memory,
                              uint64_t* free_bytes) {
  return guarded([&] {
    const DiskFile file(folder);
    *direct_io = file.direct();
    *in_memory = file.in_memory();
    *free_bytes = file.free_bytes();
  });
}
