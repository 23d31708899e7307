// cuGetProcAddress: how the core reaches the driver, and torch does not. So the functions that it
// hands out are the ones that are counted and can be made to fail.
#include "machine.h"

namespace {

template <auto Function>
struct Counted;

template <class... Arguments, CUresult (*Function)(Arguments...)>
struct Counted<Function> {
  static inline const char* name;
  static CUresult call(Arguments... arguments) {
    FAKE_TRY(fake::count_call(name));
    return Function(arguments...);
  }
  static void* named(const char* text) {
    name = text;
    return reinterpret_cast<void*>(&call);
  }
};

#define COUNTED(function) {#function, Counted<&function>::named(#function)}
#define PLAIN(function) {#function, reinterpret_cast<void*>(&function)}

const std::map<std::string, void*>& functions() {
  static const auto* const table = new std::map<std::string, void*>{
      PLAIN(cuGetErrorName),
      PLAIN(cuGetErrorString),
      PLAIN(cuGetProcAddress),
      // These only move thread-local state, and have no way to fail once a context exists.
      PLAIN(cuCtxPopCurrent),
      PLAIN(cuThreadExchangeStreamCaptureMode),
      COUNTED(cuInit),
      COUNTED(cuDriverGetVersion),
      COUNTED(cuDeviceGetCount),
      COUNTED(cuDeviceGet),
      COUNTED(cuDeviceGetName),
      COUNTED(cuDeviceGetAttribute),
      COUNTED(cuDeviceCanAccessPeer),
      COUNTED(cuDevicePrimaryCtxRetain),
      COUNTED(cuDevicePrimaryCtxRelease),
      COUNTED(cuDevicePrimaryCtxGetState),
      COUNTED(cuCtxGetCurrent),
      COUNTED(cuCtxSetCurrent),
      COUNTED(cuCtxPushCurrent),
      COUNTED(cuCtxGetDevice),
      COUNTED(cuCtxSynchronize),
      COUNTED(cuMemGetInfo),
      COUNTED(cuMemGetAllocationGranularity),
      COUNTED(cuMemAddressReserve),
      COUNTED(cuMemAddressFree),
      COUNTED(cuMemCreate),
      COUNTED(cuMemRelease),
      COUNTED(cuMemMap),
      COUNTED(cuMemSetAccess),
      COUNTED(cuMemUnmap),
      COUNTED(cuMemAlloc),
      COUNTED(cuMemFree),
      COUNTED(cuMemGetAddressRange),
      COUNTED(cuMemHostAlloc),
      COUNTED(cuMemFreeHost),
      COUNTED(cuMemHostRegister),
      COUNTED(cuMemHostUnregister),
      COUNTED(cuMemHostGetDevicePointer),
      COUNTED(cuMemcpy),
      COUNTED(cuMemcpyAsync),
      COUNTED(cuMemcpyHtoD),
      COUNTED(cuMemcpyDtoH),
      COUNTED(cuMemcpyHtoDAsync),
      COUNTED(cuMemcpyDtoHAsync),
      COUNTED(cuMemcpyDtoDAsync),
      COUNTED(cuMemsetD8Async),
      COUNTED(cuMemsetD16Async),
      COUNTED(cuMemsetD32Async),
      COUNTED(cuStreamCreate),
      COUNTED(cuStreamCreateWithPriority),
      COUNTED(cuStreamDestroy),
      COUNTED(cuStreamSynchronize),
      COUNTED(cuStreamQuery),
      COUNTED(cuStreamWaitEvent),
      COUNTED(cuStreamIsCapturing),
      COUNTED(cuEventCreate),
      COUNTED(cuEventDestroy),
      COUNTED(cuEventRecord),
      COUNTED(cuEventSynchronize),
      COUNTED(cuEventQuery),
      COUNTED(cuModuleLoadData),
      COUNTED(cuModuleGetGlobal),
      COUNTED(cuModuleGetFunction),
      COUNTED(cuLaunchKernel),
  };
  return *table;
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  const auto found = functions().find(name);
  // From 13000 on these two names mean functions with other arguments.
  const bool changed = version >= 13000 && found != functions().end() &&
                       (found->first == "cuCtxSynchronize" || found->first == "cuCtxGetDevice");
  *function = found == functions().end() || changed ? nullptr : found->second;
  if (status) {
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress(const char* name, void** function, int version,
                                     cuuint64_t flags) {
  return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}
