#include "device/nvrtc.h"

#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>

#include "kernel_source.h"
#include "support/cleanup.h"
#include "support/error.h"

namespace tmsi::nvrtc {
namespace {

struct State {
  std::mutex mutex;
  std::string library;
  void* handle = nullptr;
  std::map<int, std::string> compiled;
};

State& state() {
  static auto* instance = new State;
  return *instance;
}

// Every NVRTC function returns 0 for success. The caller holds the mutex.
template <typename... Arguments>
int try_call(const char* name, Arguments... arguments) {
  State& nvrtc = state();
  if (nvrtc.library.empty()) throw Error(TMSI_DRIVER, "NVRTC was not found");
  if (!nvrtc.handle) nvrtc.handle = dlopen(nvrtc.library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = nvrtc.handle ? dlsym(nvrtc.handle, name) : nullptr;
  if (!function) throw Error(TMSI_DRIVER, std::string("NVRTC did not load: ") + dlerror());
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  const int result = try_call(name, arguments...);
  if (result != 0) throw Error(TMSI_DRIVER, name + (" failed with " + std::to_string(result)));
}

std::string fetch(void* program, const char* size_function, const char* data_function) {
  size_t size = 0;
  call(size_function, program, &size);
  std::string data(size, '\0');
  call(data_function, program, data.data());
  return data;
}

std::string compile(int architecture) {
  const char* header = kFormatSource;
  const char* header_name = "format.h";
  void* program = nullptr;
  call("nvrtcCreateProgram", &program, kKernelSource, "kernels.cu", 1, &header, &header_name);
  const auto destroy = [](void** made) {
    retry_or_warn([&] { call("nvrtcDestroyProgram", made); });
  };
  const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);

  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  const char* options[] = {target.c_str(), "--std=c++17"};
  if (try_call("nvrtcCompileProgram", program, 2, options) != 0) {
    const std::string log = fetch(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
    throw Error(TMSI_DRIVER, "NVRTC failed for " + target + ": " + log.c_str());
  }
  return fetch(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
}

}  // namespace

void set_library(const std::string& library) {
  std::lock_guard lock(state().mutex);
  state().library = library;
}

std::pair<int, int> version() {
  std::lock_guard lock(state().mutex);
  std::pair<int, int> found;
  call("nvrtcVersion", &found.first, &found.second);
  return found;
}

const std::string& kernels_for(int architecture) {
  std::lock_guard lock(state().mutex);
  std::string& code = state().compiled[architecture];
  if (code.empty()) code = compile(architecture);
  return code;
}

}  // namespace tmsi::nvrtc
