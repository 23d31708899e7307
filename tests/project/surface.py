"""Lists the public names. `python -m tests.project.surface` prints them for released.json."""

import dataclasses
import importlib
import inspect
import json

from tms_integrations import settings
from tms_integrations._deferred import Held
from tms_integrations._offload import Offloaded
from tms_integrations.rlhf._timing import Phase

MODULES = ["", ".adapter", ".cli", ".compat", ".errors", ".rlhf", ".saver", ".sglang", ".vllm"]


def parameters(function):
    """Each parameter as it would be written, with "*" in front if it is keyword-only."""
    found = inspect.signature(function).parameters.values()
    bare = (one.replace(annotation=one.empty) for one in found)
    return [f"{'* ' * (one.kind == one.KEYWORD_ONLY)}{one}" for one in bare]


def members(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tms_integrations")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(names):
        if name in ("__init__", "__new__") or not name.startswith("_"):
            yield f"{path}.{name}", getattr(cls, name, None)


def things():
    """Each public name's path and object."""
    for suffix in MODULES:
        module = importlib.import_module(f"tms_integrations{suffix}")
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            yield path, thing
            if inspect.isclass(thing):
                yield from members(path, thing)
    for method in Held.pack, Held.move:  # users get the object from deferred(), and never make one
        yield f"deferred().{method.__name__}", method
    for method in Offloaded.pause, Offloaded.resume:
        yield f"offload().{method.__name__}", method
    callback = importlib.import_module("tms_integrations.trainers.trl").MemorySaverCallback
    yield "trainers.trl.MemorySaverCallback.__init__", callback.__init__  # TRL calls the rest
    for field in dataclasses.fields(Phase):
        yield f"last_step[phase].{field.name}", None


def surface():
    """For each name, its parameters if it is a function, and else None."""
    found = {path: parameters(it) if inspect.isfunction(it) else None for path, it in things()}
    return found | {option.variable: None for option in settings.OPTIONS}


if __name__ == "__main__":
    rows = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    print("{\n" + ",\n".join(rows) + "\n}")
