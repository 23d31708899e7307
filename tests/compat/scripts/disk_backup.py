"""Contents wait in the chosen folder. With an argument it is set by a call, else by variables."""

import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, frees, same
from tests.support import noise


def bytes_in(folder):
    """Counts files with no name too, through this process's descriptors."""
    files = list(folder.iterdir())
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if folder in descriptor.readlink().parents:
                files.append(descriptor)
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


if sys.argv[1:]:
    folder, region = sys.argv[1], saver.region(enable_disk_backup=True)
    saver.set_disk_backup_dir(folder)
else:
    folder, region = os.environ["TMS_DISK_BACKUP_DIR"], nullcontext()
data = noise(64 * MIB)
with region:
    tensor = data.cuda()

for seed in (1, 2):
    with frees(64):
        saver.pause()
    assert bytes_in(Path(folder).resolve()) >= 64 * MIB
    saver.resume()
    assert same(tensor, data)
    data = noise(64 * MIB, seed)
    tensor.copy_(data)
