// A GPU, or the CPU standing in for one. All code above this folder is the same for both backends.
//
// In both parts, a function that throws has done nothing, and no function needs a current CUDA
// context or leaves one behind.
#pragma once

#include <memory>

#include "device/memory.h"
#include "device/streams.h"
#include "support/error.h"

namespace tmsi {

struct Device {
  // `ordinal` is a CUDA device or TMSI_CPU. Devices are made at first use and never destroyed.
  static Device& get(int ordinal);

  bool is_cpu() const { return ordinal == TMSI_CPU; }
  std::string name() const { return describe_device(ordinal); }

  const int ordinal;
  const std::unique_ptr<Memory> memory;
  // The PCIe link carries both directions at once, so each has its own streams.
  const std::unique_ptr<Streams> save_streams;
  const std::unique_ptr<Streams> restore_streams;
};

Device make_cpu_device();
Device make_cuda_device(int ordinal);
void set_cuda_exports(bool wanted);

}  // namespace tmsi
