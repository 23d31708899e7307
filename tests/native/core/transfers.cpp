// Pausing and resuming, on the CPU backend and two fake GPUs.
#include <algorithm>
#include <cstring>
#include <list>
#include <random>

#include "harness.h"

TEST(every_option_round_trips) {
  const int32_t tag = new_tag();
  std::list<Segment> segments;
  for (const int device : kDevices) {
    segments.emplace_back(tag, TMSI_KIND_HOST, device, 2 * kChunk + 1);
    segments.emplace_back(tag, TMSI_KIND_DISK, device, 6912, 1);
  }
  for (unsigned bits = 0; bits < 32; ++bits) {
    tmsi_options options = default_options();
    options.pack = bits & 1;
    options.pin = bits >> 1 & 1;
    options.skip_unchanged = bits >> 2 & 1;
    options.host_limit = bits >> 3 & 1 ? kChunk : UINT64_MAX;
    options.background = bits >> 4 & 1;
    options.retain = bits % 3 != 0;
    std::next(segments.begin(), bits % segments.size())->write(bits);
    OK(pause_tag(tag, options));
    CHECK(stats_of(tag).device_bytes == 0 && stats_of(tag).host_bytes <= options.host_limit);
    CHECK(fake_cuda_used(0) == 0 && fake_cuda_used(1) == 0);
    OK(resume_tag(tag, options));
    for (const Segment& segment : segments) CHECK(segment.intact());
  }
}

TEST(a_segment_of_several_blocks_round_trips) {
  const int32_t tag = new_tag();
  Segment segment(tag, TMSI_KIND_HOST, 0, 65 * kChunk + 512);
  OK(pause_tag(tag));
  OK(resume_tag(tag));
  OK(pause_tag(tag));
  CHECK(stats_of(tag).last_move_bytes == 0);
  OK(resume_tag(tag));
  CHECK(segment.intact());
}

TEST(segments_never_overlap_as_they_come_and_go) {
  std::mt19937 random(7);
  for (const int device : {TMSI_CPU, 0}) {
    const int32_t tag = new_tag();
    std::list<Segment> segments;
    for (unsigned step = 0; step < 400; ++step) {
      if (segments.size() > 20 || (random() % 3 == 0 && !segments.empty())) {
        segments.erase(std::next(segments.begin(), random() % segments.size()));
      } else {
        const size_t size = 1 + random() % (size_t{1} << random() % 22);
        segments.emplace_back(tag, TMSI_KIND_HOST, device, size, step);
      }
      if (step % 50 != 49) continue;
      OK(pause_tag(tag));
      if (!segments.empty()) segments.pop_front();
      OK(resume_tag(tag));
      for (const Segment& segment : segments) CHECK(segment.intact());
    }
    segments.clear();
    const tmsi_stats left = stats_of(tag);
    CHECK(left.size_bytes + left.device_bytes + left.host_bytes + left.disk_bytes == 0);
  }
}

TEST(only_whole_chunks_inside_a_discard_are_lost) {
  const int32_t tag = new_tag();
  Segment segment(tag, TMSI_KIND_HOST, 0, 4 * kChunk, 1);
  const tmsi_range discards[] = {{segment.address() + kChunk + 9, kChunk},
                                 {segment.address() + 100, kChunk - 91}};
  const tmsi_request request = {tag, TMSI_KIND_HOST};
  tmsi_options options = default_options();
  options.poison = 1;
  OK(tmsi_pause(&request, 1, discards, 2, &options, nullptr));
  unsigned char byte;
  CHECK(tmsi_backup_read(segment.address() + kChunk, 1, &byte) == TMSI_NO_BACKUP);
  OK(resume_tag(tag, options));
  std::fill_n(segment.expected.begin() + kChunk, kChunk, 0xFF);
  CHECK(segment.intact() && stats_of(tag).undefined);
}

TEST(a_backup_can_be_read_in_any_part) {
  std::mt19937 random(3);
  for (const tmsi_backup_kind kind : {TMSI_KIND_HOST, TMSI_KIND_DISK}) {
    const int32_t tag = new_tag();
    const Segment segment(tag, kind, 0, 3 * kChunk);
    OK(pause_tag(tag));
    for (int turn = 0; turn < 5; ++turn) {
      const size_t start = random() % (3 * kChunk);
      Bytes part(1 + random() % (3 * kChunk - start));
      OK(tmsi_backup_read(segment.address() + start, part.size(), part.data()));
      CHECK(std::memcmp(part.data(), &segment.expected[start], part.size()) == 0);
    }
    CHECK(tmsi_backup_read(segment.address() + 1, 3 * kChunk, nullptr) == TMSI_INVALID);
  }
}

TEST(a_lease_outlives_its_segment) {
  const int32_t tag = new_tag();
  tmsi_options options = default_options();
  options.pack = 0;
  void *view = nullptr, *lease = nullptr;
  {
    const Segment segment(tag, TMSI_KIND_HOST, 0, 3 * kChunk);
    OK(pause_tag(tag, options));
    OK(tmsi_backup_view(segment.address(), 3 * kChunk, &view, &lease));
  }
  CHECK(view && std::memcmp(view, mixed_bytes(3 * kChunk, 0).data(), 3 * kChunk) == 0);
  tmsi_backup_end_lease(lease);
}

TEST(an_archive_reads_back_to_every_device) {
  const size_t sizes[] = {1, 0, kChunk + 5, 6912, kChunk - 6918, 3};
  std::vector<Bytes> contents;
  std::vector<tmsi_range> pieces;
  for (const size_t size : sizes) {
    contents.push_back(mixed_bytes(size, 1));
    pieces.push_back({reinterpret_cast<uint64_t>(contents.back().data()), size});
  }
  tmsi_archive* archive;
  OK(tmsi_archive_open(default_options().folder, &archive));
  OK(tmsi_archive_write(archive, pieces.data(), pieces.size(), nullptr));
  for (const int device : kDevices) {
    std::list<Segment> targets;
    std::vector<uint64_t> addresses;
    for (const Bytes& piece : contents) {
      if (!piece.empty()) {
        targets.emplace_back(new_tag(), TMSI_KIND_NONE, device, piece.size()).expected = piece;
      }
      addresses.push_back(piece.empty() ? 0 : targets.back().address());
    }
    CHECK(tmsi_archive_read(archive, addresses.data(), 2, device, nullptr) == TMSI_INVALID);
    OK(tmsi_archive_read(archive, addresses.data(), addresses.size(), device, nullptr));
    for (const Segment& target : targets) CHECK(target.intact());
  }
  tmsi_archive_close(archive);
}

TEST(bad_arguments_are_refused) {
  const int32_t tag = new_tag();
  const int32_t zone = TMSI_ZONE(tag, TMSI_KIND_NONE);
  const Segment segment(tag, TMSI_KIND_NONE, 0, 1000);
  void* memory;
  int32_t other;
  CHECK(tmsi_tag("", &other) == TMSI_INVALID);
  CHECK(tmsi_tag(std::string(TMSI_MAX_TAG_BYTES + 1, 'x').c_str(), &other) == TMSI_INVALID);
  for (const int32_t bad : {-2, INT32_MIN, INT32_MAX}) {
    CHECK(tmsi_alloc(bad, 0, 1, &memory) == TMSI_INVALID);
    CHECK(tmsi_alloc(zone, bad, 1, &memory) == TMSI_INVALID);
    CHECK(pause_tag(bad) == TMSI_INVALID && resume_tag(bad) == TMSI_INVALID);
    CHECK(!tmsi_tag_name(bad) && !tmsi_torch_alloc_callback(bad));
  }
  CHECK(tmsi_alloc(zone, 2, 1, &memory) == TMSI_DRIVER);
  for (const size_t size : {SIZE_MAX, size_t{1} << 40}) {
    CHECK(tmsi_alloc(zone, 0, size, &memory) == TMSI_OUT_OF_MEMORY && !memory);
  }
  CHECK(tmsi_free(&other) == TMSI_NOT_OURS);
  CHECK(tmsi_free(static_cast<char*>(segment.memory) + 1) == TMSI_INVALID);
  CHECK(segment.intact());
}
