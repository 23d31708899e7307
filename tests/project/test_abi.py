"""The ctypes table agrees with tmsi.h, as the C++ compiler reads that header."""

import ctypes
import re

from tests.conftest import ROOT
from tests.fake_cuda.build import CXX, run
from tms_integrations._base import arguments
from tms_integrations._native import abi

INCLUDE = ROOT / "core_native/include"
STRUCTURES = {
    "tmsi_request": abi.Request,
    "tmsi_range": abi.Range,
    "tmsi_options": abi.Options,
    "tmsi_meter": abi.Meter,
    "tmsi_stats": abi.TagBytes,
    "tmsi_segment": abi.Segment,
}
# Describes a type as `shape` below does.
PRELUDE = """
#include <cstdio>
#include <string>
#include <type_traits>
#include "tmsi_shim.h"
template <typename T> std::string shape() {
  if constexpr (std::is_void_v<T>) return "void";
  else if constexpr (std::is_pointer_v<T>) return "pointer";
  else return (std::is_unsigned_v<T> ? "uint" : "int") + std::to_string(sizeof(T));
}
template <typename R, typename... A> std::string signature(R (*)(A...)) {
  return (shape<R>() + ... + (" " + shape<A>()));
}
#define TEXT(expression) std::puts(std::string(expression).c_str());
#define NUMBER(expression) TEXT(std::to_string(expression))
"""


def shape(kind):
    if kind is None:
        return "void"
    code = getattr(kind, "_type_", "P")  # a type for POINTER(...), and none for a callback
    if not isinstance(code, str) or code in "Pz":
        return "pointer"
    return f"{'uint' if code.isupper() else 'int'}{ctypes.sizeof(kind)}"


def expectations():
    """C++ statements, each with what it has to print."""
    for name, kinds in (abi.SIGNATURES | abi.SHIM_SIGNATURES).items():
        yield f"TEXT(signature(decltype(&tmsi_{name})()))", " ".join(map(shape, kinds))
    listener = abi.Listener._restype_, *abi.Listener._argtypes_
    yield "TEXT(signature(tmsi_shim_listener()))", " ".join(map(shape, listener))
    for name, structure in STRUCTURES.items():
        yield f"NUMBER(sizeof({name}))", ctypes.sizeof(structure)
        for field, kind in structure._fields_:
            yield f"NUMBER(offsetof({name}, {field}))", getattr(structure, field).offset
            yield f"TEXT(shape<decltype({name}::{field})>())", shape(kind)
    for name, value in vars(abi).items():
        if name.isupper() and isinstance(value, int):
            yield f"NUMBER(TMSI_{name})", value
    for number, kind in enumerate(abi.BACKUP_KINDS):
        yield f"NUMBER(TMSI_KIND_{kind.upper()})", number
    yield "NUMBER(TMSI_ZONES_PER_TAG)", len(abi.BACKUP_KINDS)
    yield "NUMBER(TMSI_MAX_TAG_BYTES)", arguments.MAX_TAG_BYTES


def test_signatures_structures_and_constants_agree(tmp_path):
    expected = {statement: str(value) for statement, value in expectations()}
    source, program = tmp_path / "abi.cpp", tmp_path / "abi"
    source.write_text("\n".join([PRELUDE, "int main() {", *expected, "}"]))
    run(CXX, "-std=c++17", f"-I{INCLUDE}", source, "-o", program)
    assert dict(zip(expected, run(program).splitlines(), strict=True)) == expected


def test_the_table_lacks_only_what_the_hook_alone_calls():
    header = (INCLUDE / "tmsi.h").read_text()
    declared = re.findall(r"^TMSI_API [^(]*\btmsi_(\w+)\(", header, re.MULTILINE)
    assert set(declared) - set(abi.SIGNATURES) == {"alloc", "free"}
    assert set(re.findall(r"struct \{[^}]*\} (\w+);", header)) == set(STRUCTURES)
