// How much host memory this process may still take.
#pragma once

#include <cstdint>
#include <string>

namespace tmsi {

// The least that the system or any enclosing cgroup (v1 or v2) has left. Page cache counts as free.
// `root` is a prefix for the paths in /proc and /sys, for tests.
uint64_t host_available_bytes(const std::string& root = "");

// Throws TMSI_BACKUP_FAILED unless `bytes` fit with room to spare, to stay clear of the OOM killer.
void require_host_memory(uint64_t bytes);

}  // namespace tmsi
