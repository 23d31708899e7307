"""The parts of `vllm.client`. They run outside the workers."""
