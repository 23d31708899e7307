// The CUDA backend's memory, on the driver's virtual memory API and the device's primary context.
#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "device/cuda_mappings.h"
#include "device/device.h"
#include "device/driver.h"
#include "support/booking.h"

namespace tmsi {
namespace {

// Drivers before CUDA 12.2 do not know this attribute.
int nearest_numa_node(CUdevice device) {
  int node = -1;
  const CUresult result =
      driver().DeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  if (result == CUDA_ERROR_INVALID_VALUE) return -1;
  check(result, "cuDeviceGetAttribute");
  return node;
}

std::atomic<bool> exports_wanted{true};

class CudaMemory final : public Memory {
 public:
  explicit CudaMemory(int ordinal) : name_(describe_device(ordinal)) {
    TMSI_CALL(Init, 0);
    if (!device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
      throw Error(TMSI_DRIVER, name_ + " lacks the virtual memory API, so it cannot be paused");
    }
    CUdevice device;
    TMSI_CALL(DeviceGet, &device, ordinal);
    mappings_.emplace(ordinal);
    numa_node_ = nearest_numa_node(device);
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = ordinal;
    properties_.allocFlags.gpuDirectRDMACapable =
        device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
    claims_exports_ =
        device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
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
    const ContextScope scope(context_);
    if (claims_exports_ && exports_wanted) {
      CUmemAllocationProp exportable = properties_;
      exportable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
      const CUresult result = driver().MemCreate(&handle, size, &exportable, 0);
      if (result == CUDA_SUCCESS) return handle;
      if (result == CUDA_ERROR_OUT_OF_MEMORY) check(result, "cuMemCreate");
    }
    // A platform may claim the handle type and then refuse it. That must not stop an allocation.
    TMSI_CALL(MemCreate, &handle, size, &properties_, 0);
    return handle;
  }
  Handle create_in_host(size_t size) override {
    const HostBooking booking(size);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    properties.location.id = std::max(numa_node_, 0);
    CUmemGenericAllocationHandle handle = 0;
    TMSI_ON_DEVICE(MemCreate, &handle, size, &properties, 0);
    return handle;
  }
  void map(Address address, size_t size, Handle handle, Access access) override {
    const ContextScope scope(context_);
    mappings_->map(address, size, handle, access);
  }
  void unmap(Address address, size_t size) override {
    const ContextScope scope(context_);
    mappings_->unmap(address, size);
  }
  bool has_peers() const override { return mappings_->has_peers(); }
  void admit_peers() override {
    const ContextScope scope(context_);
    mappings_->admit_peers();
  }
  int numa_node() const override { return numa_node_; }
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

  int export_descriptor(Handle handle) override {
    const ContextScope scope(context_);
    int descriptor = -1;
    const CUresult result = driver().MemExportToShareableHandle(
        &descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
      throw Error(TMSI_NOT_SHAREABLE, "the driver of " + name_ +
                                          " cannot export this memory. Share a copy that was made "
                                          "inside disable()");
    }
    check(result, "cuMemExportToShareableHandle");
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    return descriptor;
  }
  Handle import_descriptor(int descriptor) override {
    CUmemGenericAllocationHandle handle = 0;
    TMSI_ON_DEVICE(MemImportFromShareableHandle, &handle,
                   reinterpret_cast<void*>(intptr_t{descriptor}),
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return handle;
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
  bool claims_exports_ = false;
  std::optional<CudaMappings> mappings_;
  int numa_node_ = -1;
};

}  // namespace

void set_cuda_exports(bool wanted) { exports_wanted = wanted; }

Device make_cuda_device(int ordinal) {
  auto memory = std::make_unique<CudaMemory>(ordinal);
  const CUcontext context = memory->context();
  return {ordinal, std::move(memory), make_cuda_streams(ordinal, context),
          make_cuda_streams(ordinal, context)};
}

}  // namespace tmsi
