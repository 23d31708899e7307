// The CUDA backend's streams, and the kernels that run on them.
#include <cstring>
#include <optional>

#include "codec/reference.h"
#include "device/device.h"
#include "device/driver.h"
#include "device/nvrtc.h"

namespace tmsi {
namespace {

// Enough thread blocks to fill the PCIe link, and few enough to leave the GPU to other work.
constexpr size_t kCopyThreadBlocks = 8;

class CudaStreams final : public Streams {
 public:
  CudaStreams(int ordinal, CUcontext context) : ordinal_(ordinal), context_(context) {}

  // A step that fails is tried again at the next call.
  void warm() override {
    while (stream_count_ < kStreams) {
      TMSI_ON_DEVICE(StreamCreate, &streams_[stream_count_], CU_STREAM_NON_BLOCKING);
      ++stream_count_;
    }
    if (!buffers_) buffers_.emplace(kStreams * kChunk);
    if (has_kernels_) return;
    try {
      load_kernels();
      has_kernels_ = true;
    } catch (const Error& error) {
      warn("backups of " + describe_device(ordinal_) +
           " are copied in full and not packed, because " + error.what());
    }
  }
  bool has_kernels() const override { return has_kernels_; }
  char* buffer(size_t stream) override { return buffers_->data() + stream * kChunk; }

  void copy_out(size_t stream, char* to, Address from, size_t size) override {
    TMSI_ON_DEVICE(MemcpyDtoHAsync, to, from, size, streams_[stream]);
  }
  void copy_in(size_t stream, Address to, const char* from, size_t size) override {
    TMSI_ON_DEVICE(MemcpyHtoDAsync, to, from, size, streams_[stream]);
  }
  void copy_by_kernel(size_t stream, Address to, Address from, size_t size) override {
    const codec::Copy copy = {to, from, size / codec::kRowBytes};
    launch(copy_, stream, kCopyThreadBlocks, &copy);
  }
  void fill(size_t stream, Address to, unsigned char value, size_t size) override {
    TMSI_ON_DEVICE(MemsetD8Async, to, value, size, streams_[stream]);
  }
  void survey(size_t stream, size_t count) override {
    const Address table = buffers_on_device_ + stream * kChunk;
    launch(survey_, stream, count, &table);
  }
  void pack(size_t stream, const codec::Batch& batch, size_t count) override {
    launch(pack_, stream, count, &batch);
  }
  void unpack(size_t stream, const codec::Batch& batch, size_t count) override {
    launch(unpack_, stream, count, &batch);
  }
  void wait(size_t stream) override { TMSI_ON_DEVICE(StreamSynchronize, streams_[stream]); }
  bool idle(size_t stream) override {
    const ContextScope scope(context_);
    const CUresult result = driver().StreamQuery(streams_[stream]);
    if (result != CUDA_ERROR_NOT_READY) check(result, "cuStreamQuery");
    return result == CUDA_SUCCESS;
  }

 private:
  void load_kernels() {
    const ContextScope scope(context_);
    if (!buffers_pinned_) {
      touch(buffer(0), kStreams * kChunk);
      TMSI_CALL(MemHostRegister, buffer(0), kStreams * kChunk, CU_MEMHOSTREGISTER_DEVICEMAP);
      buffers_pinned_ = true;
    }
    TMSI_CALL(MemHostGetDevicePointer, &buffers_on_device_, buffer(0), 0);
    if (!module_) {
      const int major = device_attribute(ordinal_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
      const int minor = device_attribute(ordinal_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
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

  void launch(CUfunction kernel, size_t stream, size_t thread_blocks, const void* argument) {
    void* arguments[] = {const_cast<void*>(argument)};
    TMSI_ON_DEVICE(LaunchKernel, kernel, static_cast<unsigned>(thread_blocks), 1, 1,
                   codec::kColumns, 1, 1, 0, streams_[stream], arguments, nullptr);
  }

  const int ordinal_;
  const CUcontext context_;
  CUstream streams_[kStreams] = {};
  size_t stream_count_ = 0;
  std::optional<HostPages> buffers_;
  bool buffers_pinned_ = false;
  CUdeviceptr buffers_on_device_ = 0;
  CUmodule module_ = nullptr;
  CUfunction survey_{}, pack_{}, unpack_{}, copy_{};
  bool has_kernels_ = false;
};

}  // namespace

std::unique_ptr<Streams> make_cuda_streams(int ordinal, CUcontext context) {
  return std::make_unique<CudaStreams>(ordinal, context);
}

}  // namespace tmsi
