// A device's memory. handles.h has the owners through which the rest of the core uses it.
#pragma once

#include "support/pages.h"

namespace tmsi {

using Handle = uint64_t;  // of physical memory

enum class Access { kRead, kReadWrite };

struct Memory {
  virtual ~Memory() = default;

  // Addresses and sizes are whole chunks. Contents survive `unmap`; only `release` loses them.
  virtual Address reserve(size_t size) = 0;
  virtual void unreserve(Address address, size_t size) = 0;
  virtual Handle create(size_t size) = 0;
  // Host memory that the device can map in place of its own, and reaches only over the link.
  virtual Handle create_in_host(size_t size) { return create(size); }
  virtual void release(Handle handle, size_t size) = 0;
  virtual void map(Address address, size_t size, Handle handle, Access access) = 0;
  virtual void unmap(Address address, size_t size) = 0;
  virtual size_t free_bytes() = 0;
  // Waits for all of this process's work on the device, so that none is using any memory.
  virtual void synchronize() = 0;

  // Physical memory travels to another process as a file descriptor, which its receiver closes.
  // The memory lasts until every process has released its handle and closed its descriptors.
  virtual int export_descriptor(Handle handle) = 0;
  virtual Handle import_descriptor(int descriptor) = 0;

  // A peer is another GPU that can reach this one. It gets access to all that is mapped, now or
  // later, once `map` or `admit_peers` finds that this process has started to use it.
  virtual bool has_peers() const { return false; }
  virtual void admit_peers() {}

  // The host's NUMA node that is nearest to the device, or -1 if that is not known.
  virtual int numa_node() const { return -1; }

  // What cudaMalloc gives: memory of any size that cannot be paused, and that CUDA IPC can export.
  virtual Address allocate_ordinary(size_t size) = 0;
  virtual void free_ordinary(Address address) = 0;

  // Pinning lets the device read and write host memory. `pin` returns false if it is refused.
  virtual bool pin(char* memory, size_t size) = 0;
  virtual void unpin(char* memory) = 0;
  virtual Address device_address(char* pinned) = 0;  // of the start of a pinned range
};

}  // namespace tmsi
