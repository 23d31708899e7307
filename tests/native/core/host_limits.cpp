// Reading the system's and the cgroups' memory limits, from files laid out as the kernel does.
#include "support/host_limits.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "harness.h"

namespace {

uint64_t available_with(const std::map<std::string, std::string>& files) {
  const std::string root = std::string(default_options().folder) + "/root";
  std::filesystem::remove_all(root);
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }
  return tmsi::host_available_bytes(root);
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
