// Device and pinned memory of the fake driver.
//
// Device memory is shared anonymous memory: an unmapped address really faults, and the kernel
// counts it as RssShmem, apart from the host backups in RssAnon.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "machine.h"

namespace fake {
namespace {

constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

char* bytes(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
CUdeviceptr number(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
size_t size_of(size_t size) { return size; }
size_t size_of(const Mapping& mapping) { return mapping.size; }
size_t size_of(const Pinned& pinned) { return pinned.size; }

template <class Ranges>
auto containing(Ranges& ranges, CUdeviceptr address) {
  auto at = ranges.upper_bound(address);
  if (at == ranges.begin()) return ranges.end();
  --at;
  return address < at->first + size_of(at->second) ? at : ranges.end();
}

template <class Ranges>
bool overlaps(Ranges& ranges, CUdeviceptr address, size_t size) {
  const auto next = ranges.lower_bound(address);
  return containing(ranges, address) != ranges.end() ||
         (next != ranges.end() && next->first < address + size);
}

// Is the range exactly a run of whole mappings?
bool whole_mappings(CUdeviceptr address, size_t size) {
  CUdeviceptr at = address;
  while (at < address + size) {
    const auto found = machine().mappings.find(at);
    if (found == machine().mappings.end()) return false;
    at += found->second.size;
  }
  return size && at == address + size;
}

bool accessible(CUdeviceptr address, size_t size, unsigned devices) {
  for (CUdeviceptr at = address; at < address + size;) {
    const auto found = containing(machine().mappings, at);
    if (found == machine().mappings.end() || !(found->second.access & devices)) return false;
    at = found->first + found->second.size;
  }
  return true;
}

void protect(CUdeviceptr address, const Mapping& mapping) {
  const int allowed = mapping.read_only ? PROT_READ : PROT_READ | PROT_WRITE;
  mprotect(bytes(address), mapping.size, mapping.access ? allowed : PROT_NONE);
}

CUresult pin(void* pointer, size_t size, bool owned) {
  FAKE_TRY(need_context());
  FAKE_TRY(refuse_during_capture());
  if (!pointer || !size) return CUDA_ERROR_INVALID_VALUE;
  if (overlaps(machine().pinned, number(pointer), size)) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  machine().pinned[number(pointer)] = {size, owned};
  return CUDA_SUCCESS;
}

CUresult unpin(void* pointer, bool owned) {
  FAKE_TRY(need_context());
  const auto found = machine().pinned.find(number(pointer));
  if (found == machine().pinned.end() || found->second.owned != owned) {
    return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  }
  const size_t size = found->second.size;
  for (int device = 0; device < kDevices; ++device) finish(device);
  machine().pinned.erase(number(pointer));
  if (owned) munmap(pointer, size);
  return CUDA_SUCCESS;
}

}  // namespace

Physical::Physical(int device, size_t size, char* pages, bool imported)
    : device(device), size(size), pages(pages), imported(imported) {
  madvise(pages, size, MADV_DONTFORK);
  if (imported) return;
  if (device >= 0) machine().devices[device].used += size;
  for (size_t at = 0; at < size; at += kGranularity) std::memset(pages + at, 0xA5, 256);
}

Physical::~Physical() {
  if (file >= 0) machine().devices[device].lingering[file] = size;
  if (device >= 0 && file < 0 && !imported) machine().devices[device].used -= size;
  munmap(pages, size);
  if (file >= 0) machine().devices[device].in_use();  // closes the file, unless it is still held
}

const Mapping* mapping_at(CUdeviceptr address) {
  const auto found = containing(machine().mappings, address);
  return found == machine().mappings.end() ? nullptr : &found->second;
}

CUresult show_pages(CUdeviceptr address, const Mapping& mapping) {
  // An old size of zero makes a second view of shared pages.
  if (mremap(mapping.memory->pages, 0, mapping.size, MREMAP_MAYMOVE | MREMAP_FIXED,
             bytes(address)) == MAP_FAILED) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  protect(address, mapping);
  return CUDA_SUCCESS;
}

bool is_read_only(CUdeviceptr address) {
  const Mapping* mapping = mapping_at(address);
  return mapping && mapping->read_only;
}

Place place_of(CUdeviceptr address, size_t size) {
  if (containing(machine().globals, address) != machine().globals.end()) return Place::kDevice;
  if (containing(machine().reservations, address) != machine().reservations.end()) {
    return accessible(address, size, ~0u) ? Place::kDevice : Place::kInvalid;
  }
  const auto found = containing(machine().pinned, address);
  if (found == machine().pinned.end()) return address ? Place::kPageable : Place::kInvalid;
  // The real driver also refuses one copy that runs past the end of a registration.
  return address + size <= found->first + found->second.size ? Place::kPinned : Place::kInvalid;
}

bool kernel_can_reach(int device, CUdeviceptr address, size_t size) {
  if (accessible(address, size, 1u << device)) return true;
  for (CUdeviceptr at = address; at < address + size;) {
    const auto found = containing(machine().pinned, at);
    if (found == machine().pinned.end()) return false;
    at = found->first + found->second.size;
  }
  return true;
}

}  // namespace fake

using namespace fake;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Locked locked;
  FAKE_TRY(need_context());
  *free = machine().devices[current_device()].free();
  *total = machine().devices[current_device()].capacity;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  Locked locked;
  if (!size || size % kGranularity) return CUDA_ERROR_INVALID_VALUE;
  if (alignment < kGranularity) alignment = kGranularity;
  if (size > size_t{1} << 46) return CUDA_ERROR_OUT_OF_MEMORY;
  void* wide = mmap(nullptr, size + alignment, PROT_NONE, kReserved, -1, 0);
  if (wide == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = (number(wide) + alignment - 1) / alignment * alignment;
  const size_t before = *address - number(wide);
  if (before) munmap(wide, before);
  munmap(bytes(*address) + size, alignment - before);
  machine().reservations[*address] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  Locked locked;
  const auto found = machine().reservations.find(address);
  if (found == machine().reservations.end() || found->second != size ||
      overlaps(machine().mappings, address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  machine().reservations.erase(found);
  munmap(bytes(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  Locked locked;
  const int device = properties->location.id;
  if (!size || size % kGranularity) return CUDA_ERROR_INVALID_VALUE;
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  const bool exportable =
      properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (exportable && machine().refuses_exports) return CUDA_ERROR_INVALID_VALUE;
  const bool in_host = properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  if (!in_host && size > machine().devices[device].available()) return CUDA_ERROR_OUT_OF_MEMORY;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = machine().next_id++;
  machine().handles[*handle] =
      std::make_shared<Physical>(in_host ? -1 : device, size, static_cast<char*>(pages));
  machine().handles[*handle]->exportable = exportable;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Locked locked;
  return machine().handles.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  Locked locked;
  const auto memory = machine().handles.find(handle);
  const auto range = containing(machine().reservations, address);
  if (memory == machine().handles.end() || range == machine().reservations.end() ||
      address % kGranularity || address + size > range->first + range->second ||
      overlaps(machine().mappings, address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (offset || size != memory->second->size) return CUDA_ERROR_NOT_SUPPORTED;
  FAKE_TRY(show_pages(address, {memory->second, size}));
  machine().mappings[address] = {memory->second, size};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  Locked locked;
  if (!whole_mappings(address, size)) return CUDA_ERROR_INVALID_VALUE;
  for (CUdeviceptr at = address; at < address + size; at += machine().mappings[at].size) {
    Mapping& mapping = machine().mappings[at];
    for (size_t i = 0; i < count; ++i) {
      mapping.access |= 1u << grants[i].location.id;
      mapping.read_only = grants[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
    }
    protect(at, mapping);
  }
  return CUDA_SUCCESS;
}

// Does not wait for queued work: work that still needs the range then counts as a fault.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  Locked locked;
  if (!whole_mappings(address, size)) return CUDA_ERROR_INVALID_VALUE;
  mmap(bytes(address), size, PROT_NONE, kReserved | MAP_FIXED, -1, 0);
  auto& mappings = machine().mappings;
  mappings.erase(mappings.find(address), mappings.lower_bound(address + size));
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  Locked locked;
  FAKE_TRY(need_context());
  FAKE_TRY(refuse_during_capture());
  if (size > machine().devices[current_device()].available()) return CUDA_ERROR_OUT_OF_MEMORY;
  size = (size + kGranularity - 1) / kGranularity * kGranularity;
  CUmemAllocationProp properties{};
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()};
  const CUmemAccessDesc grant{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle;
  FAKE_TRY(cuMemCreate(&handle, size, &properties, 0));
  FAKE_TRY(cuMemAddressReserve(address, size, 0, 0, 0));
  FAKE_TRY(cuMemMap(*address, size, 0, handle, 0));
  FAKE_TRY(cuMemSetAccess(*address, size, &grant, 1));
  machine().mappings[*address].plain = true;
  return cuMemRelease(handle);
}

CUresult cuMemFree(CUdeviceptr address) {
  Locked locked;
  FAKE_TRY(refuse_during_capture());
  const auto found = machine().mappings.find(address);
  if (found == machine().mappings.end() || !found->second.plain) return CUDA_ERROR_INVALID_VALUE;
  const size_t size = found->second.size;
  if (found->second.ipc_file >= 0) close(found->second.ipc_file);
  finish(found->second.memory->device);
  FAKE_TRY(cuMemUnmap(address, size));
  return cuMemAddressFree(address, size);
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  Locked locked;
  const auto found = containing(machine().mappings, address);
  if (found == machine().mappings.end()) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = found->first;
  if (size) *size = found->second.size;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  Locked locked;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = pin(*pointer, size, true);
  if (result) munmap(*pointer, size);
  return result;
}

CUresult cuMemFreeHost(void* pointer) {
  Locked locked;
  return unpin(pointer, true);
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  Locked locked;
  return pin(pointer, size, false);
}

CUresult cuMemHostUnregister(void* pointer) {
  Locked locked;
  return unpin(pointer, false);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  Locked locked;
  *address = number(pointer);
  FAKE_TRY(need_context());
  return place_of(*address, 1) == Place::kPinned ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
