"""Another process, in an engine's place, that opens tensors by CUDA IPC."""

import os
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import torch

_READER = """
import hashlib, pickle, sys, torch
torch.cuda.synchronize()
print("ready", flush=True)
for line in sys.stdin:
    tensor = pickle.loads(bytes.fromhex(line))
    digest = hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()
    del tensor
    print(digest, flush=True)
"""


class Reader:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _READER],
            env={**os.environ, "TMS_INIT_ENABLE": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._answer()

    def digest(self, tensor: torch.Tensor) -> str:
        torch.cuda.synchronize()
        print(ForkingPickler.dumps(tensor).hex(), file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self._process.communicate()

    def _answer(self) -> str:
        line = self._process.stdout.readline() if self._process.stdout else ""
        if not line:
            raise RuntimeError(f"the reading process ended with code {self._process.wait()}")
        return line.strip()
