// A reserved address range: one large segment, or many small ones that share slabs.
//
// A segment is what a caller allocated. A slab is one piece of physical memory, and each segment
// lies within one. A resume maps each run of used chunks as a single slab, so that small segments
// cost few driver calls and the gaps between them cost no memory.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/memory.h"
#include "registry/free_list.h"
#include "store/backup.h"

namespace tmsi {

// Its tag's mutex guards a span.
class Span {
 public:
  Span(Device& device, size_t size, tmsi_keep how, bool is_shared);

  Device& device() const { return range_.device; }
  Address address() const { return range_.address; }
  size_t size() const { return range_.size; }
  const std::map<Address, size_t>& segments() const { return segments_; }
  size_t segment_bytes() const { return segment_bytes_; }
  size_t mapped_bytes() const;

  // Whether any segment touches the chunk at this address; and how many bytes such chunks make.
  bool in_use(Address chunk) const;
  size_t used_bytes() const;

  // A new segment in a slab that is there, or in a new one. Both give nothing if there is no room.
  std::optional<Address> place(size_t size);
  std::optional<Address> place_in_new_slab(size_t size, size_t slab_size);
  // The device has to be idle.
  void remove(Address segment);

  // hide() and show() undo each other. release() drops the contents, and map() brings new memory.
  void hide();
  void show() noexcept;
  void release() noexcept { slabs_.clear(); }
  void map();

  const tmsi_keep keep;
  const bool shared;
  bool paused = false;
  std::unique_ptr<Backup> backup;

 private:
  struct Slab {
    Slab(Device& device, Address address, size_t size) : memory(device, address, size) {}
    Mapping memory;
    FreeList holes;
  };

  void add_slab(Address address, size_t size);
  void count_users(Address segment, size_t size, int change) noexcept;

  Reservation range_;
  std::map<Address, Slab> slabs_;
  std::map<Address, size_t> segments_;
  size_t segment_bytes_ = 0;
  std::vector<int> users_;  // for each chunk, the segments that touch it
};

}  // namespace tmsi
