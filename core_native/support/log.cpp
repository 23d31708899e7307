#include "support/log.h"

#include <deque>
#include <mutex>
#include <set>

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

void add(bool is_warning, const std::string& text) noexcept {
  try {
    Notes& all = notes();
    std::lock_guard lock(all.mutex);
    if (all.waiting.size() >= kMaxNotes) return;
    if (is_warning && !all.warned.insert(text).second) return;
    all.waiting.push_back({is_warning, text});
  } catch (const std::exception&) {
    // The host has no memory for the note, so it is lost.
  }
}

}  // namespace

void debug(const std::string& text) noexcept { add(false, text); }
void warn(const std::string& text) noexcept { add(true, text); }

std::optional<Note> next_note() {
  Notes& all = notes();
  std::lock_guard lock(all.mutex);
  if (all.waiting.empty()) return std::nullopt;
  Note note = std::move(all.waiting.front());
  all.waiting.pop_front();
  return note;
}

}  // namespace tmsi
