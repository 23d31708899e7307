// Driver failures, seen from below Python: in a first use, in a transfer, and for good.
#include <unistd.h>

#include <list>

#include "harness.h"

namespace {

constexpr int kUnknownError = 999;

void* allocate(int32_t tag, int device) {
  void* memory = nullptr;
  tmsi_alloc(TMSI_ZONE(tag, TMSI_KIND_HOST), device, 100, &memory);
  return memory;
}

// The first use of both devices. Each step is tried again if it fails.
void start_up() {
  const int32_t tag = new_tag();
  for (const int device : {0, 1}) {
    if (tmsi_warm(device) != TMSI_OK) OK(tmsi_warm(device));
    void* memory = allocate(tag, device);
    if (!memory) memory = allocate(tag, device);
    CHECK(fake_cuda_access(reinterpret_cast<uint64_t>(memory)) == (device ? 0b11 : 0b01));
    OK(tmsi_free(memory));
  }
}

// Counted in a child, so that this process has still not started the driver.
long long calls_in_a_child(const std::function<void()>& body) {
  int ends[2];
  long long calls = 0;
  CHECK(pipe(ends) == 0);
  CHECK(in_child([&] {
    body();
    calls = fake_cuda_counter("calls");
    CHECK(write(ends[1], &calls, sizeof calls) == sizeof calls);
  }));
  CHECK(read(ends[0], &calls, sizeof calls) == sizeof calls && calls > 0);
  return calls;
}

}  // namespace

TEST(each_driver_call_of_the_first_use_may_fail_once) {
  const long long calls = calls_in_a_child(start_up);
  for (long long nth = 1; nth <= calls; ++nth) {
    CHECK(in_child([&] {
      fake_cuda_fail("", nth, 1, kUnknownError);
      start_up();
      CHECK(fake_cuda_counter("injected") == 1 && fake_cuda_counter("reservations") == 0);
      // A backup that is packed shows that the kernels were loaded after all.
      const int32_t tag = new_tag();
      const Segment segment(tag, TMSI_KIND_HOST, nth > calls / 2, 100);
      OK(pause_tag(tag));
      CHECK(stats_of(tag).last_move_bytes < kChunk);
      OK(resume_tag(tag));
      CHECK(segment.intact());
    }));
  }
}

TEST(each_driver_call_of_a_cycle_may_fail_once) {
  const int32_t tag = new_tag();
  const Segment segment(tag, TMSI_KIND_HOST, 1, kChunk);
  tmsi_options options = default_options();
  options.retain = 0;
  OK(tmsi_warm(1));
  for (long long nth = 1; fake_cuda_counter("injected") == nth - 1; ++nth) {
    fake_cuda_fail("", nth, 1, kUnknownError);
    if (pause_tag(tag, options) != TMSI_OK) {
      CHECK(!stats_of(tag).paused && segment.intact());
      continue;
    }
    if (resume_tag(tag, options) != TMSI_OK) {
      CHECK(stats_of(tag).paused && fake_cuda_used(1) == 0);
      OK(resume_tag(tag, options));
    }
    CHECK(segment.intact() && fake_cuda_used(1) == kChunk);
  }
  fake_cuda_fail("", 0, 0, 0);
  CHECK(fake_cuda_counter("injected") > 100);
}

TEST(a_driver_that_stays_broken_gives_errors_and_no_crash) {
  const auto cycle = [](long long broken_from) {
    const int32_t tag = new_tag();
    void* memory = allocate(tag, 0);
    fake_cuda_fail("", broken_from, broken_from ? INT64_MAX : 0, kUnknownError);
    pause_tag(tag);
    resume_tag(tag);
    tmsi_free(memory);
    CHECK(!allocate(new_tag(), 0) == (fake_cuda_counter("injected") > 0));
  };
  const long long calls = calls_in_a_child([&] { cycle(0); });
  for (long long nth = 1; nth < calls - 50; nth += 7) CHECK(in_child([&] { cycle(nth); }));
}
