"""Where the native libraries are."""

import sys
from pathlib import Path

_BUNDLED = Path(__file__).parent.parent / "_lib"
CORE = _BUNDLED / "libtmsi_core.so"
SHIM = _BUNDLED / "libtmsi_shim.so"
HOOK = _BUNDLED / "libtmsi_hook.so"


def nvrtc() -> list[str]:
    """NVRTC, after any library that has to be loaded before it. Empty with a CPU-only torch."""
    import torch

    if torch.version.cuda is None:
        return []
    major = torch.version.cuda.split(".")[0]
    name = f"libnvrtc.so.{major}"
    for site in (Path(torch.__file__).parent.parent, *map(Path, sys.path)):
        for package in (f"cu{major}", "cuda_nvrtc"):
            folder = site / "nvidia" / package / "lib"
            if (folder / name).is_file():
                # NVRTC opens its built-ins by name alone, and pip's folders are on no search path.
                builtins = sorted(folder.glob("libnvrtc-builtins.so.*"))[-1:]
                return [*map(str, builtins), str(folder / name)]
    return [name]
