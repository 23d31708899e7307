#include "support/host_limits.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "support/error.h"
#include "support/sizes.h"

namespace tmsi {
namespace {

constexpr uint64_t kSpare = 256 * kMiB;

// Puts a newline before the text, so that every line follows one. A missing file reads as empty.
std::string read_file(const std::string& path) {
  char buffer[8192] = "\n";
  size_t size = 1;
  if (FILE* file = std::fopen(path.c_str(), "re")) {
    size += std::fread(buffer + 1, 1, sizeof buffer - 1, file);
    std::fclose(file);
  }
  return {buffer, size};
}

std::optional<uint64_t> number_after(const std::string& text, const std::string& label) {
  const size_t at = text.find("\n" + label);
  if (at == std::string::npos) return std::nullopt;
  const char* start = text.c_str() + at + 1 + label.size();
  char* end = nullptr;
  const uint64_t value = std::strtoull(start, &end, 10);
  return end == start ? std::nullopt : std::optional(value);
}

struct CgroupFiles {
  const char* marker;  // what precedes our path in /proc/self/cgroup
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr CgroupFiles kCgroups[] = {
    {"\n0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", ""},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "total_"},
};

uint64_t left_in_cgroup(const std::string& folder, const CgroupFiles& files) {
  const auto limit = number_after(read_file(folder + files.limit), "");
  if (!limit) return UINT64_MAX;
  uint64_t used = number_after(read_file(folder + files.usage), "").value_or(0);
  const std::string stat = read_file(folder + "/memory.stat");
  for (const char* cache : {"active_file ", "inactive_file "}) {
    used -= std::min(used, number_after(stat, files.stat_prefix + std::string(cache)).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

uint64_t host_available_bytes(const std::string& root) {
  const auto kib = number_after(read_file(root + "/proc/meminfo"), "MemAvailable:");
  uint64_t available = kib ? *kib * 1024 : UINT64_MAX;
  const std::string memberships = read_file(root + "/proc/self/cgroup");
  for (const CgroupFiles& files : kCgroups) {
    const std::string marker = files.marker;
    size_t at = memberships.find(marker);
    if (at == std::string::npos) continue;
    at += marker.size();
    // Any ancestor can set a limit, and a container may see only the top one, so each is tried.
    std::string path = memberships.substr(at, memberships.find('\n', at) - at);
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      available = std::min(available, left_in_cgroup(root + files.mount + path, files));
    }
  }
  return available;
}

void require_host_memory(uint64_t bytes) {
  if (bytes == 0) return;
  const uint64_t available = host_available_bytes();
  if (bytes + kSpare <= available) return;
  throw Error(TMSI_BACKUP_FAILED,
              "the backup needs " + describe_bytes(bytes) +
                  " more of host memory, and the system or the cgroup has only " +
                  describe_bytes(available) +
                  " left. Set TMS_HOST_LIMIT to spill to disk, and "
                  "TMS_DISK_BACKUP_DIR to a folder on a real disk");
}

}  // namespace tmsi
