// The exception that the core throws, and the wording that its messages share.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>
#include <system_error>

#include "tmsi.h"

namespace tmsi {

struct Error : std::runtime_error {
  Error(tmsi_status code, const std::string& message) : runtime_error(message), status(code) {}
  const tmsi_status status;
};

// "1.50 GiB (1610612736 bytes)"
inline std::string describe_bytes(uint64_t bytes) {
  const bool large = bytes >= uint64_t{1} << 30;
  const double number = static_cast<double>(bytes) / (large ? 1 << 30 : 1 << 20);
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %s (", number, large ? "GiB" : "MiB");
  return text + std::to_string(bytes) + " bytes)";
}

inline std::string describe_device(int ordinal) {
  return ordinal < 0 ? "the CPU" : "GPU " + std::to_string(ordinal);
}

inline std::string describe_errno(int number) { return std::generic_category().message(number); }

}  // namespace tmsi
