#include "registry/imports.h"

#include <list>
#include <map>
#include <mutex>
#include <numeric>

#include "device/handles.h"

namespace tmsi::imports {
namespace {

struct Slab {
  Slab(Device& device, Exported exported, Address address, Access access)
      : memory(device, exported), mapping(memory, address, access) {}
  PhysicalMemory memory;
  Mapping mapping;
};

struct Window {
  Window(Device& device, size_t size) : range(device, size) {}
  Reservation range;
  std::list<Slab> slabs;
};

std::mutex mutex;
// Never destroyed, because the driver may have shut down by then.
auto& windows = *new std::map<Address, std::unique_ptr<Window>>;

}  // namespace

Address map(Device& device, const int32_t* descriptors, const uint64_t* sizes, size_t count,
            Access access) {
  auto window = std::make_unique<Window>(device, std::accumulate(sizes, sizes + count, size_t{0}));
  const Address start = window->range.address;
  Address next = start;
  for (size_t i = 0; i < count; next += sizes[i++]) {
    window->slabs.emplace_back(device, Exported{descriptors[i], sizes[i]}, next, access);
  }
  const std::lock_guard lock(mutex);
  windows.emplace(start, std::move(window));
  return start;
}

void unmap(Address address) {
  const std::lock_guard lock(mutex);
  const auto found = windows.find(address);
  if (found == windows.end()) throw Error(TMSI_NOT_OURS, "no imported window starts here");
  for (Slab& slab : found->second->slabs) slab.mapping.unmap();
  windows.erase(found);
}

bool contains(Address address) {
  const std::lock_guard lock(mutex);
  auto after = windows.upper_bound(address);
  if (after == windows.begin()) return false;
  --after;
  return address - after->first < after->second->range.size;
}

}  // namespace tmsi::imports
