// Reading the limits on host memory, from files laid out as the kernel does.
#include "support/host_limits.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "harness.h"

namespace {

using Files = std::map<std::string, std::string>;

uint64_t available_with(const Files& files, tmsi::Nodes bound = tmsi::Nodes().set()) {
  const std::string root = std::string(default_options().folder) + "/root";
  std::filesystem::remove_all(root);
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }
  return tightest(tmsi::host_limits(root, bound, tmsi::read_ray_threshold())).left;
}

const std::pair<const std::string, std::string> kMeminfo = {
    "/proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    8000 kB\n"};

}  // namespace

TEST(the_tightest_memory_limit_counts) {
  CHECK(available_with({}) == UINT64_MAX);
  CHECK(available_with({kMeminfo}) == 8000 * 1024);
  CHECK(available_with({kMeminfo,
                        {"/proc/self/cgroup", "0::/pod/job\n"},
                        {"/sys/fs/cgroup/pod/job/memory.max", "max\n"},
                        {"/sys/fs/cgroup/pod/memory.max", "5000\n"},
                        {"/sys/fs/cgroup/pod/memory.current", "4000\n"},
                        {"/sys/fs/cgroup/pod/memory.stat",
                         "anon 3700\ninactive_file 100\nactive_file 200\n"}}) == 1300);
  // In a container, the path is the host's and the mount is the container's own group.
  CHECK(available_with({kMeminfo,
                        {"/proc/self/cgroup", "5:cpu:/docker/x\n4:memory:/docker/x\n"},
                        {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"},
                        {"/sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n"},
                        {"/sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500\n"}}) ==
        3500);
  CHECK(available_with({kMeminfo,
                        {"/proc/self/cgroup", "0::/\n"},
                        {"/sys/fs/cgroup/memory.max", "5000\n"},
                        {"/sys/fs/cgroup/memory.current", "6000\n"}}) == 0);
}

TEST(only_the_numa_nodes_that_may_be_used_count) {
  const std::string nodes = "/sys/devices/system/node/";
  // Of the 6000 kB that are free or cached, the kernel keeps back 600.
  Files files = {{"/proc/meminfo",
                  "MemTotal: 12000 kB\nMemFree: 5000 kB\nMemAvailable: 5400 kB\n"
                  "Inactive(file): 1000 kB\n"},
                 {nodes + "has_memory", "0-1,3\n"},
                 {nodes + "node0/meminfo", "Node 0 MemTotal: 3000 kB\nNode 0 MemFree: 1000 kB\n"},
                 {nodes + "node1/meminfo", "Node 1 MemTotal: 6000 kB\nNode 1 MemFree: 3500 kB\n"},
                 {nodes + "node3/meminfo",
                  "Node 3 MemTotal: 3000 kB\nNode 3 MemFree: 500 kB\n"
                  "Node 3 Inactive(file): 1000 kB\n"}};
  CHECK(available_with(files) == 5400 * 1024);
  CHECK(available_with(files, 0b0001) == 850 * 1024);
  CHECK(available_with(files, 0b1001) == 2200 * 1024);
  files["/proc/self/status"] = "Mems_allowed:\t0e\nMems_allowed_list:\t1-3\n";
  CHECK(available_with(files) == 4550 * 1024);
  CHECK(available_with(files, 0b1001) == 1350 * 1024);
}

TEST(rays_threshold_counts_in_its_workers) {
  Files files = {{"/proc/meminfo", "MemTotal: 10000 kB\nMemAvailable: 8000 kB\n"}};
  clearenv();
  setenv("RAY_memory_usage_threshold", "0.75", 1);
  CHECK(available_with(files) == 8000 * 1024);
  setenv("RAY_RAYLET_PID", "1", 1);
  CHECK(available_with(files) == 5500 * 1024);
  setenv("RAY_min_memory_free_bytes", "1024000", 1);  // Ray kills only when both are crossed
  CHECK(available_with(files) == 7000 * 1024);
  setenv("RAY_min_memory_free_bytes", "-1", 1);
  setenv("RAY_memory_usage_threshold", "most", 1);
  CHECK(available_with(files) == 7500 * 1024);
  files["/sys/fs/cgroup/memory.max"] = "4000\n";
  files["/sys/fs/cgroup/memory.current"] = "1000\n";
  files["/proc/self/cgroup"] = "0::/user\n";
  CHECK(available_with(files) == 2800);
  files["/sys/fs/cgroup/user/memory.high"] = "2000\n";
  CHECK(available_with(files) == 2000);
  setenv("RAY_memory_monitor_refresh_ms", "0", 1);
  CHECK(available_with(files) == 3000);
}
