"""Which suites and contenders exist, and how a selection of them is dealt out to processes."""

from collections.abc import Collection
from dataclasses import dataclass

CONTENDERS = {
    "ours": "tms-integrations",
    "raw": "raw copy",
    "upstream": "torch_memory_saver",
    "upstream-retain": "torch_memory_saver, retention",
    "vllm": "vLLM's allocator",
}
PEERS = ("upstream", "upstream-retain", "vllm")

GB = 10**9
SCALE_CASES = ("1.6 GB", "16 GB", "64 GB", "4,000 tensors", "40,000 tensors")


@dataclass(frozen=True)
class Suite:
    title: str
    contenders: tuple[str, ...]
    # Suites that time nothing cold follow "weights" in its process, which saves a start-up each.
    shares_process: bool = False
    cases: tuple[str, ...] = ("",)
    runs_torch_kernels: bool = True


SUITES = {
    "weights": Suite(
        "8B-shaped bf16 weights, kept on the host", ("ours", "raw", *PEERS), shares_process=True
    ),
    "discard": Suite(
        "A 40 GiB KV cache, discarded", ("ours", "upstream", "vllm"), shares_process=True
    ),
    "small": Suite(
        "4,000 tensors of 1 MiB, discarded", ("ours", "upstream", "vllm"), shares_process=True
    ),
    "replay": Suite("Launching a one-kernel CUDA graph", ("ours",), shares_process=True),
    "allocation": Suite("Making a tensor", ("ours",), shares_process=True),
    "prepared": Suite("The same weights after prepare()", ("ours",)),
    "incompressible": Suite("As many random bytes as the weights", ("ours",)),
    "trainer": Suite("A whole-process trainer, through upstream's API", ("ours", "upstream")),
    # Ours goes first: on a thin-provisioned disk the first writer pays for the blocks.
    "disk": Suite("8 GB of random bytes, kept on disk", ("ours", "raw", "upstream")),
    "scale": Suite("bf16 weights by size and by count", ("ours",), cases=SCALE_CASES),
    "trained": Suite("A trained model's weights", ("ours",), runs_torch_kernels=False),
}
# "trained" downloads a model, so it runs only when it is named.
DEFAULT_SUITES = tuple(name for name in SUITES if name != "trained")


@dataclass(frozen=True)
class Options:
    """What every suite is told."""

    repeats: int = 3
    shrink: int = 1
    folder: str = ""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Job:
    """One process: a contender, and the suites that it runs in turn."""

    contender: str
    suites: tuple[str, ...]
    case: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.contender}:", ", ".join(self.suites), self.case)))


def jobs(suites: Collection[str], contenders: Collection[str]) -> list[Job]:
    """The processes for a selection, in the order in which they are timed."""
    chosen = {name: suite for name, suite in SUITES.items() if name in suites}
    result = []
    for contender in CONTENDERS:
        shared = tuple(
            name
            for name, suite in chosen.items()
            if suite.shares_process and contender in suite.contenders
        )
        if shared and contender in contenders:
            result.append(Job(contender, shared))
    for name, suite in chosen.items():
        if not suite.shares_process:
            result += [
                Job(contender, (name,), case)
                for contender in suite.contenders
                if contender in contenders
                for case in suite.cases
            ]
    return result
