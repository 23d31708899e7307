// For objects that own a resource, and must free it once and without throwing.
#pragma once

#include <exception>

#include "support/log.h"

namespace tmsi {

struct NonCopyable {
  NonCopyable() = default;
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;
};

// Runs a step that must not throw, as in a destructor. After three failures it logs a warning and
// returns false.
template <typename Step>
bool retry_or_warn(const Step& step) noexcept {
  for (int attempt = 1; attempt <= 3; ++attempt) {
    try {
      step();
      return true;
    } catch (const std::exception& error) {
      if (attempt == 3) warn(error.what());
    }
  }
  return false;
}

}  // namespace tmsi
