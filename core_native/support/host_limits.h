// How much host memory this process may still take, before the kernel or Ray would kill something.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/numa.h"

namespace tmsi {

struct HostLimit {
  uint64_t left;      // page cache counts as free
  std::string place;  // completes "so many bytes are left ..."
};

// Ray kills workers once more than `share` of the memory is used, and less than `min_free` is free.
struct RayThreshold {
  double share = 0.95;
  uint64_t min_free = UINT64_MAX;
};

// What the environment says of it. Nothing outside Ray's workers, or if its monitor is off.
std::optional<RayThreshold> read_ray_threshold();

// The system's limit, and then any of a cgroup (v1 or v2), of a NUMA binding or cpuset, and of Ray.
std::vector<HostLimit> host_limits();
// The same for tests, with `root` before each path in /proc and /sys.
std::vector<HostLimit> host_limits(const std::string& root, Nodes bound,
                                   std::optional<RayThreshold> ray);

HostLimit tightest(const std::vector<HostLimit>& limits);

}  // namespace tmsi
