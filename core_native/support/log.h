// Log messages, called notes. The core never calls Python, so they wait until Python fetches them.
#pragma once

#include <optional>
#include <string>

namespace tmsi {

struct Note {
  bool is_warning;
  std::string text;
};

void debug(const std::string& text) noexcept;
void warn(const std::string& text) noexcept;  // the same text only once in a process
std::optional<Note> next_note();

}  // namespace tmsi
