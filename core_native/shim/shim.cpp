// A thin layer around torch's CUDA allocator, through which Python learns of three things: that an
// allocation has run out of memory, that a thread's pools have to be entered again, and that torch
// is making state for itself.
//
// It is a library of its own because torch's exceptions pass through it. So it has to use the C++
// runtime that torch has loaded, and it includes no C++ header and links no runtime. Python is
// called only while this thread holds no lock of torch's allocator.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "tmsi_shim.h"

namespace c10 {
// Exceptions are matched by name, so this catches torch's class of that name.
struct OutOfMemoryError {};
}  // namespace c10

namespace {

tmsi_shim_listener listener;
int watch_all_threads;
uint64_t epoch;  // counts the calls of tmsi_shim_hold
int allocating;  // how many watched threads are inside torch's allocator

thread_local struct {
  bool watched;
  uint64_t epoch;  // when this thread's pools were last brought up to date
  int allocating;
  int making_state;
  uint64_t calls;
} self;

template <typename T>
T load(T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_SEQ_CST);
}

void notify(tmsi_shim_event event, uint64_t size = 0, void* subject = nullptr) {
  if (const tmsi_shim_listener listen = load(listener)) listen(event, size, subject);
}

bool watched() { return (self.watched || load(watch_all_threads)) && load(listener); }

// While this lives, the thread's pools are entered, and tmsi_shim_hold waits.
struct InsideAllocator {
  InsideAllocator() {
    for (count(+1); self.epoch != load(epoch) && watched(); count(+1)) {
      count(-1);
      notify(TMSI_SHIM_POOLS_OUTDATED);
    }
  }
  ~InsideAllocator() { count(-1); }

  static void count(int change) {
    self.allocating += change;
    __atomic_add_fetch(&allocating, change, __ATOMIC_SEQ_CST);
  }
};

// c10::Allocator::allocate. Its result is a class, for which the caller passes the place.
void* (*torch_allocate)(void* result, void* allocator, size_t size);

void* allocate_in_pools(void* result, void* allocator, size_t size) {
  if (!watched()) return torch_allocate(result, allocator, size);
  const InsideAllocator inside;
  return torch_allocate(result, allocator, size);
}

// An allocation that has run out of memory, which Python tries again through tmsi_shim_retry.
struct FailedAllocation {
  void* result;
  void* allocator;
  size_t size;
  bool served;
};

void* allocate_or_reclaim(void* result, void* allocator, size_t size) {
  try {
    return allocate_in_pools(result, allocator, size);
  } catch (c10::OutOfMemoryError&) {
    FailedAllocation failed{result, allocator, size, false};
    notify(TMSI_SHIM_OUT_OF_MEMORY, size, &failed);
    if (failed.served) return result;
  }
  try {  // once more, for an error whose figures are from after the reclaim
    return allocate_in_pools(result, allocator, size);
  } catch (c10::OutOfMemoryError& error) {
    notify(TMSI_SHIM_GIVING_UP, size, &error);
    throw;
  }
}

void* allocate(void* result, void* allocator, size_t size) {
  ++self.calls;
  if (!self.making_state || !watched()) return allocate_or_reclaim(result, allocator, size);
  struct StateAllocation {
    StateAllocation() { notify(TMSI_SHIM_STATE_BEGINS); }
    ~StateAllocation() { notify(TMSI_SHIM_STATE_ENDS); }
  } const state;
  return allocate_or_reclaim(result, allocator, size);
}

// The functions of torch that make state at first use, and keep it for all later calls.
constexpr const char* kStateMakers[] = {
    "_ZN2at4cuda24getCurrentCUDABlasHandleEv",  // on torch 2.11
    "_ZN2at4cuda24getCurrentCUDABlasHandleEb",  // on torch 2.14
    "_ZN2at4cuda22getCUDABlasLtWorkspaceEv",
    "_ZN2at6native25_cudnn_init_dropout_stateEdblSt8optionalIN3c1010ScalarTypeEES1_INS2_"
    "6LayoutEES1_"
    "INS2_6DeviceEES1_IbE",
};
constexpr size_t kStateMakerCount = sizeof kStateMakers / sizeof *kStateMakers;

// Covers the arguments of each of them: at most one double, and seven integers or pointers.
using Word = uint64_t;
using StateMaker = Word (*)(double, Word, Word, Word, Word, Word, Word, Word);
StateMaker torch_state_makers[kStateMakerCount];

template <size_t kIndex>
Word make_state(double x, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  struct MakingState {
    MakingState() { ++self.making_state; }
    ~MakingState() { --self.making_state; }
  } const making;
  return torch_state_makers[kIndex](x, a, b, c, d, e, f, g);
}

constexpr StateMaker kWrappers[kStateMakerCount] = {make_state<0>, make_state<1>, make_state<2>,
                                                    make_state<3>};

void* find(const char* library, const char* symbol) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  return handle ? dlsym(handle, symbol) : nullptr;
}

// Gives the allocator a copy of its table of virtual functions, with `allocate` replaced.
bool wrap_allocator() {
  constexpr size_t kHeader = 2;    // the entries before the first function
  constexpr size_t kAllocate = 2;  // it follows the two forms of the destructor
  static void* table[kHeader + 128];
  void* variable = find("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  if (!variable) return false;
  void*** table_pointer = *static_cast<void****>(variable);
  memcpy(table, *table_pointer - kHeader, sizeof table);
  torch_allocate = reinterpret_cast<decltype(torch_allocate)>(table[kHeader + kAllocate]);
  table[kHeader + kAllocate] = reinterpret_cast<void*>(allocate);
  __atomic_store_n(table_pointer, table + kHeader, __ATOMIC_SEQ_CST);
  return true;
}

}  // namespace

int32_t tmsi_shim_install(tmsi_shim_redirect redirect) {
  if (torch_allocate) return 1;
  for (size_t i = 0; i < kStateMakerCount; ++i) {
    torch_state_makers[i] = reinterpret_cast<StateMaker>(find("libtorch_cuda.so", kStateMakers[i]));
    if (torch_state_makers[i] && redirect(kStateMakers[i], reinterpret_cast<void*>(kWrappers[i]))) {
      return 0;
    }
  }
  return wrap_allocator();
}

void tmsi_shim_listen(tmsi_shim_listener listen, int32_t all_threads) {
  __atomic_store_n(&listener, listen, __ATOMIC_SEQ_CST);
  __atomic_store_n(&watch_all_threads, all_threads, __ATOMIC_SEQ_CST);
}

int32_t tmsi_shim_retry(void* allocation) {
  FailedAllocation& failed = *static_cast<FailedAllocation*>(allocation);
  try {
    allocate_in_pools(failed.result, failed.allocator, failed.size);
    failed.served = true;
  } catch (...) {  // nothing may unwind through Python, and the last try raises it again
  }
  return failed.served;
}

uint64_t tmsi_shim_calls(void) { return self.calls; }

void tmsi_shim_up_to_date(int32_t has_pools) {
  self.watched = has_pools;
  self.epoch = load(epoch);
}

int32_t tmsi_shim_hold(void) {
  __atomic_add_fetch(&epoch, 1, __ATOMIC_SEQ_CST);
  for (int waited_ms = 0; load(allocating) > self.allocating; ++waited_ms) {
    if (waited_ms == 5000) return 0;
    usleep(1000);
  }
  return 1;
}
