// Routes torch's CPU allocations into regions.
#pragma once

#include <cstdint>

namespace tmsi {

// Rewrites torch's links to c10::alloc_cpu and c10::free_cpu. Repeats do nothing.
void hook_cpu_allocator();

// Sets this thread's zone, -1 for none, and returns the one that it had.
int32_t route_cpu(int32_t zone) noexcept;

}  // namespace tmsi
