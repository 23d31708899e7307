"""A Hugging Face causal language model with a KV cache at fixed addresses."""

import inspect
from pathlib import Path
from typing import Any

import torch

from tms_integrations.cli._demo._model import CONTEXT

_QUESTION = "What is the capital of France?"


class HuggingFaceModel:
    def __init__(self, name: str) -> None:
        if not name.strip():
            raise ValueError("--model needs the name or the folder of a model")
        try:
            import transformers
        except ImportError as error:
            raise ImportError(
                f"--model needs transformers ({error}): pip install 'transformers>=5'"
            ) from error

        self.name = name
        source = str(Path(name).expanduser()) if name.startswith("~") else name
        # Half precision is slow on most CPUs.
        dtype = "auto" if torch.cuda.is_available() else torch.float32
        try:
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=dtype, trust_remote_code=False
            )
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load {name!r} as a causal language model: {error}") from error
        self.module: torch.nn.Module = self._model.eval()
        self.prompt = self._encode(_QUESTION)
        self.stop_token: int | None = self._tokenizer.eos_token_id
        # Transformers has renamed this argument, and the output's field with it.
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._sample = self._sample_cache()
        self._cache: Any = None

    def _encode(self, question: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return list(self._tokenizer.encode(f"Question: {question}\nAnswer:"))
        text = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    @torch.no_grad()
    def _sample_cache(self) -> list[Any]:
        """Let the model fill a cache of its own choice, which shows each layer's shapes."""
        output = self._model(input_ids=torch.tensor([self.prompt[:1]]), use_cache=True)
        layers = getattr(getattr(output, self._cache_name, None), "layers", [])
        if not layers or any(getattr(layer, "keys", None) is None for layer in layers):
            raise ValueError(f"the demo needs a KV cache in every layer, which {self.name!r} lacks")
        return list(layers)

    def allocate_cache(self, device: torch.device) -> None:
        from transformers.cache_utils import Cache, StaticLayer

        # Not StaticCache: its sliding-window layers count in Python, which a graph cannot replay.
        layers: list[Any] = [StaticLayer(max_cache_len=CONTEXT) for _ in self._sample]
        for layer, like in zip(layers, self._sample, strict=True):
            layer.lazy_initialization(like.keys.to(device), like.values.to(device))
        self._cache = Cache(layers=layers)

    def cache(self) -> list[torch.Tensor]:
        fields = [field for layer in self._cache.layers for field in vars(layer).values()]
        return [field for field in fields if isinstance(field, torch.Tensor)]

    def logits(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        dtype = self._model.dtype
        hidden = torch.arange(CONTEXT, device=position.device) > position
        mask = hidden.to(dtype) * torch.finfo(dtype).min
        output = self._model(
            input_ids=token.view(1, 1),
            position_ids=position.view(1, 1),
            attention_mask=mask.view(1, 1, 1, CONTEXT),
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        scores: torch.Tensor = output.logits[0, -1]
        return scores

    def render(self, tokens: list[int]) -> str:
        return repr(self._tokenizer.decode(tokens, skip_special_tokens=True))
