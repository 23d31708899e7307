// An operator new for the core that fails once. Python cannot throw the exception that it takes.
#include <atomic>
#include <new>

namespace {

std::atomic<long> countdown{0};

}  // namespace

// Returns how many calls the previous count still had to go.
extern "C" long fail_in(long calls) { return countdown.exchange(calls); }

extern "C" void* failing_new(std::size_t size) {
  if (--countdown == 0) throw std::bad_alloc();
  return ::operator new(size);
}
