// Errors, and the notes that wait for the caller to log them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "tmsi.h"

namespace tmsi {

class Error : public std::runtime_error {
 public:
  Error(tmsi_status code, const std::string& message) : runtime_error(message), status(code) {}
  const tmsi_status status;
};

// "1.50 GiB (1610612736 bytes)"
std::string describe_bytes(uint64_t bytes);
std::string describe_errno(int number);

struct Note {
  bool is_warning;
  std::string text;
};

// The same warning is given once a process.
void warn(const std::string& text) noexcept;
std::optional<Note> next_note();

// Times the phases of a move, and leaves them as a note that is no warning.
class Phases {
 public:
  explicit Phases(const char* what) : text_(what) {}
  ~Phases();
  void end(const char* phase) noexcept;

 private:
  std::string text_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// For undoing and cleaning up, where nobody is left to throw to: tries a few times, then warns.
template <typename Step>
bool insist(const Step& step) noexcept {
  for (int tries_left = 2;; --tries_left) {
    try {
      step();
      return true;
    } catch (const std::exception& error) {
      if (tries_left > 0) continue;
      warn(error.what());
      return false;
    }
  }
}

}  // namespace tmsi
