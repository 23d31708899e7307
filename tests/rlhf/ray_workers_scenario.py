"""An engine whose own workers are Ray actors.

    python -m tests.rlhf.ray_workers_scenario ENGINE FOLDER

Our settings are made after Ray has started, so only the engine's launcher has them.
"""

import os
import sys
from pathlib import Path

from safetensors.torch import load_file

from tests.engines import launch
from tests.engines.models import write_llama
from tests.rlhf import local_ray
from tests.rlhf.scenarios import INSECURE, IPC, PROMPT, assert_same, progress
from tms_integrations.rlhf import Rollout


def start(engine, model):
    """Returns the engine, and a function that ends it."""
    if engine == "sglang":
        from sglang.srt.ray.engine import RayEngine

        started = RayEngine(model_path=model, **launch.SGLANG_ARGS)
        return started, started.shutdown
    import vllm

    import tests.engines.vllm_probe  # noqa: F401 (it lets vLLM shut down on torch 2.11)

    llm = vllm.LLM(model, distributed_executor_backend="ray", **launch.VLLM_ARGS | IPC)
    return llm, llm.llm_engine.engine_core.shutdown


def check(rollout, model):
    def output():
        return rollout.generate([PROMPT], max_new_tokens=8, temperature=0, ignore_eos=True)[0]

    first, weights = output(), load_file(f"{model}/model.safetensors", device="cuda")
    with rollout.step({name: one.flip(0) for name, one in weights.items()}, keep_weights=True):
        (report,) = rollout._replicas[0].client.reports()
    progress(report["table"])
    assert report["tags"]["weights"]["disk_bytes"] > 0 == report["tags"]["weights"]["host_bytes"]
    assert output() != first
    with rollout.step(weights):
        pass
    assert_same(output(), first)


def main(engine, folder):
    model = write_llama(Path(folder, "model"))
    if engine == "sglang":
        os.environ.update(launch.sglang_environment(folder))
    else:
        os.environ.update(launch.vllm_environment() | INSECURE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with local_ray.running(num_gpus=1):
        os.environ.update(TMS_BACKUP="disk", TMS_DISK_BACKUP_DIR=folder)
        started, shut_down = start(engine, model)
        try:
            check(Rollout(started, timeout=60), model)
            progress("all scenarios passed")
        finally:
            shut_down()


if __name__ == "__main__":
    main(*sys.argv[1:])
