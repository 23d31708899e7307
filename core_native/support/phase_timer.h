// Times the phases of a transfer, and logs them as one debug message when it is destroyed.
#pragma once

#include <chrono>
#include <cstdio>

#include "support/cleanup.h"

namespace tmsi {

class PhaseTimer {
 public:
  explicit PhaseTimer(const char* transfer) : text_(transfer) {}
  ~PhaseTimer() { debug(text_); }

  void end(const char* phase) noexcept {
    const auto now = std::chrono::steady_clock::now();
    char text[64];
    std::snprintf(text, sizeof text, ", %s %.1f ms", phase,
                  std::chrono::duration<double, std::milli>(now - start_).count());
    start_ = now;
    retry_or_warn([&] { text_ += text; });
  }

 private:
  std::string text_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tmsi
