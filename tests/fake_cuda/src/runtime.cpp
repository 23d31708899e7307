// The part of libcudart that torch's allocator, streams and graphs need, over the fake driver.
// The build makes every other symbol of the real library return success, so kernels do nothing.
#include "runtime.h"

#include <dlfcn.h>
#include <driver_types.h>

#include <cstring>
#include <utility>

using namespace fake;

namespace {

thread_local CUresult last_error = CUDA_SUCCESS;

CUdeviceptr number(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Only cudaMemcpyPeerAsync can copy mapped memory to which the current device has no access.
bool out_of_reach(CUdeviceptr address) {
  Locked locked;
  implicit_context();
  const Mapping* mapping = mapping_at(address);
  return mapping && !mapping->plain && !kernel_can_reach(current_device(), address, 1);
}

}  // namespace

CUresult fake::remember(CUresult result) {
  if (result) last_error = result;
  return result;
}

extern "C" {

int cudaGetLastError() { return std::exchange(last_error, CUDA_SUCCESS); }
int cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(CUresult error) {
  const char* name;
  cuGetErrorName(error, &name);
  return name;
}

const char* cudaGetErrorString(CUresult error) {
  if (error == CUDA_ERROR_INVALID_VALUE) return "invalid argument";
  return error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : cudaGetErrorName(error);
}

// Every launch of one of torch's kernels starts here.
int __cudaPushCallConfiguration() { return implicit_context(); }

int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, int* status) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(driver, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(driver, name);
  if (status) *status = !*function;
  return cuInit(0);
}

int cudaGetDeviceCount(int* count) {
  *count = 0;
  if (const CUresult refusal = cuInit(0); refusal == CUDA_ERROR_NO_DEVICE) return remember(refusal);
  return remember(cuDeviceGetCount(count));
}

int cudaGetDevice(int* device) {
  *device = current_device() < 0 ? 0 : current_device();
  return remember(cuInit(0));
}

int cudaSetDevice(int device) { return remember(use_device(device)); }
int cudaDeviceSynchronize() { return RUN(cuCtxSynchronize()); }

int cudaDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  cuInit(0);
  return remember(cuDeviceGetAttribute(value, attribute, device));
}

int cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  Locked locked;
  cuInit(0);
  cudaDeviceProp& p = *properties = {};
  FAKE_TRY(remember(cuDeviceGetName(p.name, sizeof p.name, device)));
  p.uuid.bytes[15] = static_cast<char>(device + 1);
  p.pciBusID = device + 1;
  p.totalGlobalMem = machine().devices[device].capacity;
  p.major = 9;
  p.multiProcessorCount = 4;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 227 << 10;
  p.unifiedAddressing = p.canMapHostMemory = p.hostRegisterSupported = 1;
  return CUDA_SUCCESS;
}

int cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return RUN(cuDeviceCanAccessPeer(can, device, peer));
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return CUDA_SUCCESS;
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->sharedSizeBytes = 0;
  attributes->numRegs = 32;
  return CUDA_SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 1;
  return CUDA_SUCCESS;
}

int cudaMemGetInfo(size_t* free, size_t* total) { return RUN(cuMemGetInfo(free, total)); }

int cudaMalloc(CUdeviceptr* address, size_t size) {
  *address = 0;
  return RUN(size ? cuMemAlloc(address, size) : CUDA_SUCCESS);
}

int cudaFree(CUdeviceptr address) { return RUN(address ? cuMemFree(address) : CUDA_SUCCESS); }

int cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = nullptr;
  return RUN(size ? cuMemHostAlloc(pointer, size, flags) : CUDA_SUCCESS);
}

int cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
int cudaFreeHost(void* pointer) { return RUN(pointer ? cuMemFreeHost(pointer) : CUDA_SUCCESS); }
int cudaHostUnregister(void* pointer) { return RUN(cuMemHostUnregister(pointer)); }

int cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  return RUN(cuMemHostRegister(pointer, size, flags));
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  Locked locked;
  const Mapping* mapping = mapping_at(number(pointer));
  const bool pinned = place_of(number(pointer), 1) == Place::kPinned;
  attributes->type = mapping  ? cudaMemoryTypeDevice
                     : pinned ? cudaMemoryTypeHost
                              : cudaMemoryTypeUnregistered;
  attributes->device = mapping ? mapping->memory->device : 0;
  attributes->devicePointer = mapping || pinned ? pointer : nullptr;
  attributes->hostPointer = mapping ? nullptr : pointer;
  return CUDA_SUCCESS;
}

int cudaMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size, int) {
  return RUN(cuMemcpy(to, from, size));
}

int cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, int, CUstream stream) {
  if (out_of_reach(to) || out_of_reach(from)) return remember(CUDA_ERROR_INVALID_VALUE);
  return RUN(cuMemcpyAsync(to, from, size, stream));
}

int cudaMemcpyPeerAsync(CUdeviceptr to, int, CUdeviceptr from, int, size_t size, CUstream stream) {
  return RUN(cuMemcpyAsync(to, from, size, stream));
}

int cudaMemsetAsync(CUdeviceptr to, int value, size_t size, CUstream stream) {
  return RUN(cuMemsetD8Async(to, static_cast<unsigned char>(value), size, stream));
}

int cudaMemset(CUdeviceptr to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

int cudaStreamCreate(CUstream* stream) { return RUN(cuStreamCreate(stream, 0)); }
int cudaStreamCreateWithFlags(CUstream* stream, unsigned) { return cudaStreamCreate(stream); }
int cudaStreamDestroy(CUstream stream) { return RUN(cuStreamDestroy(stream)); }
int cudaStreamSynchronize(CUstream stream) { return RUN(cuStreamSynchronize(stream)); }
int cudaStreamQuery(CUstream stream) { return RUN(cuStreamQuery(stream)); }

int cudaStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return RUN(cuStreamCreateWithPriority(stream, flags, priority));
}

int cudaStreamGetPriority(CUstream stream, int* priority) {
  Locked locked;
  const auto found = machine().streams.find(stream);
  *priority = found == machine().streams.end() ? 0 : found->second->priority;
  return CUDA_SUCCESS;
}

int cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return RUN(cuStreamWaitEvent(stream, event, flags));
}

int cudaEventCreate(CUevent* event) { return RUN(cuEventCreate(event, 0)); }
int cudaEventCreateWithFlags(CUevent* event, unsigned f) { return RUN(cuEventCreate(event, f)); }
int cudaEventDestroy(CUevent event) { return remember(cuEventDestroy(event)); }
int cudaEventRecord(CUevent event, CUstream stream) { return RUN(cuEventRecord(event, stream)); }
int cudaEventRecordWithFlags(CUevent event, CUstream on) { return cudaEventRecord(event, on); }
int cudaEventQuery(CUevent event) { return remember(cuEventQuery(event)); }
int cudaEventSynchronize(CUevent event) { return remember(cuEventSynchronize(event)); }

int cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 0;
  return CUDA_SUCCESS;
}

}  // extern "C"
