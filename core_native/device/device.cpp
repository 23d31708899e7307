#include "device/device.h"

namespace tmsi {

Device& Device::get(int ordinal) {
  if (ordinal < TMSI_CPU || ordinal >= TMSI_MAX_DEVICES) {
    throw Error(TMSI_INVALID, "there is no device " + std::to_string(ordinal));
  }
  static std::mutex mutex;
  static Device* devices[TMSI_MAX_DEVICES + 1];
  std::lock_guard lock(mutex);
  Device*& device = devices[ordinal + 1];
  if (!device) device = new Device(ordinal < 0 ? make_cpu_device() : make_cuda_device(ordinal));
  return *device;
}

}  // namespace tmsi
