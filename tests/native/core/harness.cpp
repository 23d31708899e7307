// Usage: PROGRAM BACKUP_FOLDER NVRTC_LIBRARY TEST
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

namespace {

const char* backup_folder;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

}  // namespace

void check_failed(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: %s is false. Last error: %s\n", file, line, condition,
               tmsi_last_error());
  std::_Exit(1);
}

bool add_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

// Left uninstrumented, or making data would take most of the run.
__attribute__((no_sanitize("address", "thread", "undefined"))) Bytes mixed_bytes(size_t size,
                                                                                 unsigned seed) {
  Bytes bytes(size);
  unsigned char* data = bytes.data();
  uint64_t state = seed * 2 + 1;
  for (size_t i = 0; i < size; ++i) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    const auto random = static_cast<unsigned char>(state >> 56);
    const size_t kind = (i / kChunk + seed) % 3;
    const bool narrow_exponent = kind == 0 && i % 2 == 1 && random > 4;
    data[i] = kind == 2 ? 0 : narrow_exponent ? (random & 0x81) | 0x3C : random;
  }
  return bytes;
}

tmsi_options default_options() {
  tmsi_options options{};
  options.folder = backup_folder;
  options.host_limit = UINT64_MAX;
  options.skip_unchanged = options.pack = options.pin = options.retain = 1;
  return options;
}

int32_t new_tag() {
  static std::atomic<int> made{0};
  int32_t tag;
  OK(tmsi_tag(("tag " + std::to_string(made++)).c_str(), &tag));
  return tag;
}

tmsi_stats stats_of(int32_t tag) {
  tmsi_stats stats;
  OK(tmsi_tag_stats(tag, &stats));
  return stats;
}

tmsi_status pause_tag(int32_t tag, const tmsi_options& options) {
  const tmsi_request request = {tag, TMSI_KIND_AS_ALLOCATED};
  return tmsi_pause(&request, 1, nullptr, 0, &options, nullptr);
}

tmsi_status resume_tag(int32_t tag, const tmsi_options& options) {
  return tmsi_resume(&tag, 1, &options, nullptr);
}

bool in_child(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    body();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

Segment::Segment(int32_t tag, tmsi_backup_kind kind, int device, size_t size, unsigned seed)
    : expected(size) {
  OK(tmsi_alloc(TMSI_ZONE(tag, kind), device, size, &memory));
  write(seed);
}

Segment::~Segment() { OK(tmsi_free(memory)); }

void Segment::write(unsigned seed) {
  expected = mixed_bytes(expected.size(), seed);
  std::memcpy(memory, expected.data(), expected.size());
}

bool Segment::intact() const { return std::memcmp(memory, expected.data(), expected.size()) == 0; }

int main(int count, char** arguments) {
  CHECK(count == 4);
  backup_folder = arguments[1];
  OK(tmsi_set_nvrtc(arguments[2]));
  tests().at(arguments[3])();
  CHECK(fake_cuda_counter("faults") == 0);
  CHECK(fake_cuda_used(0) == 0 && fake_cuda_used(1) == 0);
  CHECK(fake_cuda_counter("reservations") == 0 && fake_cuda_counter("handles") == 0);
}
