"""Finding the hook, and setting a variable for the length of a block."""

from pathlib import Path

from tms_integrations._native.preload import change_env as change_env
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
