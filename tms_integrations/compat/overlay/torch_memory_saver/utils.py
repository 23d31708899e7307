"""Finding the hook, and setting a variable for the length of a block."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tms_integrations.compat._environment import HOOK_STEM, hook


def get_binary_path_from_package(stem: str) -> Path:
    if stem != HOOK_STEM:
        raise RuntimeError(f"The overlay has no library {stem!r}. Its only one is {HOOK_STEM!r}.")
    return hook()


def get_binary_path() -> Path:
    """The name that 0.0.6 and 0.0.8 use."""
    return hook()


def is_xpu() -> bool:
    return False


@contextmanager
def change_env(key: str, value: str) -> Iterator[None]:
    before = os.environ.get(key)
    os.environ[key] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = before
