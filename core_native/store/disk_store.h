// Room on disk for extents: fixed slots in one sparse file for each folder.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "store/disk_file.h"

namespace tmsi {

class DiskStore {
 public:
  // The folder's store. Its file disappears when its last slot is destroyed.
  static std::shared_ptr<DiskStore> in(const std::string& folder);
  explicit DiskStore(const std::string& folder) : file(folder) {}

  DiskFile file;

 private:
  friend class DiskSlot;
  std::mutex mutex_;
  std::vector<bool> taken_;
};

// Each chunk has a fixed place in the slot, so one that grows or shrinks never displaces another.
class DiskSlot : NonCopyable {
 public:
  explicit DiskSlot(std::shared_ptr<DiskStore> store);
  ~DiskSlot();

  const DiskStore* store() const { return store_.get(); }
  size_t size(size_t chunk) const { return sizes_[chunk]; }
  size_t bytes() const;

  // Reserves disk space, or gives it back.
  void resize(size_t chunk, size_t size);
  void write(size_t chunk, const char* data);
  void read(size_t chunk, char* data) const;

 private:
  uint64_t offset(size_t chunk) const { return index_ * kExtent + chunk * kChunk; }

  const std::shared_ptr<DiskStore> store_;
  size_t index_;
  std::array<size_t, kExtentChunks> sizes_{};
  std::array<codec::Hash, kExtentChunks> checksums_{};
};

}  // namespace tmsi
