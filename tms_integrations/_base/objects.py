"""Finds the process's objects of one class."""

import gc
from typing import Any


def instances_of(kind: type, among: list[Any] | None = None) -> list[Any]:
    """Searches all objects that the garbage collector tracks, which is slow, or else `among`.

    It does not use isinstance, which would make lazy proxies load what they stand for.
    """
    objects = gc.get_objects() if among is None else among
    return [one for one in objects if issubclass(type(one), kind)]
