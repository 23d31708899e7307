"""How an engine was started, and what it therefore can do."""

from typing import Any, NamedTuple

from tms_integrations._engines.client.protocol import Traits
from tms_integrations.vllm._releases import OLDEST, Features

NEEDS_PLUGIN = (
    "Install tms-integrations in vLLM's environment, and start vLLM with --enable-memory-saver"
)


class Setup(NamedTuple):
    """vLLM numbers its workers over all data-parallel replicas. A client may drive only some."""

    version: str | None
    ranks: int
    first_rank: int = 0
    data_parallel: bool = False
    sleep_mode: bool = True
    transfer_backends: tuple[str, ...] = ("ipc", "nccl")  # both if the engine does not tell
    takes_handles: bool = True
    load_format: str = "auto"
    gpus: tuple[str, ...] = ()  # Only the plugin tells them.
    lora: tuple[dict[str, Any], ...] = ()  # each worker's limits, if LoRA is on; likewise

    def traits(self) -> Traits:
        from tms_integrations.vllm._client.sender import NcclSender

        too_old = None
        if not Features.of(self.version).supported:
            oldest = ".".join(map(str, OLDEST))
            too_old = f"this is vLLM {self.version}, and Rollout needs {oldest} or later"
        return Traits(
            ranks=self.ranks,
            gpus=self.gpus,
            handle_per_tensor=True,
            verifies=bool(self.gpus),
            release_obstacle=too_old or self._release_obstacle(),
            ipc_obstacle=too_old or self._ipc_obstacle(),
            nccl_obstacle=too_old or self._nccl_obstacle(),
            disk_obstacle=too_old or self._disk_obstacle(),
            sender=NcclSender,
            adapter_obstacle=too_old or self._adapter_obstacle(),
            max_adapter_rank=min((one["max_rank"] for one in self.lora), default=0),
            adapter_targets=frozenset(name for one in self.lora for name in one["targets"]),
        )

    def _release_obstacle(self) -> str | None:
        if not self.sleep_mode:
            return "vLLM frees no memory unless it is started with --enable-memory-saver"
        return None

    def _adapter_obstacle(self) -> str | None:
        if not self.gpus:
            return f"vLLM takes an adapter only through the plugin. {NEEDS_PLUGIN}"
        if not self.lora:
            return "vLLM takes no adapter unless it is started with --enable-lora"
        lacks = ", ".join(self.lora[0].get("lacks", ()))
        return f"vLLM {self.version} has no {lacks}, which adapters need" if lacks else None

    def _ipc_obstacle(self) -> str | None:
        needs = []
        if "ipc" not in self.transfer_backends:
            needs.append(_backend_option("ipc"))
        if not self.takes_handles:
            needs.append("VLLM_ALLOW_INSECURE_SERIALIZATION=1")
        if needs:
            return f"to take weights over CUDA IPC, vLLM needs {' and '.join(needs)}"
        features = Features.of(self.version)
        finds_its_handles = features.takes_handles_by_replica or (
            features.takes_handles_by_rank and not self.data_parallel
        )
        if self.ranks > 1 and not (finds_its_handles or self.gpus):
            return (
                f"vLLM {self.version} cannot give each of its workers its own CUDA IPC handles "
                f"without the plugin. {NEEDS_PLUGIN}"
            )
        return None

    def _nccl_obstacle(self) -> str | None:
        if "nccl" not in self.transfer_backends:
            return f"to take weights over NCCL, vLLM needs {_backend_option('nccl')}"
        if self.first_rank and not self.gpus:
            return (
                "only some of vLLM's workers are behind this engine, and they cannot form an "
                f"NCCL group of their own without the plugin. {NEEDS_PLUGIN}"
            )
        return None

    def _disk_obstacle(self) -> str | None:
        if self.load_format == "dummy":
            return "vLLM reads no checkpoint after a start with --load-format dummy"
        return None


def _backend_option(backend: str) -> str:
    return f"""--weight-transfer-config '{{"backend": "{backend}"}}'"""
