"""The shape that docs/architecture.md describes, read from the source."""

import ast
import re

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "tms_integrations"
FILES = sorted(PACKAGE.rglob("*.py"))
# From the top. Places in one row may not import each other.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["trainers"],
    ["rlhf"],
    ["sglang", "vllm"],
    ["_engines"],
    ["compat", "_deferred", "_offload"],
    ["adapter"],
    ["saver"],
    ["_guards"],
    ["_memory"],
    ["_neighbours"],
    ["_torch", "_native"],
    ["errors", "settings"],
    ["_base"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert "overlay" in path.parts, f"{path} has a relative import, which hides its layer"


def parts_imported_by(path):
    from tms_integrations import _HOMES

    for top, *rest in imports(path):
        if top == "tms_integrations" and rest and rest != ["__version__"]:
            home = _HOMES.get(rest[0], "errors" if rest[0].endswith("Error") else rest[0])
            yield home.partition(".")[0]


def test_every_place_has_a_layer_and_the_root_holds_only_public_modules():
    assert {part_of(path) for path in FILES} - {"__init__"} == set(DEPTH)
    assert [path.name for path in PACKAGE.glob("_[a-z]*.py")] == []


def test_imports_point_down():
    wrong = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for path in FILES
        if (part := part_of(path)) != "__init__"
        for imported in parts_imported_by(path)
        if imported != part and DEPTH[imported] <= DEPTH[part]
    ]
    assert wrong == []


def test_memory_is_used_only_through_its_internal_api():
    modules = {path.stem for path in (PACKAGE / "_memory").glob("*.py")}
    wrong = [
        f"{path.relative_to(ROOT)} uses {name}"
        for path in FILES
        if part_of(path) != "_memory"
        for name in re.findall(r"\b_memory(?:\.| import )(\w+)", path.read_text())
        if name in modules
    ]
    assert wrong == []


def test_torchs_private_names_stay_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]")
    wrong = [
        path for path in FILES if part_of(path) != "_torch" and private.search(path.read_text())
    ]
    assert wrong == []


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("_torch/[a-z]*.py")), ids=lambda p: p.stem)
def test_private_torch_calls_say_where_they_were_checked(path):
    assert re.search(r"[Cc]hecked\s+on\s+(torch\s+)?2\.\d+", path.read_text())


@pytest.mark.parametrize(
    ("module", "homes"),
    [
        ("sglang", {"sglang"}),
        ("vllm", {"vllm"}),
        ("ray", {"rlhf", "sglang"}),
        ("trl", {"trainers"}),
        ("torch_memory_saver", set()),
        ("ctypes", {"_native", "_torch", "compat"}),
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
