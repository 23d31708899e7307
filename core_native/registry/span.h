// A span is a reserved address range: one large segment, or many small ones that share slabs.
//
// A segment is what a caller allocated, and a slab is one piece of physical memory. A resume maps
// each run of used chunks as a single slab, so that small segments cost few driver calls and the
// gaps between them cost no memory.
#pragma once

#include <functional>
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
  // A segment, or one of the pieces that shrinking has left of it.
  struct Piece {
    size_t size;
    Address segment;  // where the segment starts, which is what its caller will free
    size_t segment_size;
  };

  Span(Device& device, size_t size, tmsi_backup_kind backup_kind, bool is_shared);

  Device& device() const { return range_.device; }
  Address address() const { return range_.address; }
  size_t size() const { return range_.size; }
  const std::map<Address, Piece>& pieces() const { return pieces_; }
  size_t segment_bytes() const { return segment_bytes_; }
  size_t mapped_bytes() const;

  // A chunk is in use if any segment touches it.
  ChunkSet used_chunks(const Extent& extent) const;
  size_t used_bytes() const;

  // Make a segment in an existing slab, or in a new one. Both return nothing if there is no room.
  std::optional<Address> place(size_t size);
  std::optional<Address> place_in_new_slab(size_t size, size_t slab_size);
  // Whether a segment still has any of the addresses from `start` up to `end`.
  bool has_any(Address segment, Address start, Address end) const;
  // Takes those addresses from it, for other segments to use. The device has to be idle.
  void give_up(Address segment, Address start, Address end);

  // A held slab is mapped by another process too, so it stays as it is, even if no segment uses it.
  // hold() takes a range of a segment, and returns its window: the run of whole slabs under it.
  tmsi_range hold(tmsi_range range) noexcept;
  void let_go(tmsi_range window) noexcept;
  bool is_held() const { return holds_ > 0; }
  bool is_held_window(tmsi_range window) const;
  std::vector<const PhysicalMemory*> memory_of(tmsi_range window) const;

  // Replaces each slab that has unused chunks, and is not held, by smaller ones.
  // `copy` is given a target, a source and a size. Nothing else may use the span meanwhile.
  using Copy = std::function<void(Address, Address, size_t)>;
  void compact(const Copy& copy);

  // A pause calls unmap() and then release(), which frees the physical memory. Until then, remap()
  // undoes it. A resume calls map_new_memory().
  void unmap();
  void remap() noexcept;
  void release() noexcept;
  void map_new_memory();

  const tmsi_backup_kind kind;
  const bool shared;    // by small segments
  bool shrunk = false;  // whether it may have room that a segment gave up
  bool paused = false;
  std::unique_ptr<Backup> backup;

 private:
  struct Slab {
    Slab(Device& device, Address address, size_t size, bool in_host)
        : memory(device, size, in_host), mapping(memory, address) {}
    PhysicalMemory memory;
    Mapping mapping;
    size_t holds = 0;
  };

  bool in_use(Address chunk) const;
  void add_slab(Address address, size_t size, bool in_host = false);
  void add_slabs_for_used_chunks(Address start, Address end, bool in_host = false);
  void replace_slab(Address start, bool in_host, const Copy& copy);
  void shrink_slab(Address start, Address end, const Copy& copy);
  void bring_back(Address start, Address end, const Copy& copy) noexcept;
  void find_holes();
  void cut(std::map<Address, Piece>::iterator piece, Address start, Address end);
  void make_available(Address start, Address end);
  void free_empty_slabs(Address start, Address end);
  void drop_unused_backups() noexcept;
  void count_users(Address start, size_t size, int change) noexcept;

  Reservation range_;
  std::map<Address, Slab> slabs_;
  std::map<Address, Piece> pieces_;
  FreeList holes_;  // mapped, and in no piece
  size_t segment_bytes_ = 0;
  size_t holds_ = 0;        // of all slabs together
  std::vector<int> users_;  // for each chunk, the pieces that touch it
};

}  // namespace tmsi
