#include "support/error.h"

#include <cstdio>
#include <deque>
#include <mutex>
#include <set>
#include <system_error>

namespace tmsi {
namespace {

constexpr size_t kMaxNotes = 256;

struct Notes {
  std::mutex mutex;
  std::deque<Note> waiting;
  std::set<std::string> warned;
};

Notes& notes() {
  static auto* instance = new Notes;  // leaked: torch frees memory after static destructors ran
  return *instance;
}

void leave(bool is_warning, const std::string& text) noexcept {
  try {
    Notes& all = notes();
    std::lock_guard lock(all.mutex);
    if (all.waiting.size() >= kMaxNotes) return;
    if (is_warning && !all.warned.insert(text).second) return;
    all.waiting.push_back({is_warning, text});
  } catch (const std::exception&) {
    // Without memory for a note there is nobody to tell.
  }
}

}  // namespace

std::string describe_bytes(uint64_t bytes) {
  const bool large = bytes >= uint64_t{1} << 30;
  char text[64];
  std::snprintf(text, sizeof text, "%.2f %s (%llu bytes)",
                static_cast<double>(bytes) / (large ? 1 << 30 : 1 << 20), large ? "GiB" : "MiB",
                static_cast<unsigned long long>(bytes));
  return text;
}

std::string describe_errno(int number) { return std::generic_category().message(number); }

void warn(const std::string& text) noexcept { leave(true, text); }

std::optional<Note> next_note() {
  Notes& all = notes();
  std::lock_guard lock(all.mutex);
  if (all.waiting.empty()) return std::nullopt;
  Note note = std::move(all.waiting.front());
  all.waiting.pop_front();
  return note;
}

Phases::~Phases() { leave(false, text_); }

void Phases::end(const char* phase) noexcept {
  const auto now = std::chrono::steady_clock::now();
  char text[64];
  std::snprintf(text, sizeof text, ", %s %.1f ms", phase,
                std::chrono::duration<double, std::milli>(now - start_).count());
  start_ = now;
  try {
    text_ += text;
  } catch (const std::exception&) {
    // A move must not fail for its timing.
  }
}

}  // namespace tmsi
