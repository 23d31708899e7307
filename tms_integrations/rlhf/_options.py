"""Checks the arguments of `Rollout` and its methods."""

import importlib.util
import math
import numbers
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from tms_integrations._base.units import parse_size
from tms_integrations._engines.client.protocol import TAGS, Tag

# A smaller number of bytes was probably meant as MiB, so it is refused.
_SMALLEST_BUCKET = 4096


@dataclass(frozen=True)
class Options:
    timeout: float
    abort: bool
    bucket_bytes: int
    dtype: torch.dtype | None
    transport: str
    checkpoint_dir: Path | None
    strict: bool

    @classmethod
    def parse(
        cls,
        timeout: float,
        in_flight: str,
        bucket_size: int | str,
        dtype: torch.dtype | None,
        transport: str,
        checkpoint_dir: str | os.PathLike[str] | None,
        strict: bool,
    ) -> "Options":
        if not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf):
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}")
        _check_choice("strict", strict, (True, False))
        _check_choice("in_flight", in_flight, ("wait", "abort"))
        _check_choice("transport", transport, ("auto", "ipc", "nccl", "disk"))
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"dtype is torch.bfloat16, float16, float32 or None, not {dtype!r}")
        bucket_bytes = _bucket_bytes(bucket_size)
        # The engine has a working directory of its own, so the path has to be absolute.
        folder = Path(checkpoint_dir).expanduser().absolute() if checkpoint_dir else None
        if folder:
            if importlib.util.find_spec("safetensors") is None:
                raise ImportError("pushing weights by disk needs: pip install safetensors")
            folder.mkdir(parents=True, exist_ok=True)
        elif transport == "disk":
            raise ValueError("transport='disk' needs a checkpoint_dir")
        seconds = min(float(timeout), threading.TIMEOUT_MAX / 2)
        return cls(seconds, in_flight == "abort", bucket_bytes, dtype, transport, folder, strict)

    def dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        """The dtype in which `tensor` travels."""
        # One-byte floats are quantized weights, which a cast would make meaningless.
        castable = tensor.is_floating_point() and tensor.element_size() > 1
        return self.dtype if self.dtype and castable else tensor.dtype


def parse_tags(tags: Tag | Iterable[Tag] | None) -> frozenset[Tag]:
    if tags is None:
        return frozenset(TAGS)
    chosen = [tags] if isinstance(tags, str) else list(tags)
    if not chosen:
        raise ValueError("tags is empty; pass None for all of them")
    for tag in chosen:
        _check_choice("a tag", tag, TAGS)
    return frozenset(chosen)


def _bucket_bytes(size: int | str) -> int:
    try:
        nbytes = parse_size(str(size))
    except ValueError:
        nbytes = 0
    if nbytes < _SMALLEST_BUCKET:
        raise ValueError(
            f"bucket_size is a number of bytes or a size such as '512MiB', "
            f"and at least {_SMALLEST_BUCKET} bytes; got {size!r}"
        )
    return nbytes


def _check_choice(what: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}")
