// The state of the fake machine, shared by the fake driver and the fake runtime.
//
// The fake is stricter than hardware, so that mistakes show on every run: work on a stream runs
// only when somebody waits for it, fresh device memory is dirty, and calls need a current context.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#pragma GCC visibility push(default)
namespace fake {

constexpr int kDevices = 2;
constexpr size_t kGranularity = size_t{2} << 20;
// A real driver counts about this much as free, and does not hand it out.
constexpr size_t kWithheld = size_t{14} << 20;

struct Device {
  size_t capacity = size_t{16} << 30;
  size_t used = 0;
  size_t neighbour = 0;           // what other processes are said to hold
  bool active = false;            // has a primary context
  CUresult error = CUDA_SUCCESS;  // from queued work; reported by the next wait
  // Exported memory that this process has released, as its file and size. See sharing.cpp.
  std::map<int, size_t> lingering;
  size_t in_use();  // `used`, after taking off what the other processes have released by now
  size_t free() { return capacity - std::min(capacity, in_use() + neighbour); }
  size_t available() { return free() - std::min(free(), kWithheld); }
};

// Physical memory. It lives until it is both released and unmapped.
struct Physical {
  Physical(int device, size_t size, char* pages, bool imported = false);
  Physical(const Physical&) = delete;
  ~Physical();
  int device;  // -1 for host memory
  size_t size;
  char* pages;
  bool imported;  // then it counts in the process that made it, and not here
  bool exportable = false;
  int file = -1;  // behind the pages, once they have been exported
};

struct Mapping {
  std::shared_ptr<Physical> memory;
  size_t size = 0;
  unsigned access = 0;  // one bit per device
  bool plain = false;   // from cudaMalloc, not the virtual memory API
  int ipc_file = -1;
  bool read_only = false;
};

struct Pinned {
  size_t size = 0;
  bool owned = false;  // allocated by the driver, not registered
};

using Work = std::function<CUresult()>;
struct Graph {
  std::vector<Work> work;
  unsigned long long id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  bool invalid = false;
};

struct Stream {
  int device = 0;
  int priority = 0;
  std::deque<Work> queue;
  uint64_t done = 0;
  uint64_t queries = 0;
  std::shared_ptr<Graph> capture;
};

struct Event {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  std::shared_ptr<Graph> capture;
  bool interprocess = false;
};

struct Machine {
  // Guards everything here. Every entry point takes it; the functions below expect it held.
  std::recursive_mutex lock;
  bool started = false;
  bool forked = false;
  CUprocessState process_state = CU_PROCESS_STATE_RUNNING;
  bool claims_exports = true;    // what the device attribute says
  bool refuses_exports = false;  // what cuMemCreate does
  Device devices[kDevices];
  std::map<CUdeviceptr, size_t> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUdeviceptr, size_t> globals;  // of loaded modules
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  std::map<CUdeviceptr, Pinned> pinned;
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::set<CUevent> events;
  std::map<std::string, long long> counters;
  uint64_t next_id = 0x1000;
};

Machine& machine();
struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked() : lock_guard(machine().lock) {}
};

#define FAKE_TRY(call)                                           \
  do {                                                           \
    if (const CUresult fake_result = (call)) return fake_result; \
  } while (false)

// context.cpp
int current_device();  // -1 without a context
CUresult need_context();
CUresult use_device(int device);

// memory.cpp
enum class Place { kDevice, kPinned, kPageable, kInvalid };
Place place_of(CUdeviceptr address, size_t size);
const Mapping* mapping_at(CUdeviceptr address);
CUresult show_pages(CUdeviceptr address, const Mapping& mapping);
bool is_read_only(CUdeviceptr address);
bool kernel_can_reach(int device, CUdeviceptr address, size_t size);

// sharing.cpp
bool shares_memory();

// streams.cpp
CUresult submit(CUstream stream, Work work);
CUresult submit_and_wait(CUstream stream, Work work);
CUresult refuse_during_capture();
void finish(int device);

// control.cpp
CUresult count_call(const char* name);  // the error to inject, if any

}  // namespace fake
#pragma GCC visibility pop
