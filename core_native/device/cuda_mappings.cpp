#include "device/cuda_mappings.h"

#include "support/error.h"

namespace tmsi {
namespace {

CUmemAccessDesc access_from(int ordinal) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = ordinal;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access;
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

CudaMappings::CudaMappings(int ordinal) : ordinal_(ordinal), access_{access_from(ordinal)} {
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

void CudaMappings::map(Address address, size_t size, Handle handle) {
  const std::lock_guard lock(mutex_);
  admit_peers_with_contexts();
  TMSI_CALL(MemMap, address, size, 0, handle, 0);
  try {
    if (!grant(address, size, access_.data(), access_.size())) {
      grant(address, size, access_.data(), 1);
    }
    mapped_[address] = size;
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
    std::vector<CUmemAccessDesc> wider = access_;
    wider.push_back(access_from(peer->ordinal));
    for (const auto& [address, size] : mapped_) grant(address, size, &wider.back(), 1);
    access_ = std::move(wider);
    peer = unused_peers_.erase(peer);
  }
}

// Adds to the access that the range has. Warns and returns false if the driver refuses a peer.
bool CudaMappings::grant(Address address, size_t size, const CUmemAccessDesc* access,
                         size_t count) {
  const CUresult result = driver().MemSetAccess(address, size, access, count);
  if (access[count - 1].location.id != ordinal_ && is_refusal_of_peers(result)) {
    warn("the driver refuses peer access to " + describe_device(ordinal_));
    return false;
  }
  check(result, "cuMemSetAccess");
  return true;
}

}  // namespace tmsi
