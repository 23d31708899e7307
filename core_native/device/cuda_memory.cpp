// The CUDA backend's memory, on the driver's virtual memory API and the device's primary context.
#include <algorithm>
#include <vector>

#include "device/device.h"
#include "device/driver.h"
#include "support/host_limits.h"

namespace tmsi {
namespace {

CUmemAccessDesc access_from(int ordinal) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = ordinal;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access;
}

// The device itself, then each peer that can reach it. cudaDeviceEnablePeerAccess, which torch and
// the engines rely on, has no effect on memory that is mapped with cuMemMap.
std::vector<CUmemAccessDesc> who_can_access(int ordinal, CUdevice device) {
  std::vector<CUmemAccessDesc> all = {access_from(ordinal)};
  int count = 0;
  TMSI_CALL(DeviceGetCount, &count);
  for (int other = 0; other < count; ++other) {
    if (other == ordinal) continue;
    CUdevice peer;
    TMSI_CALL(DeviceGet, &peer, other);
    int reaches = 0;
    TMSI_CALL(DeviceCanAccessPeer, &reaches, peer, device);
    if (reaches) all.push_back(access_from(other));
  }
  return all;
}

bool is_refusal_of_peers(CUresult result) {
  return result == CUDA_ERROR_TOO_MANY_PEERS || result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED ||
         result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED ||
         result == CUDA_ERROR_DEVICE_UNAVAILABLE || result == CUDA_ERROR_INVALID_DEVICE;
}

class CudaMemory final : public Memory {
 public:
  explicit CudaMemory(int ordinal) : name_(describe_device(ordinal)) {
    TMSI_CALL(Init, 0);
    if (!device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
      throw Error(TMSI_DRIVER, name_ + " lacks the virtual memory API, so it cannot be paused");
    }
    CUdevice device;
    TMSI_CALL(DeviceGet, &device, ordinal);
    access_ = who_can_access(ordinal, device);
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = access_.front().location;
    properties_.allocFlags.gpuDirectRDMACapable =
        device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
    size_t page = 0;
    TMSI_CALL(MemGetAllocationGranularity, &page, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (page == 0 || kChunk % page != 0) {
      throw Error(TMSI_DRIVER, name_ + " has unsupported pages of " + describe_bytes(page));
    }
    TMSI_CALL(DevicePrimaryCtxRetain, &context_, device);
  }
  CUcontext context() const { return context_; }

  Address reserve(size_t size) override {
    CUdeviceptr address = 0;
    TMSI_ON_DEVICE(MemAddressReserve, &address, size, kChunk, 0, 0);
    return address;
  }
  void unreserve(Address address, size_t size) override {
    TMSI_ON_DEVICE(MemAddressFree, address, size);
  }
  Handle create(size_t size) override {
    CUmemGenericAllocationHandle handle = 0;
    TMSI_ON_DEVICE(MemCreate, &handle, size, &properties_, 0);
    return handle;
  }
  Handle create_in_host(size_t size) override {
    require_host_memory(size);
    const int node = device_attribute(properties_.location.id, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    properties.location.id = std::max(node, 0);  // it is -1 on a machine without NUMA
    CUmemGenericAllocationHandle handle = 0;
    TMSI_ON_DEVICE(MemCreate, &handle, size, &properties, 0);
    return handle;
  }
  void map(Address address, size_t size, Handle handle) override {
    const ContextScope scope(context_);
    TMSI_CALL(MemMap, address, size, 0, handle, 0);
    CUresult result = driver().MemSetAccess(address, size, access_.data(), access_.size());
    const bool without_peers = access_.size() > 1 && is_refusal_of_peers(result);
    if (without_peers) result = driver().MemSetAccess(address, size, access_.data(), 1);
    if (result != CUDA_SUCCESS) retry_or_warn([&] { TMSI_CALL(MemUnmap, address, size); });
    check(result, "cuMemSetAccess");
    if (without_peers) retry_or_warn([&] { warn("the driver refuses peer access to " + name_); });
  }
  void unmap(Address address, size_t size) override { TMSI_ON_DEVICE(MemUnmap, address, size); }
  void release(Handle handle, size_t) override { TMSI_ON_DEVICE(MemRelease, handle); }
  size_t free_bytes() override {
    size_t free = 0, total = 0;
    TMSI_ON_DEVICE(MemGetInfo, &free, &total);
    return free;
  }
  void synchronize() override {
    const ContextScope scope(context_);
    check(driver().CtxSynchronize(), "cuCtxSynchronize");
  }

  Address allocate_ordinary(size_t size) override {
    CUdeviceptr address = 0;
    TMSI_ON_DEVICE(MemAlloc, &address, size);
    return address;
  }
  void free_ordinary(Address address) override { TMSI_ON_DEVICE(MemFree, address); }

  bool pin(char* memory, size_t size) override {
    const ContextScope scope(context_);
    return driver().MemHostRegister(memory, size, CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
  }
  void unpin(char* memory) override { TMSI_ON_DEVICE(MemHostUnregister, memory); }
  Address device_address(char* pinned) override {
    CUdeviceptr address = 0;
    TMSI_ON_DEVICE(MemHostGetDevicePointer, &address, pinned, 0);
    return address;
  }

 private:
  const std::string name_;
  CUcontext context_ = nullptr;
  CUmemAllocationProp properties_{};
  std::vector<CUmemAccessDesc> access_;
};

}  // namespace

Device make_cuda_device(int ordinal) {
  auto memory = std::make_unique<CudaMemory>(ordinal);
  const CUcontext context = memory->context();
  return {ordinal, std::move(memory), make_cuda_streams(ordinal, context),
          make_cuda_streams(ordinal, context)};
}

}  // namespace tmsi
