// The callbacks for torch's CUDA pools. Each zone has its own, because torch gives a callback no
// context, and autograd's threads would see no thread-local one.
#include <array>
#include <utility>

#include "device/device.h"

namespace {

constexpr int32_t kZones = TMSI_MAX_TAGS * TMSI_ZONES_PER_TAG;

// torch reports null as its own out-of-memory error, so any other cause is logged here.
__attribute__((noinline)) void* allocate(size_t size, int device, int32_t zone) noexcept {
  void* memory = nullptr;
  const tmsi_status status = tmsi_alloc(zone, device, size, &memory);
  if (status != TMSI_OK && status != TMSI_OUT_OF_MEMORY && status != TMSI_FORKED) {
    tmsi::retry_or_warn(
        [] { tmsi::warn(std::string("an allocation failed: ") + tmsi_last_error()); });
  }
  return memory;
}

template <int32_t kZone>
void* allocate_in(size_t size, int device, void* /*stream*/) noexcept {
  return allocate(size, device, kZone);
}

void release(void* memory, size_t /*size*/, int /*device*/, void* /*stream*/) noexcept {
  tmsi_free(memory);
}

void* allocate_ordinary(size_t size, int device, void* /*stream*/) noexcept {
  try {
    return tmsi::pointer(tmsi::Device::get(device).memory->allocate_ordinary(size));
  } catch (const std::exception&) {
    return nullptr;
  }
}

void release_ordinary(void* memory, size_t /*size*/, int device, void* /*stream*/) noexcept {
  tmsi::retry_or_warn(
      [&] { tmsi::Device::get(device).memory->free_ordinary(tmsi::address_of(memory)); });
}

template <int32_t... kZone>
constexpr auto callbacks(std::integer_sequence<int32_t, kZone...>) {
  return std::array<void* (*)(size_t, int, void*), kZones>{allocate_in<kZone>...};
}

}  // namespace

void* tmsi_torch_alloc_callback(int32_t zone) {
  static constexpr auto table = callbacks(std::make_integer_sequence<int32_t, kZones>());
  if (zone == TMSI_NO_ZONE) return reinterpret_cast<void*>(allocate_ordinary);
  if (zone < 0 || zone >= kZones) return nullptr;
  return reinterpret_cast<void*>(table[static_cast<size_t>(zone)]);
}

void* tmsi_torch_free_callback(int32_t zone) {
  return reinterpret_cast<void*>(zone == TMSI_NO_ZONE ? release_ordinary : release);
}
