// The calling thread's NUMA policy, as numactl or libnuma has set it.
#pragma once

#include <bitset>
#include <cstddef>

namespace tmsi {

constexpr size_t kMaxNodes = 1024;
using Nodes = std::bitset<kMaxNodes>;

// The nodes that `numactl --membind` confines it to. Without such a policy, all.
Nodes bound_nodes();

// Has pages that are not yet touched come from `node` for as long as it has room, and then from any
// other that the thread may use. Does nothing if `node` is negative or is not allowed, or if the
// thread's policy prefers or interleaves nodes of its own choice.
void prefer_node(char* data, size_t size, int node);

}  // namespace tmsi
