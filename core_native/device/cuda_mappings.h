// What is mapped on one GPU, and which other GPUs may use it.
//
// cudaDeviceEnablePeerAccess has no effect on memory that is mapped with cuMemMap, so each peer has
// to be given access to each mapping. CUDA does not tell whether some library has switched peer
// access on. But none can do so, or copy or compute on a peer, without a context there. So a peer
// gets access once this process has a context on it, and a process that uses one GPU maps into one.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "device/driver.h"
#include "device/memory.h"

namespace tmsi {

// Any thread may call it, with the GPU's context current. It makes no context.
class CudaMappings {
 public:
  explicit CudaMappings(int ordinal);

  bool has_peers() const { return has_peers_; }
  void map(Address address, size_t size, Handle handle, Access access);
  void unmap(Address address, size_t size);
  void admit_peers();

 private:
  struct Peer {
    int ordinal;
    CUdevice device;
  };

  struct Mapped {
    size_t size;
    Access access;
  };

  void admit_peers_with_contexts();
  bool grant(Address address, Mapped mapped, const int* ordinals, size_t count);

  const int ordinal_;
  bool has_peers_ = false;
  std::mutex mutex_;  // guards the rest. Only the driver and the log are called under it
  std::vector<Peer> unused_peers_;
  std::vector<int> users_;  // this GPU, and then each peer in use
  std::map<Address, Mapped> mapped_;
};

}  // namespace tmsi
