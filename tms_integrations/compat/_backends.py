"""``cpu_backup_backend``: upstream picks it for each region, and our core for each pause."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_BACKENDS = ("pinned", "mmap")
_VARIABLE = "TMS_INIT_CPU_BACKUP_BACKEND"

_by_tag: dict[str, str] = {}
_in_region: ContextVar[str | None] = ContextVar("cpu_backup_backend", default=None)


def check(backend: str | None, enable_cpu_backup: bool) -> None:
    if backend is None:
        return
    if backend not in _BACKENDS:
        raise ValueError(f"cpu_backup_backend must be 'pinned' or 'mmap', not {backend!r}.")
    if not enable_cpu_backup:
        raise ValueError("cpu_backup_backend has no meaning without enable_cpu_backup=True.")


def process_default() -> str:
    typed = os.environ.get(_VARIABLE, "")
    backend = typed.strip().lower() or "pinned"
    if backend not in _BACKENDS:
        raise ValueError(f"{_VARIABLE} must be 'pinned' or 'mmap', not {typed!r}.")
    return backend


def current() -> str:
    return _in_region.get() or process_default()


def choose(tag: str, backend: str | None) -> None:
    if backend is not None:
        _by_tag[tag] = backend
    _in_region.set(backend)


@contextmanager
def chosen(tag: str, backend: str | None) -> Iterator[None]:
    """A region's choice. One that makes none inherits that of the region around it."""
    outer = _in_region.get()
    choose(tag, backend or outer)
    try:
        yield
    finally:
        _in_region.set(outer)


def all_pinned(tags: list[str]) -> bool:
    """If any tag in a call uses "mmap", none is pinned."""
    return all((_by_tag.get(tag) or process_default()) == "pinned" for tag in tags)
