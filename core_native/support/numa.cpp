#include "support/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace tmsi {
namespace {

// Older kernel headers lack these two.
constexpr long kSetHomeNode = 450;  // set_mempolicy_home_node, from Linux 5.17
constexpr long kBalancingFlag = 1 << 13;

constexpr size_t kWordBits = 64;

struct Policy {
  bool has(size_t node) const { return mask[node / kWordBits] >> node % kWordBits & 1; }
  bool binds() const { return (mode & ~(MPOL_F_STATIC_NODES | kBalancingFlag)) == MPOL_BIND; }
  bool apply(char* data, size_t size) const {
    return syscall(SYS_mbind, data, size, long{mode}, mask, kMaxNodes, 0L) == 0;
  }

  int mode = MPOL_DEFAULT;
  unsigned long mask[kMaxNodes / kWordBits] = {};
};

// Where the call is refused, as in most containers, no policy can have been set either.
Policy thread_policy() {
  Policy policy;
  syscall(SYS_get_mempolicy, &policy.mode, policy.mask, kMaxNodes, nullptr, 0L);
  return policy;
}

}  // namespace

Nodes bound_nodes() {
  const Policy policy = thread_policy();
  Nodes nodes;
  for (size_t node = 0; node < kMaxNodes; ++node) nodes[node] = !policy.binds() || policy.has(node);
  return nodes;
}

void prefer_node(char* data, size_t size, int node) {
  const auto index = static_cast<size_t>(node);
  if (index >= kMaxNodes) return;
  const Policy policy = thread_policy();
  if (policy.mode == MPOL_DEFAULT || policy.mode == MPOL_LOCAL) {
    Policy preferred = {MPOL_PREFERRED};
    preferred.mask[index / kWordBits] = 1UL << index % kWordBits;
    preferred.apply(data, size);
  } else if (policy.binds() && policy.has(index) && policy.apply(data, size)) {
    // A range's policy replaces the thread's, so MPOL_PREFERRED would spill past the binding.
    syscall(kSetHomeNode, data, size, index, 0L);
  }
}

}  // namespace tmsi
