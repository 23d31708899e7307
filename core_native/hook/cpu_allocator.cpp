// torch has no public way to choose the CPU allocator for a while, so its libraries' global offset
// tables are rewritten.
#include "hook/cpu_allocator.h"

#include <dlfcn.h>

#include <mutex>
#include <utility>

#include "hook/links.h"
#include "registry/registry.h"

namespace tmsi {
namespace {

constexpr const char* kAllocSymbol = "_ZN3c109alloc_cpuEm";
constexpr const char* kFreeSymbol = "_ZN3c108free_cpuEPv";

void* (*torch_alloc)(size_t);
void (*torch_free)(void*);
thread_local int32_t current_zone = -1;

__attribute__((noinline)) void* allocate_in_region(size_t size) noexcept {
  void* memory = nullptr;
  if (tmsi_alloc(current_zone, TMSI_CPU, size, &memory) == TMSI_OK) return memory;
  retry_or_warn([] {
    warn(std::string("a CPU tensor was allocated outside its region, because ") +
         tmsi_last_error());
  });
  return nullptr;
}

// torch expects memory or an exception of its own, so its allocator gets what we cannot serve. That
// exception passes through here, and the wheel's C++ runtime is not torch's: use no destructor.
void* routed_alloc(size_t size) {
  const bool ours = current_zone >= 0 && size > 0 && !registry::forked();
  void* memory = ours ? allocate_in_region(size) : nullptr;
  return memory ? memory : torch_alloc(size);
}

void routed_free(void* memory) {
  if (!registry::owns(address_of(memory))) return torch_free(memory);
  if (!registry::forked()) tmsi_free(memory);
}

[[noreturn]] void fail(const std::string& reason) {
  throw Error(TMSI_INTERNAL, "CPU regions do not work with this build of torch: " + reason);
}

void redirect_torch(const char* symbol, void* replacement) {
  if (!redirect(symbol, replacement, Libraries::kTorch))
    fail(std::string("nothing links to ") + symbol);
}

}  // namespace

void hook_cpu_allocator() {
  static std::mutex mutex;
  static bool hooked = false;
  std::lock_guard lock(mutex);
  if (hooked) return;
  void* c10 = dlopen("libc10.so", RTLD_NOW | RTLD_NOLOAD);
  if (!c10) fail("libc10.so is not loaded");
  torch_alloc = reinterpret_cast<decltype(torch_alloc)>(dlsym(c10, kAllocSymbol));
  torch_free = reinterpret_cast<decltype(torch_free)>(dlsym(c10, kFreeSymbol));
  if (!torch_alloc || !torch_free) fail("libc10.so lacks alloc_cpu or free_cpu");
  // free_cpu first, so that none of our memory can reach torch's own.
  redirect_torch(kFreeSymbol, reinterpret_cast<void*>(routed_free));
  redirect_torch(kAllocSymbol, reinterpret_cast<void*>(routed_alloc));
  hooked = true;
}

int32_t route_cpu(int32_t zone) noexcept { return std::exchange(current_zone, zone); }

}  // namespace tmsi
