// The CUDA backend, on the driver's virtual memory API and the device's primary context.
#include <cstring>
#include <optional>
#include <vector>

#include "codec/reference.h"
#include "device/device.h"
#include "device/driver.h"
#include "device/nvrtc.h"
#include "support/error.h"

// Calls the driver with this device's context current.
#define TMSI_ON_DEVICE(...)             \
  do {                                  \
    const ContextScope scope(context_); \
    TMSI_CALL(__VA_ARGS__);             \
  } while (false)

namespace tmsi {
namespace {

// Enough to fill the link, and few enough to leave the GPU to other work.
constexpr size_t kCopyBlocks = 8;

CUmemAccessDesc access_from(int ordinal) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = ordinal;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access;
}

// The device itself, then each peer that can reach it. cudaDeviceEnablePeerAccess, which torch and
// the engines rely on, has no effect on memory that is mapped by hand.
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

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int number) : Device(number) {
    TMSI_CALL(Init, 0);
    if (!device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
      throw Error(TMSI_DRIVER, name() + " lacks the virtual memory API, so it cannot be paused");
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
      throw Error(TMSI_DRIVER, name() + " has unsupported pages of " + describe_bytes(page));
    }
    TMSI_CALL(DevicePrimaryCtxRetain, &context_, device);
  }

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
  void map(Address address, size_t size, Handle handle) override {
    const ContextScope scope(context_);
    TMSI_CALL(MemMap, address, size, 0, handle, 0);
    CUresult result = driver().MemSetAccess(address, size, access_.data(), access_.size());
    const bool without_peers = access_.size() > 1 && is_refusal_of_peers(result);
    if (without_peers) result = driver().MemSetAccess(address, size, access_.data(), 1);
    if (result != CUDA_SUCCESS) insist([&] { TMSI_CALL(MemUnmap, address, size); });
    check(result, "cuMemSetAccess");
    if (without_peers) insist([&] { warn("the driver refuses peer access to " + name()); });
  }
  void unmap(Address address, size_t size) override { TMSI_ON_DEVICE(MemUnmap, address, size); }
  void release(Address, size_t, Handle handle) override { TMSI_ON_DEVICE(MemRelease, handle); }
  size_t free_bytes() override {
    size_t free = 0;
    size_t total = 0;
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
  Address reach(char* pinned) override {
    CUdeviceptr address = 0;
    TMSI_ON_DEVICE(MemHostGetDevicePointer, &address, pinned, 0);
    return address;
  }

  // A step that fails is tried again at the next call.
  void warm() override {
    while (stream_count_ < kLanes) {
      TMSI_ON_DEVICE(StreamCreate, &streams_[stream_count_], CU_STREAM_NON_BLOCKING);
      ++stream_count_;
    }
    if (!buffers_) buffers_.emplace(kLanes * kChunk);
    if (has_kernels_) return;
    try {
      load_kernels();
      has_kernels_ = true;
    } catch (const Error& error) {
      warn("backups of " + name() + " are copied in full and unpacked, because " + error.what());
    }
  }
  bool has_kernels() const override { return has_kernels_; }
  char* buffer(size_t lane) override { return buffers_->data() + lane * kChunk; }

  void copy_out(size_t lane, char* to, Address from, size_t size) override {
    TMSI_ON_DEVICE(MemcpyDtoHAsync, to, from, size, streams_[lane]);
  }
  void copy_in(size_t lane, Address to, const char* from, size_t size) override {
    TMSI_ON_DEVICE(MemcpyHtoDAsync, to, from, size, streams_[lane]);
  }
  void copy_by_kernel(size_t lane, Address to, Address from, size_t size) override {
    const codec::Copy copy = {to, from, size / codec::kRowBytes};
    launch(copy_, lane, kCopyBlocks, &copy);
  }
  void fill(size_t lane, Address to, unsigned char value, size_t size) override {
    TMSI_ON_DEVICE(MemsetD8Async, to, value, size, streams_[lane]);
  }
  void survey(size_t lane, size_t count) override {
    const Address table = reach(buffer(0)) + lane * kChunk;
    launch(survey_, lane, count, &table);
  }
  void pack(size_t lane, const codec::Batch& batch, size_t count) override {
    launch(pack_, lane, count, &batch);
  }
  void unpack(size_t lane, const codec::Batch& batch, size_t count) override {
    launch(unpack_, lane, count, &batch);
  }
  void wait(size_t lane) override { TMSI_ON_DEVICE(StreamSynchronize, streams_[lane]); }
  bool idle(size_t lane) override {
    const ContextScope scope(context_);
    const CUresult result = driver().StreamQuery(streams_[lane]);
    if (result != CUDA_ERROR_NOT_READY) check(result, "cuStreamQuery");
    return result == CUDA_SUCCESS;
  }

 private:
  void load_kernels() {
    const ContextScope scope(context_);
    if (!buffers_pinned_) {
      touch(buffer(0), kLanes * kChunk);
      TMSI_CALL(MemHostRegister, buffer(0), kLanes * kChunk, CU_MEMHOSTREGISTER_DEVICEMAP);
      buffers_pinned_ = true;
    }
    if (!module_) {
      const int major = device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
      const int minor = device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
      CUmodule loaded;
      TMSI_CALL(ModuleLoadData, &loaded, nvrtc::kernels_for(major * 10 + minor).data());
      module_ = loaded;
    }
    TMSI_CALL(ModuleGetFunction, &survey_, module_, "tmsi_survey");
    TMSI_CALL(ModuleGetFunction, &pack_, module_, "tmsi_pack");
    TMSI_CALL(ModuleGetFunction, &unpack_, module_, "tmsi_unpack");
    TMSI_CALL(ModuleGetFunction, &copy_, module_, "tmsi_copy");
    CUdeviceptr key = 0;
    size_t key_size = 0;
    TMSI_CALL(ModuleGetGlobal, &key, &key_size, module_, "tmsi_key");
    std::memcpy(buffer(0), &codec::process_key(), sizeof(codec::Key));
    copy_in(0, key, buffer(0), sizeof(codec::Key));
    wait(0);
  }

  void launch(CUfunction kernel, size_t lane, size_t blocks, const void* argument) {
    void* arguments[] = {const_cast<void*>(argument)};
    TMSI_ON_DEVICE(LaunchKernel, kernel, static_cast<unsigned>(blocks), 1, 1, codec::kLanes, 1, 1,
                   0, streams_[lane], arguments, nullptr);
  }

  CUcontext context_ = nullptr;
  CUmemAllocationProp properties_{};
  std::vector<CUmemAccessDesc> access_;

  CUstream streams_[kLanes] = {};
  size_t stream_count_ = 0;
  std::optional<HostPages> buffers_;
  bool buffers_pinned_ = false;
  CUmodule module_ = nullptr;
  CUfunction survey_ = nullptr;
  CUfunction pack_ = nullptr;
  CUfunction unpack_ = nullptr;
  CUfunction copy_ = nullptr;
  bool has_kernels_ = false;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

}  // namespace tmsi
