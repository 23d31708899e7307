// Devices and contexts of the fake driver.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>

#include "machine.h"

namespace fake {
namespace {

thread_local CUcontext current = nullptr;
thread_local std::vector<CUcontext> pushed;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&machine().devices[device]); }

CUresult need_device(int device) {
  if (!machine().started || machine().forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (machine().process_state != CU_PROCESS_STATE_RUNNING) {  // see checkpoint.cpp
    ++machine().counters["faults"];
    return CUDA_ERROR_ILLEGAL_STATE;
  }
  return device >= 0 && device < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

Machine& machine() {
  static Machine* const instance = [] {
    pthread_atfork([] { machine().lock.lock(); }, [] { machine().lock.unlock(); },
                   [] {
                     new (&machine().lock) std::recursive_mutex;
                     machine().forked = machine().started;
                   });
    return new Machine;  // never destroyed: torch calls in from its own static destructors
  }();
  return *instance;
}

int current_device() {
  return current ? static_cast<int>(reinterpret_cast<Device*>(current) - machine().devices) : -1;
}

CUresult need_context() {
  FAKE_TRY(need_device(0));
  return current ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult use_device(int device) {
  FAKE_TRY(cuInit(0));
  return cuDevicePrimaryCtxRetain(&current, device);
}

}  // namespace fake

using namespace fake;

CUresult cuInit(unsigned) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  Locked locked;
  if (!machine().started && visible && !*visible) return CUDA_ERROR_NO_DEVICE;
  machine().started = true;
  return need_device(0);
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  static const std::map<CUresult, const char*> names = {
#define NAMED(code) {code, #code}
      NAMED(CUDA_SUCCESS),
      NAMED(CUDA_ERROR_INVALID_VALUE),
      NAMED(CUDA_ERROR_OUT_OF_MEMORY),
      NAMED(CUDA_ERROR_NOT_INITIALIZED),
      NAMED(CUDA_ERROR_NO_DEVICE),
      NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_NOT_FOUND),
      NAMED(CUDA_ERROR_NOT_SUPPORTED),
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAMED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
      NAMED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
  };
  const auto found = names.find(error);
  *name = found == names.end() ? "CUDA_ERROR_UNKNOWN" : found->second;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

// NVIDIA's own libraries reach private entry points this way, and cope with a refusal.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetCount(int* count) {
  Locked locked;
  *count = kDevices;
  return need_device(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  Locked locked;
  *device = ordinal;
  return need_device(ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  Locked locked;
  std::snprintf(name, static_cast<size_t>(length), "Fake GPU %d", device);
  return need_device(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  static const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
      {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1},
  };
  Locked locked;
  const auto found = values.find(attribute);
  *value = found == values.end() ? 0 : found->second;
  if (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) {
    *value = machine().claims_exports;
  }
  if (attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID) *value = device;
  return need_device(device);
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  Locked locked;
  *can = device != peer;
  FAKE_TRY(need_device(peer));
  return need_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  Locked locked;
  FAKE_TRY(need_device(device));
  machine().devices[device].active = true;
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  Locked locked;
  return need_device(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  Locked locked;
  FAKE_TRY(need_device(device));
  *flags = 0;
  *active = machine().devices[device].active;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  pushed.push_back(current);
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = current;
  current = pushed.empty() ? nullptr : pushed.back();
  if (!pushed.empty()) pushed.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  Locked locked;
  *device = current_device();
  return need_context();
}
