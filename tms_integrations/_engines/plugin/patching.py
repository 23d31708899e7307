"""Checks an engine's table of patch targets, and applies it wholly or not at all.

A table maps each target, written "module:Class.method" or "module:function", to the name of its
hook. A hook is called as `hook(original, *args, **kwargs)` in the target's place.
"""

import functools
import importlib.util
import inspect
import operator
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Table = Mapping[str, str]


def missing_targets(targets: Iterable[str]) -> list[str]:
    """The targets that the engine's source does not define. This imports nothing of the engine."""
    return [target for target in targets if not _is_defined(*target.split(":"))]


def _is_defined(module: str, name: str) -> bool:
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return True  # There is no source to judge by, so only `apply` can tell.
    path = Path(spec.origin).parent.joinpath(*inner)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    source = file.read_text(encoding="utf-8") if file.exists() else ""
    owner, _, function = name.rpartition(".")
    if not owner:
        return re.search(rf"^(async )?def {function}\(", source, re.MULTILINE) is not None
    definitions = re.split(r"^(?=class |def )", source, flags=re.MULTILINE)
    body = next((text for text in definitions if re.match(rf"class {owner}\b", text)), "")
    return re.search(rf"^    (async )?def {function}\(", body, re.MULTILINE) is not None


def apply(table: Table, hooks: object, instance: object = None) -> None:
    """Patch every target with its method of `hooks`: on `instance` if given, else on its class.

    Raises ImportError or AttributeError, with nothing patched, if a target is missing.
    """
    patches = []
    for target, hook in table.items():
        path, name = re.split(r"[.:](?=\w+$)", target)
        owner = pkgutil.resolve_name(path) if instance is None else instance
        patches.append((owner, name, _wrapper(owner, name, operator.attrgetter(hook)(hooks))))
    for patch in patches:
        setattr(*patch)


def _wrapper(owner: object, name: str, hook: Callable[..., Any]) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    is_static = inspect.isclass(owner) and isinstance(vars(owner).get(name), staticmethod)
    return staticmethod(wrapper) if is_static else wrapper
