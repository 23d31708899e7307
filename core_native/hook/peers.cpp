#include "hook/peers.h"

#include <dlfcn.h>

#include <atomic>

#include "hook/links.h"
#include "registry/registry.h"

namespace tmsi {
namespace {

std::atomic<Memory*> watched[TMSI_MAX_DEVICES];
std::atomic<bool> admitted[TMSI_MAX_DEVICES];  // whether that GPU has been let into all of them

std::atomic<int (*)(int)> runtime_set_device;
std::atomic<int (*)(int, unsigned)> runtime_enable_peer_access;

// torch may hold its allocator's lock here, so this takes no tag's mutex.
bool admit_peers() noexcept {
  if (registry::forked()) return false;
  bool done = true;
  for (Memory* memory : watched) {
    if (memory) done &= retry_or_warn([&] { memory->admit_peers(); });
  }
  return done;
}

// It makes the GPU's context. torch calls it before its first use of any GPU but a thread's first.
int set_device(int device) noexcept {
  const int error = runtime_set_device.load()(device);
  if (!error && device < TMSI_MAX_DEVICES && !admitted[device]) admitted[device] = admit_peers();
  return error;
}

// torch calls it before its first copy from one GPU to another. It fails if access is on already.
int enable_peer_access(int device, unsigned flags) noexcept {
  const int error = runtime_enable_peer_access.load()(device, flags);
  admit_peers();
  return error;
}

// Tried at each allocation, because with the hook a program can allocate before loading torch.
void wrap_runtime() {
  static std::mutex mutex;
  static std::atomic<bool> wrapped{false};
  if (wrapped) return;
  // Not under the mutex: a library that is being loaded holds the loader's lock, and may allocate.
  void* torch = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!torch) return;
  runtime_set_device = reinterpret_cast<int (*)(int)>(dlsym(torch, "cudaSetDevice"));
  runtime_enable_peer_access =
      reinterpret_cast<int (*)(int, unsigned)>(dlsym(torch, "cudaDeviceEnablePeerAccess"));
  const std::lock_guard lock(mutex);
  if (wrapped || !runtime_set_device || !runtime_enable_peer_access) return;
  redirect("cudaSetDevice", reinterpret_cast<void*>(set_device), Libraries::kTorch);
  redirect("cudaDeviceEnablePeerAccess", reinterpret_cast<void*>(enable_peer_access),
           Libraries::kTorch);
  wrapped = true;
}

}  // namespace

void watch_for_peers(Device& device) {
  if (!device.memory->has_peers()) return;
  wrap_runtime();
  watched[device.ordinal] = device.memory.get();
}

}  // namespace tmsi
