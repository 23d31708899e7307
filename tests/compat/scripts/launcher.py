"""Finds the hook in each way that the frameworks do, and starts a worker with it."""

import os
import subprocess
import sys
from pathlib import Path

import torch_memory_saver
from torch_memory_saver.utils import change_env, get_binary_path_from_package

STEM = "torch_memory_saver_hook_mode_preload"
WORKER = """
import torch
from torch_memory_saver import torch_memory_saver as saver
from tests.compat.probes import MIB, frees
torch.cuda.set_device(0)
tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
with frees(64):
    saver.pause()
saver.resume()
"""

site = Path(torch_memory_saver.__file__).parent.parent
for hook in [site / f"{STEM}{variant}.abi3.so" for variant in ("", "_cu12", "_cu13")]:
    assert b"TMS_INIT_ENABLE_DISK_BACKUP" in hook.read_bytes()
assert get_binary_path_from_package(STEM).parent == site

before = dict(os.environ)
with torch_memory_saver.configure_subprocess(), change_env("TMS_INIT_ENABLE", "1"):
    assert str(get_binary_path_from_package(STEM)) in os.environ["LD_PRELOAD"]
    subprocess.run([sys.executable, "-c", WORKER], check=True)
assert dict(os.environ) == before
