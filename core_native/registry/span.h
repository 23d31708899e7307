// A span is a reserved address range: one large segment, or many small ones that share slabs.
//
// A segment is what a caller allocated. A slab is one piece of physical memory, and each segment
// lies within one. A resume maps each run of used chunks as a single slab, so that small segments
// cost few driver calls and the gaps between them cost no memory.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/handles.h"
#include "registry/free_list.h"
#include "store/backup.h"

namespace tmsi {

// Guarded by its tag's mutex.
class Span {
 public:
  Span(Device& device, size_t size, tmsi_backup_kind backup_kind, bool is_shared);

  Device& device() const { return range_.device; }
  Address address() const { return range_.address; }
  size_t size() const { return range_.size; }
  const std::map<Address, size_t>& segments() const { return segments_; }
  size_t segment_bytes() const { return segment_bytes_; }
  size_t mapped_bytes() const;

  // A chunk is in use if any segment touches it.
  ChunkSet used_chunks(const Extent& extent) const;
  size_t used_bytes() const;

  // Make a segment in an existing slab, or in a new one. Both return nothing if there is no room.
  std::optional<Address> place(size_t size);
  std::optional<Address> place_in_new_slab(size_t size, size_t slab_size);
  // The device has to be idle.
  void remove(Address segment);

  // A pause calls unmap() and then release(), which frees the physical memory. Until then, remap()
  // undoes it. A resume calls map_new_memory().
  void unmap();
  void remap() noexcept;
  void release() noexcept { slabs_.clear(); }
  void map_new_memory();

  const tmsi_backup_kind kind;
  const bool shared;  // by small segments
  bool paused = false;
  std::unique_ptr<Backup> backup;

 private:
  struct Slab {
    Slab(Device& device, Address address, size_t size)
        : memory(device, size), mapping(memory, address) {}
    PhysicalMemory memory;
    Mapping mapping;
    FreeList holes;
  };

  bool in_use(Address chunk) const;
  void add_slab(Address address, size_t size);
  void count_users(Address segment, size_t size, int change) noexcept;

  Reservation range_;
  std::map<Address, Slab> slabs_;
  std::map<Address, size_t> segments_;
  size_t segment_bytes_ = 0;
  std::vector<int> users_;  // for each chunk, the segments that touch it
};

}  // namespace tmsi
