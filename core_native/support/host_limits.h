// How much host memory this process may still take.
#pragma once

#include <cstdint>
#include <string>

namespace tmsi {

// The least of what the system and each enclosing cgroup (v1 or v2) have left. Page cache counts as
// free. `root` is put before the paths in /proc and /sys.
uint64_t host_available_bytes(const std::string& root = "");

// Throws TMSI_BACKUP unless `bytes` fit with room to spare, so that the OOM killer has no cause.
void require_host_memory(uint64_t bytes);

}  // namespace tmsi
