"""The parts of `sglang.client`. They run outside the schedulers."""
