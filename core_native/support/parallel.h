// Short-lived worker threads. None outlives a call, so a fork between calls is safe.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace tmsi {

// For work that is bound by the CPU. Page faults stop scaling at about a dozen threads.
inline size_t cpu_workers() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 12;
  return static_cast<size_t>(std::clamp(cores, 1, 12));
}

// Calls work(item, worker) for each item below `count`, started in order; the caller is worker 0.
// After an exception no more items are started, and it is thrown again once all workers are done.
template <typename Work>
void parallel_for(size_t count, size_t workers, const Work& work) {
  std::atomic<size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto run = [&](size_t worker) {
    try {
      for (size_t item; !failed && (item = next++) < count;) work(item, worker);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::thread> threads;
  try {
    for (size_t worker = 1; worker < std::min(workers, count); ++worker) {
      threads.emplace_back(run, worker);
    }
  } catch (const std::exception&) {
    // The threads that did start share the work.
  }
  run(0);
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tmsi
