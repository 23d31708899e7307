"""The shape that docs/architecture.md describes, read from the source."""

import ast
import importlib

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "tms_integrations"
FILES = sorted(PACKAGE.rglob("*.py"))
# From the top. Whatever is not listed is the saver or one of its helpers.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"demo", "rlhf"},
    {"sglang", "vllm"},
    {"_engines"},
    {"compat", "_deferred"},
    {"adapter"},
    {"saver"},
    None,
    {"_native"},
    {"errors", "settings", "_locate", "_units"},
]
PUBLIC = {
    "tms_integrations": """BackupError MemorySaverError OutOfMemoryError PausedMemoryError
        TorchMemorySaver TorchMemorySaverAdapter configure_subprocess deferred
        torch_memory_saver""",
    "tms_integrations.rlhf": "Completion EngineActor ReplicaState Rollout RolloutError Tag",
    "tms_integrations.compat": "install",
}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def depth(part):
    listed = (index for index, layer in enumerate(LAYERS) if layer and part in layer)
    return next(listed, LAYERS.index(None))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def parts_imported_by(path):
    from tms_integrations import _HOMES

    for top, *rest in imports(path):
        if top == "tms_integrations" and rest and rest != ["__version__"]:
            yield _HOMES.get(rest[0], "errors" if rest[0].endswith("Error") else rest[0])


def test_imports_point_down():
    wrong = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for path in FILES
        if (part := part_of(path)) != "__init__"
        for imported in parts_imported_by(path)
        if depth(imported) < depth(part) or {part, imported} == {"sglang", "vllm"}
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("module", "homes"),
    [
        ("sglang", {"sglang"}),
        ("vllm", {"vllm"}),
        ("ray", {"rlhf"}),
        ("torch_memory_saver", set()),
        ("ctypes", {"_native"}),
    ],
)
def test_each_outside_module_is_known_in_one_place(module, homes):
    users = {part_of(path) for path in FILES if any(name[0] == module for name in imports(path))}
    assert users == homes


def test_the_cores_includes_point_down():
    order = ["hook", "transfer", "registry", "store", "device", "support", "codec"]
    core = ROOT / "core_native"
    wrong = [
        f"{path.relative_to(core)}: {line}"
        for index, folder in enumerate(order)
        for path in (core / folder).iterdir()
        for line in path.read_text().splitlines()
        if line.startswith(tuple(f'#include "{above}/' for above in order[:index]))
    ]
    assert wrong == []


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_the_promised_ones(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)
