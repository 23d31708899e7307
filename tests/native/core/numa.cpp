// Where backups lie, as the kernel reports it. The fake's GPU n is nearest to NUMA node n.
#include "support/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "harness.h"

namespace {

using Policy = std::pair<int, unsigned long>;  // a mode, and the first 64 nodes

bool set_policy(int mode, unsigned long nodes) {
  return syscall(SYS_set_mempolicy, long{mode}, &nodes, 64L) == 0;
}

// A range that has no policy of its own shows MPOL_DEFAULT, and follows its thread's.
Policy policy_of_a_backup(int device) {
  const int32_t tag = new_tag();
  const Segment segment(tag, TMSI_KIND_HOST, device, kChunk);
  tmsi_options options = default_options();
  options.pack = 0;
  OK(pause_tag(tag, options));
  void *view = nullptr, *lease = nullptr;
  OK(tmsi_backup_view(segment.address(), kChunk, &view, &lease));
  int mode = -1;
  unsigned long nodes[16] = {};
  CHECK(syscall(SYS_get_mempolicy, &mode, nodes, 1024L, view, long{MPOL_F_ADDR}) == 0);
  tmsi_backup_end_lease(lease);
  OK(resume_tag(tag, options));
  CHECK(segment.intact());
  return {mode, nodes[0]};
}

}  // namespace

TEST(a_backup_prefers_its_gpus_node_where_the_policy_allows) {
  if (!set_policy(MPOL_BIND, 0b01)) return;  // most containers refuse these calls
  CHECK(tmsi::bound_nodes() == 0b01);
  CHECK(policy_of_a_backup(0) == Policy(MPOL_BIND, 0b01));
  CHECK(policy_of_a_backup(1) == Policy(MPOL_DEFAULT, 0));

  CHECK(set_policy(MPOL_INTERLEAVE, 0b01) && tmsi::bound_nodes().all());
  CHECK(policy_of_a_backup(0) == Policy(MPOL_DEFAULT, 0));

  const bool has_node_1 = set_policy(MPOL_BIND, 0b10);
  CHECK(set_policy(MPOL_DEFAULT, 0) && tmsi::bound_nodes().all());
  CHECK(policy_of_a_backup(0) == Policy(MPOL_PREFERRED, 0b01));
  CHECK(policy_of_a_backup(1) == (has_node_1 ? Policy(MPOL_PREFERRED, 0b10) : Policy()));
}
