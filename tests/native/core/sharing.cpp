// Holding, exporting and importing slabs. This process is both the owner and the holder.
#include <unistd.h>

#include <cstring>
#include <optional>
#include <thread>

#include "harness.h"

namespace {

// A segment as a holder sees it.
struct Import {
  explicit Import(const Segment& segment) : expected(segment.expected) {
    const tmsi_range range{segment.address(), expected.size()};
    if (tmsi_hold(&range, 1, &window) != TMSI_OK) return;
    int32_t descriptors[TMSI_MAX_EXPORTS];
    uint64_t sizes[TMSI_MAX_EXPORTS];
    size_t count = 0;
    OK(tmsi_export(&window, 1, descriptors, sizes, &count));
    OK(tmsi_import(0, descriptors, sizes, count, 0, &address));
    for (size_t i = 0; i < count; ++i) close(descriptors[i]);
    start = address + (range.address - window.address);
  }
  Import(const Import&) = delete;
  ~Import() {
    if (!address) return;
    OK(tmsi_unimport(address));
    OK(tmsi_let_go(&window, 1));
  }

  bool intact() const {
    return std::memcmp(reinterpret_cast<void*>(start), expected.data(), expected.size()) == 0;
  }

  const Bytes expected;
  tmsi_range window{};
  uint64_t address = 0;  // zero if the segment was paused
  uint64_t start = 0;
};

}  // namespace

TEST(held_slabs_outlast_their_segment_and_refuse_a_pause) {
  for (const size_t size : {size_t{1000}, 17 * kChunk}) {
    const int32_t tag = new_tag();
    std::optional<Segment> segment(std::in_place, tag, TMSI_KIND_HOST, 0, size);
    tmsi_range window;
    {
      const Import first(*segment), second(*segment);
      segment.reset();
      CHECK(pause_tag(tag) == TMSI_HELD && stats_of(tag).device_bytes >= size);
      CHECK(first.intact() && second.intact() && tmsi_is_imported(first.start));
      window = first.window;
    }
    CHECK(stats_of(tag).device_bytes == 0 && tmsi_let_go(&window, 1) == TMSI_NOT_OURS);
  }
}

TEST(a_hold_and_a_pause_never_both_succeed) {
  const int32_t tag = new_tag();
  const Segment segment(tag, TMSI_KIND_HOST, 0, 1000);
  std::thread holder([&] {
    for (int imports = 0; imports < 20; std::this_thread::yield()) {
      const Import import(segment);
      if (!import.address) continue;
      CHECK(import.intact() && !stats_of(tag).paused);
      ++imports;
    }
  });
  for (int pauses = 0; pauses < 5; std::this_thread::yield()) {
    const tmsi_status status = pause_tag(tag);
    if (status == TMSI_HELD) continue;
    CHECK(status == TMSI_OK && fake_cuda_used(0) == 0);
    OK(resume_tag(tag));
    ++pauses;
  }
  holder.join();
  CHECK(segment.intact());
}
