// Owners of a device's addresses, of its physical memory, and of the mapping between the two.
#pragma once

#include "device/device.h"

namespace tmsi {

struct Reservation : NonCopyable {
  Reservation(Device& owner, size_t bytes)
      : device(owner), size(bytes), address(owner.memory->reserve(bytes)) {}
  ~Reservation() {
    retry_or_warn([&] { device.memory->unreserve(address, size); });
  }

  Device& device;
  const size_t size;
  const Address address;
};

// Another process's physical memory, as Memory::export_descriptor gave it.
struct Exported {
  int descriptor;
  size_t size;
};

// It has to outlive its mappings.
struct PhysicalMemory : NonCopyable {
  PhysicalMemory(Device& owner, size_t bytes, bool in_host = false)
      : device(owner),
        size(bytes),
        handle(in_host ? owner.memory->create_in_host(bytes) : owner.memory->create(bytes)) {}
  PhysicalMemory(Device& owner, Exported exported)
      : device(owner),
        size(exported.size),
        handle(owner.memory->import_descriptor(exported.descriptor)) {}
  ~PhysicalMemory() {
    retry_or_warn([&] { device.memory->release(handle, size); });
  }

  Device& device;
  const size_t size;
  const Handle handle;
};

// Physical memory at a reserved address. No work may be using it when it is unmapped or destroyed.
class Mapping : NonCopyable {
 public:
  Mapping(const PhysicalMemory& memory, Address at, Access access = Access::kReadWrite)
      : memory_(memory), address_(at), access_(access) {
    map();
  }
  ~Mapping() {
    retry_or_warn([&] { unmap(); });
  }

  // The contents survive unmap(), so a pause that fails half way can map them again.
  void unmap() {
    if (mapped_) memory_.device.memory->unmap(address_, memory_.size);
    mapped_ = false;
  }
  void map() {
    if (!mapped_) memory_.device.memory->map(address_, memory_.size, memory_.handle, access_);
    mapped_ = true;
  }

 private:
  const PhysicalMemory& memory_;
  const Address address_;
  const Access access_;
  bool mapped_ = false;
};

}  // namespace tmsi
