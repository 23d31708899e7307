"""Checks of torch, the driver and NVRTC. torch is imported late, as it may be what is broken."""

from collections import Counter

from packaging.version import Version

from tms_integrations._base import rules
from tms_integrations._native import probes
from tms_integrations.cli._checks.verdict import Verdict, error, ok, skipped, warning

_OLDEST_TORCH = "2.11"
_OLDEST_CUDA = 12


def torch_version() -> Verdict:
    import torch

    if Version(torch.__version__) < Version(f"{_OLDEST_TORCH}.dev0"):
        return error(
            f"torch {torch.__version__} is too old", f"pip install 'torch>={_OLDEST_TORCH}'"
        )
    if problem := rules.torch_build(torch.version.hip):
        return warning(*problem)
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return ok(f"{torch.__version__}, built {build}")


def driver() -> Verdict:
    import torch

    found = probes.probe()
    if found.driver_version is None or not found.devices:
        return warning(
            f"no GPU can be used ({found.driver_error or 'the driver lists none'}), so only CPU "
            "memory can be paused",
            "For a GPU, install the NVIDIA driver, start a container with --gpus, and check "
            "CUDA_VISIBLE_DEVICES.",
        )
    major, minor = found.driver_version // 1000, found.driver_version % 1000 // 10
    if torch.version.cuda is None:
        return error(
            f"the driver offers CUDA {major}.{minor}, but this torch is built without CUDA",
            "Install a CUDA build of torch.",
        )
    needed = max(_OLDEST_CUDA, Version(torch.version.cuda).major)
    if major < needed:
        return error(
            f"the driver offers CUDA {major}.{minor}, but CUDA {needed} is needed",
            f"Update the NVIDIA driver to one for CUDA {needed}"
            + (f", or install a torch built for CUDA {major}." if major >= _OLDEST_CUDA else "."),
        )
    names = Counter(name for name, _ in found.devices)
    return ok(f"CUDA {major}.{minor}; " + ", ".join(f"{n} x {name}" for name, n in names.items()))


def virtual_memory() -> Verdict:
    devices = probes.probe().devices
    if not devices:
        return skipped("no GPU")
    lacking = [f"cuda:{i} ({name})" for i, (name, has_it) in enumerate(devices) if not has_it]
    if lacking:
        return error(
            f"the CUDA virtual memory API is missing on {', '.join(lacking)}",
            "Hide such devices with CUDA_VISIBLE_DEVICES. On a vGPU, enable unified memory.",
        )
    return ok("every GPU has the CUDA virtual memory API")


def nvrtc() -> Verdict:
    import torch

    found = probes.probe()
    if found.nvrtc is not None:
        return ok(f"version {found.nvrtc}")
    if not found.devices:
        return skipped("no GPU")
    major = (torch.version.cuda or str(_OLDEST_CUDA)).partition(".")[0]
    package = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"'nvidia-cuda-nvrtc=={major}.*'"
    return warning(
        f"not found ({found.nvrtc_error}), so every pause copies all bytes, unpacked",
        f"pip install {package}",
    )
