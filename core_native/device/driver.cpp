#include "device/driver.h"

#include <dlfcn.h>

#include "support/error.h"

namespace tmsi {
namespace {

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(TMSI_DRIVER, std::string("no CUDA driver: ") + dlerror());
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (!find) throw Error(TMSI_DRIVER, "the CUDA driver is older than 12.0. Update it");
  const auto require = [&](const char* name, int version) {
    void* function = nullptr;
    CUdriverProcAddressQueryResult found;
    if (find(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found) != CUDA_SUCCESS ||
        !function) {
      throw Error(TMSI_DRIVER, std::string("the CUDA driver lacks ") + name + ". Update it");
    }
    return function;
  };
  Driver table;
#define TMSI_LOAD(name, version) \
  table.name = reinterpret_cast<decltype(table.name)>(require("cu" #name, version));
  TMSI_DRIVER_FUNCTIONS(TMSI_LOAD)
#undef TMSI_LOAD
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load();
  return table;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  if (driver().GetErrorName(result, &name) != CUDA_SUCCESS || !name) name = "an unknown error";
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? TMSI_OUT_OF_MEMORY : TMSI_DRIVER,
              std::string(call) + " failed with " + name + " (" + std::to_string(result) + ")");
}

int device_attribute(int ordinal, CUdevice_attribute attribute) {
  CUdevice device;
  TMSI_CALL(DeviceGet, &device, ordinal);
  int value = 0;
  TMSI_CALL(DeviceGetAttribute, &value, attribute, device);
  return value;
}

ContextScope::ContextScope(CUcontext context) {
  TMSI_CALL(ThreadExchangeStreamCaptureMode, &mode_);
  const CUresult pushed = driver().CtxPushCurrent(context);
  if (pushed == CUDA_SUCCESS) return;
  retry_or_warn([&] { TMSI_CALL(ThreadExchangeStreamCaptureMode, &mode_); });
  check(pushed, "cuCtxPushCurrent");
}

ContextScope::~ContextScope() {
  CUcontext popped;
  retry_or_warn([&] { TMSI_CALL(CtxPopCurrent, &popped); });
  retry_or_warn([&] { TMSI_CALL(ThreadExchangeStreamCaptureMode, &mode_); });
}

}  // namespace tmsi
