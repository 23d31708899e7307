"""Compiles the fake CUDA libraries with the system compiler, once for each state of the sources."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).resolve().parent / "src"
CORE = ROOT / "core_native"
CXX = os.environ.get("CXX", "c++")
CC = os.environ.get("CC", "cc")
COMMON_HEADERS = ["algorithm", "chrono", "functional", "map", "memory", "mutex", "thread", "vector"]


class UnavailableError(Exception):
    """This environment has no CUDA build of torch to put the fake under."""


def nvidia_file(pattern):
    """A file from the NVIDIA wheels that a CUDA build of torch depends on."""
    for folder in sys.path:
        for found in sorted(Path(folder).glob(f"nvidia/*/{pattern}"), reverse=True):
            return found
    raise UnavailableError(f"no nvidia/*/{pattern} is installed: torch is not a CUDA build")


def driver_sources():
    own = ["context", "memory", "sharing", "copies", "streams", "kernels", "control", "lookup"]
    own.append("checkpoint")
    return [SOURCES / f"{name}.cpp" for name in own] + [CORE / "codec/reference.cpp"]


def include_flags():
    headers = nvidia_file("include/cuda.h").parent
    return ["-std=c++17", f"-I{CORE}", "-isystem", str(headers), "-idirafter", f"{SOURCES}/shim"]


def run(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout


def compile_all(sources, folder, flags):
    """Compiles each source to an object file in `folder`, in parallel."""
    common = folder / "common.h"  # Precompiling these saves a quarter of the time.
    common.write_text("".join(f"#include <{name}>\n" for name in COMMON_HEADERS))
    run(CXX, *flags, "-fPIC", "-x", "c++-header", common, "-o", f"{common}.gch")

    def one(numbered):
        target = folder / f"{numbered[0]}-{numbered[1].stem}.o"
        run(CXX, *flags, "-fPIC", "-include", common, "-c", numbered[1], "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(one, enumerate(sources)))
    Path(f"{common}.gch").unlink()  # It is large, and the folder is kept.
    return objects


def cached(name, inputs, make, extra=""):
    """A folder that `make(folder)` has filled for the present contents of `inputs`."""
    digest = hashlib.sha256(extra.encode())
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "tms-integrations-tests" / f"{name}-{digest.hexdigest()[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / "complete").touch()
    return folder


def _exported(library):
    listing = run("nm", "-D", "--defined-only", library)
    return set(re.findall(r" [TW] (\w+)", listing))


def _driver_names():
    header = nvidia_file("include/cuda.h").read_text()
    return set(re.findall(r"\bcu[A-Z]\w+", header))


def _link(folder, soname, inputs, names, versioned=True):
    """Links a library in which every name that `inputs` leave out returns success."""
    stubs = folder / f"{soname}.c"
    aliases = [f'int {name}(void) __attribute__((weak, alias("ok")));' for name in sorted(names)]
    stubs.write_text("\n".join(["static int ok(void) { return 0; }", *aliases]))
    run(CC, "-fPIC", "-c", stubs, "-o", f"{stubs}.o")
    script = folder / f"{soname}.map"
    node = soname if versioned else ""
    script.write_text(f"{node} {{ global: cu*; __cu*; fake_*; _ZN4fake*; local: *; }};")
    options = [f"-Wl,-soname,{soname}", f"-Wl,--version-script,{script}", "-Wl,-Bsymbolic"]
    run(CXX, "-shared", "-pthread", *options, *inputs, f"{stubs}.o", "-ldl", "-o", folder / soname)
    return folder / soname


def _make(folder):
    groups = [driver_sources(), sorted(SOURCES.glob("runtime*.cpp")), [SOURCES / "blas.cpp"]]
    flags = [*include_flags(), "-O3", "-g1", "-Wall", "-Wextra"]
    objects = iter(compile_all([path for group in groups for path in group], folder, flags))
    driver, runtime, blas = ([next(objects) for _ in group] for group in groups)
    made = [_link(folder, "libcuda.so.1", driver, _driver_names(), versioned=False)]
    for stem, inputs in ("cudart", [*runtime, made[0]]), ("cublas", blas), ("cublasLt", blas):
        real = nvidia_file(f"lib/lib{stem}.so.*")
        made.append(_link(folder, real.name, inputs, _exported(real)))
    entries = " ".join(f'ENTRY("{library.name}")' for library in made)
    header = f"#define FOLDER {json.dumps(str(folder))}\n#define FAKED {entries}\n"
    (folder / "faked.h").write_text(header)
    bare = ["-O1", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", "-fno-builtin"]
    run(CC, *bare, f"-I{folder}", SOURCES / "redirect.c", "-o", folder / "redirect.so")


def libraries():
    """The folder that holds the fake libraries."""
    inputs = [Path(__file__), nvidia_file("include/cuda.h"), *CORE.glob("codec/*.h")]
    inputs += [CORE / "device/driver.h"]
    inputs += {*driver_sources(), *(path for path in SOURCES.rglob("*") if path.is_file())}
    blas = nvidia_file("lib/libcublas.so.*").stat().st_size
    return cached("fake-cuda", inputs, _make, extra=str(blas))
