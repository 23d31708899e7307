// The CUDA driver, opened at run time.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <memory>

#include "device/streams.h"

namespace tmsi {

// Every driver function that the core calls: its name without "cu", and the CUDA version whose
// signature is wanted. The versions are pinned because later ones take other arguments.
#define TMSI_DRIVER_FUNCTIONS(X)            \
  X(Init, 2000)                             \
  X(DriverGetVersion, 2020)                 \
  X(GetErrorName, 6000)                     \
  X(DeviceGet, 2000)                        \
  X(DeviceGetCount, 2000)                   \
  X(DeviceGetName, 2000)                    \
  X(DeviceGetAttribute, 2000)               \
  X(DeviceCanAccessPeer, 4000)              \
  X(DevicePrimaryCtxRetain, 7000)           \
  X(DevicePrimaryCtxGetState, 7000)         \
  X(CtxPushCurrent, 4000)                   \
  X(CtxPopCurrent, 4000)                    \
  X(CtxSynchronize, 2000)                   \
  X(ThreadExchangeStreamCaptureMode, 10010) \
  X(MemGetInfo, 3020)                       \
  X(MemAlloc, 3020)                         \
  X(MemFree, 3020)                          \
  X(MemGetAllocationGranularity, 10020)     \
  X(MemAddressReserve, 10020)               \
  X(MemAddressFree, 10020)                  \
  X(MemCreate, 10020)                       \
  X(MemRelease, 10020)                      \
  X(MemMap, 10020)                          \
  X(MemUnmap, 10020)                        \
  X(MemSetAccess, 10020)                    \
  X(MemExportToShareableHandle, 10020)      \
  X(MemImportFromShareableHandle, 10020)    \
  X(MemHostRegister, 6050)                  \
  X(MemHostUnregister, 4000)                \
  X(MemHostGetDevicePointer, 3020)          \
  X(MemcpyHtoDAsync, 3020)                  \
  X(MemcpyDtoHAsync, 3020)                  \
  X(MemsetD8Async, 3020)                    \
  X(StreamCreate, 2000)                     \
  X(StreamSynchronize, 2000)                \
  X(StreamQuery, 2000)                      \
  X(ModuleLoadData, 2000)                   \
  X(ModuleGetFunction, 2000)                \
  X(ModuleGetGlobal, 3020)                  \
  X(LaunchKernel, 4000)

struct Driver {
#define TMSI_DECLARE(name, version) PFN_cu##name##_v##version name = nullptr;
  TMSI_DRIVER_FUNCTIONS(TMSI_DECLARE)
#undef TMSI_DECLARE
};

// Opens libcuda.so.1 and fills the table through cuGetProcAddress_v2. After a failure, the next
// call tries again.
const Driver& driver();

// Throws unless `result` is CUDA_SUCCESS.
void check(CUresult result, const char* call);

int device_attribute(int ordinal, CUdevice_attribute attribute);

// Makes a context current, and lets this thread call the driver while another captures a graph.
class ContextScope : NonCopyable {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

std::unique_ptr<Streams> make_cuda_streams(int ordinal, CUcontext context);

}  // namespace tmsi

#define TMSI_CALL(name, ...) ::tmsi::check(::tmsi::driver().name(__VA_ARGS__), "cu" #name)

// The same, in a class whose `context_` is made current for the call.
#define TMSI_ON_DEVICE(...) (ContextScope(context_), TMSI_CALL(__VA_ARGS__))
