"""Builds the C++ tests in core/ with each sanitizer, and runs each test in a process of its own."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from tests.fake_cuda import build

pytestmark = pytest.mark.slow

HERE = Path(__file__).with_name("core")
CASES = [
    (sanitizer, name)
    for sanitizer in ["address,undefined", "thread"]
    for source in sorted(HERE.glob("*.cpp"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
    # These are long, and their work is on one thread or in other processes.
    if sanitizer != "thread" or source.name not in ("failures.cpp", "bookings.cpp")
]


@pytest.fixture
def program(request):
    try:
        fake = build.libraries()
    except build.UnavailableError as error:
        pytest.skip(str(error))
    sources = sorted([*build.CORE.rglob("*.cpp"), *HERE.glob("*.cpp")])
    sources.remove(build.CORE / "shim/shim.cpp")  # a library of its own, which needs torch
    flags = ["-O1", "-g1", f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]

    def make(folder):
        # The fake driver ignores the kernels' code, so the template does as it is.
        template = build.CORE / "device/kernel_source.h.in"
        (folder / "kernel_source.h").write_text(template.read_text())
        includes = [*build.include_flags(), f"-I{build.CORE}/include", f"-I{folder}"]
        objects = build.compile_all(sources, folder, [*flags, *includes, "-D_GLIBCXX_ASSERTIONS"])
        libraries = [fake / "libcuda.so.1", f"-Wl,-rpath,{fake}", "-pthread", "-ldl"]
        libraries.append("-Wl,--wrap=fopen,--wrap=open")  # for bookings.cpp
        build.run(build.CXX, *flags, *objects, *libraries, "-o", folder / "tests")
        build.run(build.CC, "-shared", "-fPIC", HERE / "stub_nvrtc.c", "-o", folder / "nvrtc.so")

    inputs = [Path(__file__), *HERE.iterdir(), *build.CORE.rglob("*.*")]
    return build.cached("sanitized", inputs, make, extra=f"{request.param} {fake}") / "tests"


@pytest.mark.parametrize(("program", "name"), CASES, indirect=["program"])
def test_core(program, name, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LD_")}
    environment["TSAN_OPTIONS"] = "halt_on_error=1"
    # Older sanitizer run-times crash under the wide address randomisation of newer kernels.
    command = [
        "setarch",
        platform.machine(),
        "-R",
        program,
        tmp_path,
        program.with_name("nvrtc.so"),
    ]
    result = subprocess.run(
        [*command, name], env=environment, capture_output=True, text=True, timeout=600
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
