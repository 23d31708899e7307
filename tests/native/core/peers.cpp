// Access for a second GPU, whose context is made by some other library than torch.
#include <cuda.h>

#include "harness.h"

namespace {

void use_gpu_1() {
  CUcontext context;
  CHECK(cuDevicePrimaryCtxRetain(&context, 1) == CUDA_SUCCESS);
}

}  // namespace

TEST(a_peer_in_use_gets_access_at_the_next_mapping_even_after_a_failure) {
  const int32_t tag = new_tag();
  const Segment active(new_tag(), TMSI_KIND_HOST, 0, kChunk),
      paused(tag, TMSI_KIND_HOST, 0, kChunk);
  OK(pause_tag(tag));
  CHECK(fake_cuda_access(active.address()) == 0b01 && fake_cuda_counter("contexts") == 1);
  use_gpu_1();
  fake_cuda_fail("cuMemSetAccess", 1, 1, CUDA_ERROR_UNKNOWN);
  CHECK(resume_tag(tag) == TMSI_DRIVER);
  OK(resume_tag(tag));
  CHECK(fake_cuda_access(active.address()) == 0b11 && fake_cuda_access(paused.address()) == 0b11);
  CHECK(paused.intact());
}

TEST(memory_that_the_driver_refuses_to_a_peer_still_serves_its_own_gpu) {
  const Segment earlier(new_tag(), TMSI_KIND_HOST, 0, kChunk);
  use_gpu_1();
  fake_cuda_fail("cuMemSetAccess", 1, 2, CUDA_ERROR_TOO_MANY_PEERS);
  const Segment later(new_tag(), TMSI_KIND_HOST, 0, kChunk);
  CHECK(fake_cuda_access(earlier.address()) == 0b01 && fake_cuda_access(later.address()) == 0b01);
  int32_t is_warning = 0;
  CHECK(tmsi_next_note(&is_warning) && is_warning);
}
