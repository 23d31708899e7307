// The primitives that a backend provides. Everything above this layer is the same for all backends.
//
// Addresses and sizes given to the memory functions are whole chunks. A function that throws has
// done nothing. No function needs a current CUDA context, or leaves one behind.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "codec/format.h"
#include "support/pages.h"

namespace tmsi {

using Handle = uint64_t;

// A lane is a queue of work for the device, with a chunk of host memory that the device can reach.
constexpr size_t kLanes = 8;

class Device {
 public:
  // `ordinal` is a CUDA device or TMSI_CPU. Devices are made at first use and never destroyed.
  static Device& get(int ordinal);

  virtual ~Device() = default;
  const int ordinal;
  std::string name() const;

  // Memory. `unmap` keeps the contents, so `map` undoes it; only `release` loses them.
  virtual Address reserve(size_t size) = 0;
  virtual void unreserve(Address address, size_t size) = 0;
  virtual Handle create(size_t size) = 0;
  virtual void map(Address address, size_t size, Handle handle) = 0;
  virtual void unmap(Address address, size_t size) = 0;
  virtual void release(Address address, size_t size, Handle handle) = 0;
  virtual size_t free_bytes() = 0;
  virtual void synchronize() = 0;

  // Memory of any size that cannot be paused, and that CUDA IPC can export.
  virtual Address allocate_ordinary(size_t size) = 0;
  virtual void free_ordinary(Address address) = 0;

  // Host memory for direct copies. `pin` may decline.
  virtual bool pin(char* memory, size_t size) = 0;
  virtual void unpin(char* memory) = 0;
  virtual Address reach(char* pinned) = 0;  // where kernels find the start of a pinned range

  // Lanes. Hold lanes_mutex, and call warm(), before anything below. Take it after any tag's mutex,
  // and for one device at a time.
  std::mutex lanes_mutex;
  virtual void warm() = 0;
  virtual bool has_kernels() const = 0;
  virtual char* buffer(size_t lane) = 0;

  // These queue their work, and wait() sees it done.
  virtual void copy_out(size_t lane, char* to, Address from, size_t size) = 0;
  virtual void copy_in(size_t lane, Address to, const char* from, size_t size) = 0;
  virtual void copy_by_kernel(size_t lane, Address to, Address from, size_t size) = 0;  // in rows
  virtual void fill(size_t lane, Address to, unsigned char value, size_t size) = 0;
  virtual void survey(size_t lane, size_t count) = 0;  // the table is in the lane's buffer
  virtual void pack(size_t lane, const codec::Batch& batch, size_t count) = 0;
  virtual void unpack(size_t lane, const codec::Batch& batch, size_t count) = 0;
  virtual void wait(size_t lane) = 0;
  virtual bool idle(size_t lane) = 0;

 protected:
  explicit Device(int number) : ordinal(number) {}
};

std::unique_ptr<Device> make_cpu_device();
std::unique_ptr<Device> make_cuda_device(int ordinal);

}  // namespace tmsi
