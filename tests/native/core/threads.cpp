// The core from many threads at once. These are written for ThreadSanitizer.
#include <atomic>
#include <thread>

#include "harness.h"

namespace {

void together(const std::vector<std::function<void()>>& jobs) {
  std::vector<std::thread> threads(jobs.begin(), jobs.end());
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

TEST(threads_cycle_their_own_tags_on_shared_devices) {
  std::vector<std::function<void()>> jobs;
  for (unsigned job = 0; job < 6; ++job) {
    jobs.push_back([job] {
      const int32_t tag = new_tag();
      tmsi_options options = default_options();
      options.host_limit = 3 * kChunk;
      for (unsigned turn = 0; turn < 3; ++turn) {
        const tmsi_backup_kind kind = job % 2 ? TMSI_KIND_DISK : TMSI_KIND_HOST;
        const Segment segment(tag, kind, kDevices[(job + turn) % 3], 2 * kChunk, turn);
        OK(pause_tag(tag, options));
        OK(resume_tag(tag, options));
        CHECK(segment.intact());
      }
    });
  }
  together(jobs);
}

TEST(threads_allocate_in_one_tag) {
  const int32_t tag = new_tag();
  std::vector<std::function<void()>> jobs;
  for (unsigned job = 0; job < 6; ++job) {
    jobs.push_back([=] {
      for (unsigned turn = 0; turn < 100; ++turn) {
        const Segment first(tag, TMSI_KIND_HOST, kDevices[job % 3], 1 + turn * 97, job);
        const Segment second(tag, TMSI_KIND_HOST, kDevices[job % 3], 5000, turn);
        CHECK(first.intact() && second.intact());
      }
    });
  }
  together(jobs);
  CHECK(stats_of(tag).device_bytes == 0);
}

TEST(one_tag_is_paused_watched_and_allocated_in_at_once) {
  const int32_t tags[] = {new_tag(), new_tag()};
  const Segment first(tags[0], TMSI_KIND_HOST, 0, 2 * kChunk);
  const Segment second(tags[1], TMSI_KIND_DISK, 1, 2 * kChunk);
  const tmsi_options options = default_options();
  tmsi_meter meter{};
  std::atomic<int> moving{2};
  // The two threads name the tags in opposite orders, which must not deadlock.
  const auto cycler = [&](int32_t a, int32_t b) {
    return [&, a, b] {
      const tmsi_request requests[] = {{a, TMSI_KIND_AS_ALLOCATED}, {b, TMSI_KIND_AS_ALLOCATED}};
      const int32_t order[] = {a, b};
      for (int turn = 0; turn < 6; ++turn) {
        OK(tmsi_prepare(requests, 2, nullptr, 0, &options));
        OK(tmsi_pause(requests, 2, nullptr, 0, &options, &meter));
        OK(tmsi_resume(order, 2, &options, &meter));
      }
      --moving;
    };
  };
  const auto meanwhile = [&](std::function<void()> step) {
    return [&, step] {
      for (; moving; std::this_thread::sleep_for(std::chrono::milliseconds(1))) step();
    };
  };
  together({cycler(tags[0], tags[1]), cycler(tags[1], tags[0]), meanwhile([&] {
              CHECK(stats_of(tags[0]).size_bytes >= 2 * kChunk);
              int32_t is_warning = 0;
              while (tmsi_next_note(&is_warning)) continue;
            }),
            meanwhile([&] {
              tmsi_segment found[8];
              size_t count;
              OK(tmsi_segments(found, 8, &count));
              OK(tmsi_segment_at(second.address() + 5, found));
              CHECK(count >= 2 && found[0].tag == tags[1]);
              unsigned char byte;
              if (tmsi_backup_read(first.address() + 9, 1, &byte) != TMSI_OK) return;
              CHECK(byte == first.expected[9]);
            }),
            meanwhile([&] {
              void* memory;
              OK(tmsi_alloc(TMSI_ZONE(tags[0], TMSI_KIND_NONE), 0, 1000, &memory));
              OK(tmsi_free(memory));
            })});
  CHECK(first.intact() && second.intact() && meter.done == meter.total);
}
