// cuGetProcAddress: how the core reaches the driver, and torch does not. So the functions that it
// hands out are the ones that are counted and can be made to fail.
#include "device/driver.h"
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

const std::map<std::string, void*>& functions() {
  static const auto* const table = [] {
#define COUNTED(name, version) {"cu" #name, Counted<&cu##name>::named("cu" #name)},
    auto* all = new std::map<std::string, void*>{TMSI_DRIVER_FUNCTIONS(COUNTED)};
    (*all)["cuGetErrorName"] = reinterpret_cast<void*>(&cuGetErrorName);
    return all;
  }();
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
