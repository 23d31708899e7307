// Modules and launches of the fake driver. The core's kernels run as their CPU reference; any
// other kernel does nothing.
#include <cstring>

#include "codec/reference.h"
#include "machine.h"

using namespace fake;
namespace codec = tmsi::codec;

namespace {

struct Module;
struct Function {
  Module* module;
  std::string name;
};

struct Module {
  int device;
  CUdeviceptr key = 0;
  std::deque<Function> functions;
};

std::deque<Module>& modules() {
  static auto* const all = new std::deque<Module>;
  return *all;
}

// Counts what a kernel moves across the link by touching pinned memory.
void count_link(const char* counter, CUdeviceptr address, size_t size) {
  if (place_of(address, 1) == Place::kPinned) machine().counters[counter] += size;
}

CUresult survey(const Module& module, CUdeviceptr table, unsigned blocks) {
  if (!module.key || !kernel_can_reach(module.device, table, blocks * sizeof(codec::Survey))) {
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  for (unsigned block = 0; block < blocks; ++block) {
    codec::Survey& entry = reinterpret_cast<codec::Survey*>(table)[block];
    if (!kernel_can_reach(module.device, entry.address, codec::kChunkBytes)) {
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    codec::survey(*reinterpret_cast<const codec::Key*>(module.key), entry);
  }
  return CUDA_SUCCESS;
}

CUresult convert(const Module& module, const codec::Batch& batch, unsigned blocks, bool packing) {
  if (blocks > codec::kBatchJobs) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (unsigned block = 0; block < blocks; ++block) {
    const codec::Job& job = batch.jobs[block];
    if (job.plain % 16 || job.packed % 16) return CUDA_ERROR_MISALIGNED_ADDRESS;
    if (!kernel_can_reach(module.device, job.plain, codec::kChunkBytes) ||
        !kernel_can_reach(module.device, job.packed, job.packed_bytes)) {
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    (packing ? codec::pack : codec::unpack)(job);
    count_link(packing ? "bytes_to_host" : "bytes_to_device", job.packed, job.packed_bytes);
  }
  return CUDA_SUCCESS;
}

CUresult copy_rows(const Module& module, const codec::Copy& copy) {
  const size_t size = copy.rows * codec::kRowBytes;
  if (copy.to % 16 || copy.from % 16) return CUDA_ERROR_MISALIGNED_ADDRESS;
  if (!kernel_can_reach(module.device, copy.to, size) ||
      !kernel_can_reach(module.device, copy.from, size)) {
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  std::memcpy(reinterpret_cast<void*>(copy.to), reinterpret_cast<const void*>(copy.from), size);
  count_link("bytes_to_device", copy.from, size);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  Locked locked;
  FAKE_TRY(need_context());
  if (!image) return CUDA_ERROR_INVALID_VALUE;
  // Loading code takes device memory, so it cannot be left until the device is full.
  if (!machine().devices[current_device()].free()) return CUDA_ERROR_OUT_OF_MEMORY;
  modules().push_back({current_device(), 0, {}});
  *module = reinterpret_cast<CUmodule>(&modules().back());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  Locked locked;
  auto* module = reinterpret_cast<Module*>(handle);
  if (!module) return CUDA_ERROR_INVALID_HANDLE;
  module->functions.push_back({module, name});
  *function = reinterpret_cast<CUfunction>(&module->functions.back());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule handle, const char* name) {
  Locked locked;
  auto* module = reinterpret_cast<Module*>(handle);
  if (!module || std::strcmp(name, "tmsi_key")) return CUDA_ERROR_NOT_FOUND;
  if (!module->key) {
    module->key = reinterpret_cast<CUdeviceptr>(new codec::Key());
    machine().globals[module->key] = sizeof(codec::Key);
  }
  if (address) *address = module->key;
  if (size) *size = sizeof(codec::Key);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  Locked locked;
  FAKE_TRY(need_context());
  const auto* function = reinterpret_cast<const Function*>(handle);
  if (!function || function->name.rfind("tmsi_", 0)) return CUDA_SUCCESS;
  const Module* module = function->module;
  if (module->device != current_device()) return CUDA_ERROR_INVALID_HANDLE;
  if (!blocks || threads != codec::kColumns) return CUDA_ERROR_INVALID_VALUE;
  if (function->name == "tmsi_survey") {
    const CUdeviceptr table = *static_cast<CUdeviceptr*>(arguments[0]);
    return submit(stream, [=] { return survey(*module, table, blocks); });
  }
  if (function->name == "tmsi_copy") {
    const codec::Copy copy = *static_cast<codec::Copy*>(arguments[0]);
    return submit(stream, [=] { return copy_rows(*module, copy); });
  }
  if (function->name != "tmsi_pack" && function->name != "tmsi_unpack") {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const codec::Batch batch = *static_cast<codec::Batch*>(arguments[0]);
  const bool packing = function->name == "tmsi_pack";
  return submit(stream, [=] { return convert(*module, batch, blocks, packing); });
}
