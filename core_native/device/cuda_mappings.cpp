#include "device/cuda_mappings.h"

#include <array>

#include "support/error.h"

namespace tmsi {
namespace {

CUmemAccessDesc access_from(int ordinal, Access access) {
  CUmemAccessDesc description{};
  description.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  description.location.id = ordinal;
  description.flags =
      access == Access::kRead ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return description;
}

bool is_refusal_of_peers(CUresult result) {
  return result == CUDA_ERROR_TOO_MANY_PEERS || result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED ||
         result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED ||
         result == CUDA_ERROR_DEVICE_UNAVAILABLE || result == CUDA_ERROR_INVALID_DEVICE;
}

bool has_context(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  TMSI_CALL(DevicePrimaryCtxGetState, device, &flags, &active);
  return active;
}

}  // namespace

CudaMappings::CudaMappings(int ordinal) : ordinal_(ordinal), users_{ordinal} {
  CUdevice device;
  TMSI_CALL(DeviceGet, &device, ordinal);
  int count = 0;
  TMSI_CALL(DeviceGetCount, &count);
  for (int other = 0; other < count; ++other) {
    if (other == ordinal) continue;
    CUdevice peer;
    TMSI_CALL(DeviceGet, &peer, other);
    int reaches = 0;
    TMSI_CALL(DeviceCanAccessPeer, &reaches, peer, device);
    if (reaches) unused_peers_.push_back({other, peer});
  }
  has_peers_ = !unused_peers_.empty();
}

void CudaMappings::map(Address address, size_t size, Handle handle, Access access) {
  const std::lock_guard lock(mutex_);
  admit_peers_with_contexts();
  TMSI_CALL(MemMap, address, size, 0, handle, 0);
  try {
    const Mapped mapped{size, access};
    if (!grant(address, mapped, users_.data(), users_.size())) grant(address, mapped, &ordinal_, 1);
    mapped_[address] = mapped;
  } catch (...) {
    retry_or_warn([&] { TMSI_CALL(MemUnmap, address, size); });
    throw;
  }
}

void CudaMappings::unmap(Address address, size_t size) {
  const std::lock_guard lock(mutex_);
  TMSI_CALL(MemUnmap, address, size);
  mapped_.erase(address);
}

void CudaMappings::admit_peers() {
  const std::lock_guard lock(mutex_);
  admit_peers_with_contexts();
}

// After a failure the peer still counts as unused, so the next call tries again.
void CudaMappings::admit_peers_with_contexts() {
  for (auto peer = unused_peers_.begin(); peer != unused_peers_.end();) {
    if (!has_context(peer->device)) {
      ++peer;
      continue;
    }
    for (const auto& [address, mapped] : mapped_) grant(address, mapped, &peer->ordinal, 1);
    users_.push_back(peer->ordinal);
    peer = unused_peers_.erase(peer);
  }
}

// Adds to the access that the range has. Warns and returns false if the driver refuses a peer.
bool CudaMappings::grant(Address address, Mapped mapped, const int* ordinals, size_t count) {
  std::array<CUmemAccessDesc, TMSI_MAX_DEVICES> access;
  for (size_t i = 0; i < count; ++i) access.at(i) = access_from(ordinals[i], mapped.access);
  const CUresult result = driver().MemSetAccess(address, mapped.size, access.data(), count);
  if (ordinals[count - 1] != ordinal_ && is_refusal_of_peers(result)) {
    warn("the driver refuses peer access to " + describe_device(ordinal_));
    return false;
  }
  check(result, "cuMemSetAccess");
  return true;
}

}  // namespace tmsi
