"""A trainer that is killed in the middle of a push: python -m tests.rlhf.doomed_trainer URL MODEL.

It starts its step once it has read the server's key from its standard input.
"""

import os
import signal
import sys

from safetensors.torch import load_file

from tms_integrations.rlhf import Rollout

url, model = sys.argv[1:]
weights = load_file(f"{model}/model.safetensors", device="cuda")


def source():
    yield from list(weights.items())[:18]
    os.kill(os.getpid(), signal.SIGKILL)


with Rollout(url, api_key=input(), bucket_size="16MiB").step(source):
    pass
