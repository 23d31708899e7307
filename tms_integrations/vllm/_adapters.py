"""Gives a pushed adapter to a worker's own LoRA manager."""

import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm.lora import request as lora_requests

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin import adapters, patching
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.vllm import _targets
from tms_integrations.vllm._core import pushed_adapter
from tms_integrations.vllm._releases import Features


class _Pushed(NamedTuple):
    name: str
    config: dict[str, Any]  # peft's
    tensors: dict[str, torch.Tensor]


class AdapterSlot:
    """It keeps the tensors on the host, because vLLM loads an evicted adapter again at its use."""

    def __init__(self, worker: Any, state: WeightState, features: Features) -> None:
        self._worker = worker
        self._state = state
        self._features = features
        self._current: _Pushed | None = None
        self._previous: _Pushed | None = None

    @functools.cached_property
    def limits(self) -> dict[str, Any] | None:
        """Which adapters the worker can serve, or None if LoRA is off."""
        manager = getattr(self._worker.model_runner, "lora_manager", None)
        if manager is None:
            return None
        if missing := patching.missing_targets([*_targets.LORA, *_targets.WITH_ADAPTER]):
            return {"max_rank": 0, "targets": [], "lacks": missing}
        layers = manager._adapter_manager
        names = (part for one in layers.modules for part in layers.packed_modules.get(one, [one]))
        targets = sorted({name.rpartition(".")[2] for name in names})
        return {"max_rank": manager.lora_config.max_lora_rank, "targets": targets}

    def replace(self, adapter: Mapping[str, Any] | None, rank: int) -> list[str]:
        """Returns the layers of `adapter` that this worker does not have."""
        self._previous, wanted = self._current, None
        if adapter:
            tensors = adapters.read(adapter["source"], rank)
            wanted = _Pushed(adapter["name"], adapter["config"], tensors)
        if self.limits is None:
            raise MemorySaverError("vLLM takes no adapter unless it is started with --enable-lora")
        return self._put(wanted)

    def undo(self) -> None:
        """Go back to the adapter from before the last `replace`, whether that failed or not."""
        if self._current is not self._previous:
            self._put(self._previous)

    def _put(self, pushed: _Pushed | None) -> list[str]:
        with self._state.replacing_adapter(pushed.name if pushed else None):
            self._manager.remove_adapter(pushed_adapter().lora_int_id)
            self._current = pushed
            return self._load_into_slots() if pushed else []

    @functools.cached_property
    def _manager(self) -> Any:
        manager = self._worker.model_runner.lora_manager
        manager._load_adapter = patching.wrapper(manager, "_load_adapter", self._load)
        return manager

    def _load_into_slots(self) -> list[str]:
        self._manager.add_adapter(pushed_adapter())
        torch.cuda.synchronize()
        layers = self._manager._adapter_manager
        layers._last_mapping = None  # Or an older release would read the adapter's former slot.
        loaded = layers.get_adapter(pushed_adapter().lora_int_id)
        used = {id(layers._get_lora_layer_weights(loaded, name)) for name in layers.modules}
        return [name for name, weights in loaded.loras.items() if id(weights) not in used]

    def _load(self, original: Callable[[Any], Any], request: Any) -> Any:
        if request.lora_int_id != pushed_adapter().lora_int_id or self._current is None:
            return original(request)
        _, config, tensors = self._current
        identity = request.lora_name, request.lora_int_id
        if self._features.loads_adapter_from_tensors:
            contents = {"_peft_config": config, "_lora_tensors": tensors}
            return original(
                lora_requests._TensorLoRARequest(*identity, request.lora_path, **contents)
            )

        from safetensors.torch import save_file

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "adapter_config.json").write_text(json.dumps(config))
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
            save_file(copies, Path(folder, "adapter_model.safetensors"))
            return original(lora_requests.LoRARequest(*identity, folder))
