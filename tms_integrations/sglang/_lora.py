"""Serves the adapter that `Rollout` pushes, through SGLang's own LoRA manager.

The front end's list of adapters does not know it, so that list cannot evict it. SGLang's LoRA
buffers lie outside the tags, so it lasts through any release. The prefix cache has the adapter's
name in its keys, so nothing that was cached under an earlier adapter is used.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.lora.utils import get_normalized_target_modules

from tms_integrations._engines.wording import some_of
from tms_integrations.sglang._requests import prompts_in

_Tensors = Mapping[str, torch.Tensor]

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_IN_LAYER = re.compile(r"\blayers\.(\d+)\.(.*)")


def served_targets(manager: Any) -> list[str]:
    """The checkpoint's names for the layers that can have an adapter."""
    return sorted(part for name in manager.target_modules for part in _FUSED.get(name, [name]))


class PushedAdapter:
    """Made at the first push. From then on, it sees each request before SGLang's dispatcher."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.tp_worker.model_runner.lora_manager
        self._current: Any = None
        self._dispatch: Callable[[Any], Any] = scheduler._request_dispatcher
        scheduler._request_dispatcher = self._dispatch_with_adapter

    def replace(self, name: str, config: dict[str, Any], tensors: _Tensors) -> None:
        """If this raises, the earlier adapter is still being served."""
        self._require_idle()
        if unused := self._unused(tensors):
            raise ValueError(
                f"SGLang has no LoRA layer for {some_of(unused)}. Compare the adapter with "
                "--lora-target-modules"
            )
        # With attention data parallelism, SGLang takes only pinned adapters.
        pinned = getattr(self._manager, "attn_dp_enabled", False)
        new = LoRARef(lora_id=name, lora_name=name, lora_path=name, pinned=pinned)
        _check(self._manager.load_lora_adapter_from_tensors(new, self._filled(tensors), config))
        try:
            self._manager.fetch_new_loras({name})  # In a request, a wrong shape would end SGLang.
        except Exception:
            self._manager.unload_lora_adapter(new)
            raise
        self._switch_to(new)

    def remove(self) -> None:
        self._require_idle()
        self._switch_to(None)

    def _switch_to(self, new: Any) -> None:
        old, self._current = self._current, new
        if old is not None:
            _check(self._manager.unload_lora_adapter(old))

    def _require_idle(self) -> None:
        if not self._scheduler.is_fully_idle():
            raise RuntimeError("requests are still running or queued, and may use the old adapter")

    def _dispatch_with_adapter(self, message: Any) -> Any:
        if self._current is not None:
            for request in prompts_in(message):
                if request.lora_id is None:
                    request.lora_id = self._current.lora_id
        return self._dispatch(message)

    def _unused(self, tensors: _Tensors) -> list[str]:
        """The names that SGLang would pass over, or take for another tensor's."""
        unused, taken = [], set()
        for name in tensors:
            match = _IN_LAYER.search(name)
            place = match[0] if match else name
            if place in taken or not self._has_layer_for(name):
                unused.append(name)
            taken.add(place)
        return unused

    def _has_layer_for(self, name: str) -> bool:
        module = name.partition(".lora_")[0]
        (target,) = get_normalized_target_modules([module])
        if target not in self._manager.target_modules:
            return False
        match, layers = _IN_LAYER.search(module), self._manager.lora_modules
        if match is None:
            return target in ("embed_tokens", "lm_head")
        if int(match[1]) >= len(layers):
            return False
        wrapped = layers[int(match[1])]
        if not wrapped and self._scheduler.pp_group.world_size > 1:
            return True  # Another pipeline stage has this layer.
        # All the experts of a layer are one module.
        return any(one.endswith("experts" if ".experts." in module else target) for one in wrapped)

    def _filled(self, tensors: _Tensors) -> dict[str, torch.Tensor]:
        """Adds zeros for the missing parts of fused layers, which SGLang does only for some."""
        filled = dict(tensors)
        for name, tensor in tensors.items():
            *parent, part, half, _ = name.split(".")
            parts = next((parts for parts in _FUSED.values() if part in parts), ())
            if part == "up_proj" and part in self._manager.target_modules:
                continue  # This model has no gate.
            for other in parts:
                other_name = ".".join([*parent, other, half, "weight"])
                if other_name not in filled:
                    rows = self._attention_rows(other) if half == "lora_B" else None
                    filled[other_name] = tensor.new_zeros(rows or len(tensor), tensor.shape[1])
        return filled

    def _attention_rows(self, part: str) -> int | None:
        if part not in _FUSED["qkv_proj"]:
            return None
        config = self._manager.base_hf_config
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return int(head_size * (heads if part == "q_proj" else config.num_key_value_heads))


def _check(result: Any) -> None:
    if not result.success:
        raise RuntimeError(result.error_message)
