"""A vLLM worker extension for the tests and the benchmark."""

import torch

# vLLM 0.35 calls this at shutdown, and torch 2.11 has it under another name.
if not hasattr(torch.accelerator, "empty_host_cache"):
    torch.accelerator.empty_host_cache = torch._C._host_emptyCache


class Probe:
    def allocator_module(self):
        return type(_allocator()).__module__

    def sleep_keeping_kv_cache(self):
        """Drops the weights and keeps the rest, as trainers do through the allocator itself."""
        _allocator().sleep(
            offload_tags=("weights", "kv_cache", "runtime", "cudagraph"),
            discardable={p.untyped_storage().data_ptr() for p in self.get_model().parameters()},
        )

    def wake_allocator(self):
        _allocator().wake_up()

    def draft_checksum(self):
        return [p.double().sum().item() for p in self.get_draft_model().parameters()]

    def negate_weights(self):
        """Changes every byte pair, and a second call changes them back."""
        for parameter in self.get_model().parameters():
            parameter.data.neg_()
        torch.cuda.synchronize()


def _allocator():
    from vllm.device_allocator.cumem import CuMemAllocator

    return CuMemAllocator.get_instance()
