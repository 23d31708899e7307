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
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

Table = Mapping[str, str]


def missing_targets(targets: Iterable[str], site: Path | None = None) -> list[str]:
    """The targets that the engine's source does not define. This imports nothing of the engine.

    `site` is the folder that holds the engine's package, if that is not the installed one.
    """
    return [target for target in targets if not _is_defined(target, site)]


def _is_defined(target: str, site: Path | None) -> bool:
    module, name = target.split(":")
    package, *inner = module.split(".")
    if site is not None:
        path = site.joinpath(package, *inner)
    elif (spec := importlib.util.find_spec(package)) and spec.origin:
        path = Path(spec.origin).parent.joinpath(*inner)
    else:
        return True  # There is no source to judge by, so only `apply` can tell.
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
        for holder in (owner, *_holders_of_copies(owner, name)):
            patches.append((holder, name, wrapper(holder, name, operator.attrgetter(hook)(hooks))))
    for patch in patches:
        setattr(*patch)


def _holders_of_copies(owner: object, name: str) -> Iterator[type]:
    """The subclasses that hold a wrapped copy of the method, which a patch of `owner` would miss.

    Ray makes such a class for each actor, and an actor loads plugins only in its constructor.
    """
    pending: list[type] = type.__subclasses__(owner) if isinstance(owner, type) else []
    while pending:
        subclass = pending.pop()
        if getattr(vars(subclass).get(name), "__wrapped__", None) is getattr(owner, name):
            yield subclass
        else:
            pending += type.__subclasses__(subclass)


def wrapper(owner: object, name: str, hook: Callable[..., Any]) -> Any:
    """What takes the place of `owner`'s function `name`, and calls `hook`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    is_static = inspect.isclass(owner) and isinstance(vars(owner).get(name), staticmethod)
    return staticmethod(hooked) if is_static else hooked
