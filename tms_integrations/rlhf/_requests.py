"""Checks the arguments of `Rollout.generate`, and makes plain numbers of NumPy's and torch's."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from tms_integrations._engines.client.protocol import Request


def token_lists(prompts: Iterable[Any]) -> list[list[int]]:
    try:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in prompts]
        batch = [[operator.index(token) for token in row] for row in rows]
    except TypeError:
        raise TypeError("prompts are lists of token ids, such as [[1, 2, 3], [4, 5]]") from None
    if not all(batch):
        raise ValueError("a prompt holds no token")
    return batch


def request(max_new_tokens: Any, n: Any, sampling: Mapping[str, Any]) -> Request:
    counts = _count("max_new_tokens", max_new_tokens, 0), _count("n", n, 1)
    return Request(*counts, _plain(sampling), weights_version=0)


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is a whole number, not {value!r}") from None
    if count < least:
        raise ValueError(f"{name} is at least {least}, not {count}")
    return count


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple | set) else value
