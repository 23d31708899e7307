#include "support/host_limits.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace tmsi {
namespace {

uint64_t minus(uint64_t a, uint64_t b) { return a - std::min(a, b); }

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

// Reads a list such as "0-2,5".
Nodes nodes_after(const std::string& text, const std::string& label) {
  Nodes nodes;
  const size_t at = text.find("\n" + label);
  if (at == std::string::npos) return nodes;
  const char* next = text.c_str() + at + 1 + label.size();
  for (char* end = nullptr; !end || *end == ','; next = end + 1) {
    const size_t first = std::strtoul(next, &end, 10);
    if (end == next) break;
    const size_t last = *end == '-' ? std::strtoul(end + 1, &end, 10) : first;
    for (size_t node = first; node <= last && node < kMaxNodes; ++node) nodes.set(node);
  }
  return nodes;
}

// A memory's size, and how much of it is free or could be freed.
struct Room {
  uint64_t total;
  uint64_t left;
};

// Each line of a NUMA node's meminfo starts with a prefix.
Room read_meminfo(const std::string& text, const std::string& prefix) {
  const auto bytes = [&](const char* key) {
    return number_after(text, prefix + key).value_or(0) * 1024;
  };
  return {bytes("MemTotal:"), bytes("MemFree:") + bytes("Active(file):") +
                                  bytes("Inactive(file):") + bytes("SReclaimable:")};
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
// With resource isolation, Ray's threshold is this file of the workers' cgroup.
constexpr CgroupFiles kRayCgroup = {"\n0::", "/sys/fs/cgroup", "/memory.high", "/memory.current",
                                    ""};

std::optional<Room> read_cgroup(const std::string& folder, const CgroupFiles& files) {
  const auto limit = number_after(read_file(folder + files.limit), "");
  if (!limit || *limit >> 60) return std::nullopt;  // v1 writes "no limit" as a number near 2^63
  uint64_t used = number_after(read_file(folder + files.usage), "").value_or(0);
  const std::string stat = read_file(folder + "/memory.stat");
  for (const char* cache : {"active_file ", "inactive_file "}) {
    used = minus(used, number_after(stat, files.stat_prefix + std::string(cache)).value_or(0));
  }
  return Room{*limit, minus(*limit, used)};
}

void add_cgroups(const std::string& root, const CgroupFiles& files,
                 std::vector<HostLimit>& limits) {
  const std::string memberships = read_file(root + "/proc/self/cgroup");
  const std::string marker = files.marker;
  size_t at = memberships.find(marker);
  if (at == std::string::npos) return;
  at += marker.size();
  // Any ancestor can set a limit, and a container may see only the top one, so each is tried.
  std::string path = memberships.substr(at, memberships.find('\n', at) - at);
  if (path == "/") path.clear();
  for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
    path.resize(end);
    if (const auto room = read_cgroup(root + files.mount + path, files)) {
      limits.push_back(
          {room->left, "under the cgroup limit " + (files.mount + path) + files.limit});
    }
  }
}

// Nodes have no MemAvailable. So each is taken to bear its share of what the kernel keeps back,
// which is `kept_back.left` of `kept_back.total` bytes.
void add_numa_nodes(const std::string& root, Nodes bound, Room kept_back,
                    std::vector<HostLimit>& limits) {
  const std::string folder = root + "/sys/devices/system/node/";
  const Nodes present = nodes_after(read_file(folder + "has_memory"), "");
  const Nodes cpuset = nodes_after(read_file(root + "/proc/self/status"), "Mems_allowed_list:");
  const Nodes usable = present & bound & (cpuset.any() ? cpuset : present);
  if (usable == present || usable.none()) return;
  Room all{};
  std::string names;
  for (size_t node = 0; node < kMaxNodes; ++node) {
    if (!usable[node]) continue;
    const std::string name = std::to_string(node);
    const Room one =
        read_meminfo(read_file(folder + "node" + name + "/meminfo"), "Node " + name + " ");
    all = {all.total + one.total, all.left + one.left};
    names += (names.empty() ? "" : ",") + name;
  }
  if (all.total == 0) return;  // the files cannot be read
  const double share =
      static_cast<double>(all.total) / static_cast<double>(std::max(all.total, kept_back.total));
  limits.push_back(
      {minus(all.left, static_cast<uint64_t>(share * static_cast<double>(kept_back.left))),
       "on the NUMA nodes that this process is bound to (" + names + ")"});
}

// Ray watches the system's memory, or its container's if that is smaller.
void add_ray(const std::string& root, RayThreshold ray, Room watched,
             std::vector<HostLimit>& limits) {
  add_cgroups(root, kRayCgroup, limits);
  for (const CgroupFiles& files : kCgroups) {
    const auto top = read_cgroup(root + files.mount, files);
    if (top && top->total <= watched.total) watched = *top;
  }
  const auto allowed = static_cast<uint64_t>(ray.share * static_cast<double>(watched.total));
  const uint64_t kept_free = std::min(minus(watched.total, allowed), ray.min_free);
  limits.push_back({minus(watched.left, kept_free),
                    "below the threshold at which Ray kills (RAY_memory_usage_threshold)"});
}

std::optional<double> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  std::istringstream stream(text ? text : "");
  stream.imbue(std::locale::classic());
  double value = 0;
  return stream >> value ? std::optional(value) : std::nullopt;
}

// Read as the library is loaded, because getenv is not safe while another thread sets a variable.
const std::optional<RayThreshold> ray_at_start = read_ray_threshold();

}  // namespace

std::optional<RayThreshold> read_ray_threshold() {
  if (!std::getenv("RAY_RAYLET_PID") || number_in("RAY_memory_monitor_refresh_ms") == 0.0) {
    return std::nullopt;
  }
  RayThreshold ray;
  ray.share = std::clamp(number_in("RAY_memory_usage_threshold").value_or(ray.share), 0.0, 1.0);
  const double min_free = number_in("RAY_min_memory_free_bytes").value_or(-1);
  if (min_free >= 0 && min_free < 0x1p63) ray.min_free = static_cast<uint64_t>(min_free);
  return ray;
}

std::vector<HostLimit> host_limits() { return host_limits("", bound_nodes(), ray_at_start); }

std::vector<HostLimit> host_limits(const std::string& root, Nodes bound,
                                   std::optional<RayThreshold> ray) {
  const std::string meminfo = read_file(root + "/proc/meminfo");
  const Room system = read_meminfo(meminfo, "");
  const auto kib = number_after(meminfo, "MemAvailable:");
  const uint64_t available = kib ? *kib * 1024 : UINT64_MAX;
  std::vector<HostLimit> limits = {{available, "in the system"}};
  for (const CgroupFiles& files : kCgroups) add_cgroups(root, files, limits);
  add_numa_nodes(root, bound, {system.total, minus(system.left, available)}, limits);
  if (ray) add_ray(root, *ray, {system.total, available}, limits);
  return limits;
}

HostLimit tightest(const std::vector<HostLimit>& limits) {
  return *std::min_element(limits.begin(), limits.end(),
                           [](const auto& a, const auto& b) { return a.left < b.left; });
}

}  // namespace tmsi
