// Owners of a device's address ranges and physical memory.
#pragma once

#include "device/device.h"
#include "support/error.h"

namespace tmsi {

class Reservation {
 public:
  Reservation(Device& owner, size_t bytes)
      : device(owner), size(bytes), address(owner.reserve(bytes)) {}
  ~Reservation() {
    insist([&] { device.unreserve(address, size); });
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  Device& device;
  const size_t size;
  const Address address;
};

// Physical memory, mapped into a reservation. No work may be using it when it goes.
class Mapping {
 public:
  Mapping(Device& device, Address at, size_t bytes)
      : address(at), size(bytes), device_(device), handle_(device.create(bytes)) {
    try {
      show();
    } catch (...) {
      release();
      throw;
    }
  }
  ~Mapping() {
    insist([&] { hide(); });
    release();
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // Hidden memory is unmapped but intact, which lets a pause that fails half way turn back.
  void hide() {
    if (shown_) device_.unmap(address, size);
    shown_ = false;
  }
  void show() {
    if (!shown_) device_.map(address, size, handle_);
    shown_ = true;
  }

  const Address address;
  const size_t size;

 private:
  void release() noexcept {
    insist([&] { device_.release(address, size, handle_); });
  }

  Device& device_;
  const Handle handle_;
  bool shown_ = false;
};

}  // namespace tmsi
