#include "store/disk_store.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace tmsi {

std::shared_ptr<DiskStore> DiskStore::in(const std::string& folder) {
  static std::mutex mutex;
  static auto* stores = new std::map<std::string, std::weak_ptr<DiskStore>>;
  std::lock_guard lock(mutex);
  std::shared_ptr<DiskStore> store = (*stores)[folder].lock();
  if (!store) (*stores)[folder] = store = std::make_shared<DiskStore>(folder);
  return store;
}

DiskSlot::DiskSlot(std::shared_ptr<DiskStore> store) : store_(std::move(store)) {
  std::lock_guard lock(store_->mutex_);
  std::vector<bool>& taken = store_->taken_;
  index_ = static_cast<size_t>(std::find(taken.begin(), taken.end(), false) - taken.begin());
  if (index_ == taken.size()) taken.push_back(false);
  taken[index_] = true;
}

DiskSlot::~DiskSlot() {
  store_->file.give_back(offset(0), kExtent);
  std::lock_guard lock(store_->mutex_);
  store_->taken_[index_] = false;
}

size_t DiskSlot::bytes() const { return std::accumulate(sizes_.begin(), sizes_.end(), size_t{0}); }

void DiskSlot::resize(size_t chunk, size_t size) {
  const size_t old = sizes_[chunk];
  if (size > old) store_->file.reserve(offset(chunk) + old, size - old);
  if (size < old) store_->file.give_back(offset(chunk) + size, old - size);
  sizes_[chunk] = size;
}

void DiskSlot::write(size_t chunk, const char* data) {
  checksums_[chunk] = store_->file.write(offset(chunk), data, sizes_[chunk]);
}

void DiskSlot::read(size_t chunk, char* data) const {
  store_->file.read(offset(chunk), data, sizes_[chunk], checksums_[chunk]);
}

}  // namespace tmsi
