"""Adds `--enable-memory-saver` and `enable_memory_saver=True` to vLLM's arguments.

vLLM drops fields that it does not know, so the option is a short form of three that it does.
TMS_IDLE_SLEEP makes it the default.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tms_integrations._engines.plugin import idle, patching
from tms_integrations._engines.plugin.support import switched_off
from tms_integrations.vllm import _targets

_MODULE = "vllm.engine.arg_utils"
_IMPLIED_FIELDS = {
    "enable_sleep_mode": True,
    "sleep_mode_offload_cudagraph": True,
    # That cache bypasses the allocator, so it would be in no tag.
    "enable_extensible_kv_cache": False,
}


@functools.cache
def install() -> None:
    hooks = SimpleNamespace(accept_keyword=_accept_keyword, add_flag=_add_flag)
    patching.apply(_targets.ARGUMENTS, hooks)


def install_when_defined() -> None:
    """For a caller in the middle of vLLM's own imports, where the classes may not exist yet."""
    if _defined():
        install()
    else:
        sys.meta_path.insert(0, _ImportWatcher())


def _defined() -> bool:
    return hasattr(sys.modules.get(_MODULE), "AsyncEngineArgs")


class _ImportWatcher:
    """Finds no module. It calls `install` at the first import after the classes are defined."""

    def find_spec(self, *_: object, **__: object) -> None:
        if _defined():
            # A new list, because the import system is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            install()


def _is_default() -> bool:
    return not switched_off() and idle.is_on()


def _accept_keyword(
    original: Callable[..., None],
    engine_args: Any,
    *args: Any,
    enable_memory_saver: bool | None = None,
    **kwargs: Any,
) -> None:
    if not isinstance(enable_memory_saver, bool | None):
        raise TypeError(f"enable_memory_saver must be True or False, not {enable_memory_saver!r}")
    if enable_memory_saver and kwargs.get("enable_sleep_mode") is False:
        raise ValueError("enable_memory_saver=True contradicts enable_sleep_mode=False")
    if enable_memory_saver or (enable_memory_saver is None and _is_default()):
        for name, value in _IMPLIED_FIELDS.items():
            # LLM passes None for what its caller left out. Older releases lack some fields.
            if kwargs.get(name) is None and hasattr(engine_args, name):
                kwargs[name] = value
    original(engine_args, *args, **kwargs)


def _add_flag(original: Callable[..., argparse.ArgumentParser], *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    own_defaults = {name: parser.get_default(name) for name in _IMPLIED_FIELDS}
    if _is_default():
        parser.set_defaults(**_IMPLIED_FIELDS)
    parser.add_argument_group("MemorySaver", "Added by tms-integrations.").add_argument(
        "--enable-memory-saver",
        "--no-enable-memory-saver",
        action=_Flag,
        nargs=0,
        const=own_defaults,
        default=argparse.SUPPRESS,
        help="Turn on sleep mode, with the weights, the KV cache and the CUDA graphs in memory "
        "that sleep releases.",
    )
    return parser


class _Flag(argparse.Action):
    """Sets the three fields. `const` holds vLLM's own defaults for them.

    The negative form undoes TMS_IDLE_SLEEP, or an earlier flag, as from a config file.
    """

    _namespace: argparse.Namespace | None = None
    _before: dict[str, Any]

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        fields = vars(namespace)
        if self._namespace is not namespace:
            self._namespace = namespace
            self._before = {name: fields[name] for name in _IMPLIED_FIELDS if name in fields}
        negative = (option_string or "").startswith("--no-")
        for name, before in self._before.items():
            if before == parser.get_default(name):  # A field that the user set wins.
                fields[name] = (self.const if negative else _IMPLIED_FIELDS)[name]
