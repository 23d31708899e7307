// A small harness for testing the core through its C interface, without Python or torch.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tmsi.h"

// The fake driver's controls.
extern "C" {
void fake_cuda_fail(const char* name, long long nth, long long times, int error);
void fake_cuda_set_neighbour(int device, size_t bytes);
size_t fake_cuda_used(int device);
unsigned fake_cuda_access(unsigned long long address);
long long fake_cuda_counter(const char* name);
}

[[noreturn]] void check_failed(const char* file, int line, const char* condition);
bool add_test(const char* name, void (*body)());

#define CHECK(condition) ((condition) ? void() : check_failed(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == TMSI_OK)
#define TEST(name)                                        \
  static void name();                                     \
  static const bool name##_added = add_test(#name, name); \
  static void name()

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kChunk = 2 * kMiB;
constexpr int kDevices[] = {TMSI_CPU, 0, 1};

using Bytes = std::vector<unsigned char>;

// Chunks take turns at being packable, incompressible and zero.
Bytes mixed_bytes(size_t size, unsigned seed);

tmsi_options default_options();
int32_t new_tag();
tmsi_stats stats_of(int32_t tag);
tmsi_status pause_tag(int32_t tag, const tmsi_options& options = default_options());
tmsi_status resume_tag(int32_t tag, const tmsi_options& options = default_options());

// Runs `body` in a forked child, and says whether that ended well.
bool in_child(const std::function<void()>& body);

// A segment and what it should hold. The fake's device memory can be read and written in place.
struct Segment {
  Segment(int32_t tag, tmsi_backup_kind kind, int device, size_t size, unsigned seed = 0);
  Segment(const Segment&) = delete;
  ~Segment();

  void write(unsigned seed);
  bool intact() const;
  uint64_t address() const { return reinterpret_cast<uint64_t>(memory); }

  void* memory = nullptr;
  Bytes expected;
};
