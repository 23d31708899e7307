"""Pushes by NCCL to two real servers: python -m tests.rlhf.nccl_scenario ENGINE FOLDER."""

import contextlib
import os
import sys
import uuid
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.engines import rigging, servers
from tests.engines.models import write_llama
from tests.rlhf import gpus
from tests.rlhf.scenarios import BUCKET, INSECURE, NCCL_ON_LOOPBACK, PROMPT, assert_same, progress
from tms_integrations.rlhf import Rollout, RolloutError

KEY = uuid.uuid4().hex


def start(engine, model, folder, transport, gpu):
    if engine == "sglang":
        env = gpus.showing(gpu) | {"SGLANG_ADMIN_API_KEY": KEY}
        server = servers.SGLangServer(model, folder, {}, env)
        server.api_key = KEY
        return server
    args = {"weight_transfer_config": {"backend": transport}}
    env = gpus.showing(gpu) | INSECURE | {rigging.ANY_NCCL: "1"}
    return servers.VllmServer(model, folder, args, env)


def connect(transport, *replicas):
    options = {"transport": transport, "bucket_size": BUCKET, "timeout": 45}
    return Rollout([one.url for one in replicas], api_key=replicas[0].api_key, **options)


def outputs(rollout):
    """One from each replica that is serving."""
    prompts = [PROMPT for state in rollout.states if state.serving]
    return rollout.generate(prompts, max_new_tokens=8, temperature=0, ignore_eos=True)


def run(model, reference, first, second):
    weights = [load_file(f"{model}/model.safetensors", device="cuda")]
    weights.append({name: tensor.flip(0) for name, tensor in weights[0].items()})
    by_ipc, expected = connect("ipc", reference), {}
    for index in (1, 0):
        by_ipc.update_weights(weights[index])
        (expected[index],) = outputs(by_ipc)
    assert expected[0] != expected[1]
    progress("the IPC pushes passed")

    rollout = connect("nccl", first, second)

    def expect(index, count):
        found = outputs(rollout)
        assert len(found) == count
        for output in found:
            assert_same(output, expected[index])

    if gpus.only_one():
        with pytest.raises(RolloutError, match="two ranks on one GPU"):
            rollout.update_weights(weights[1])
        rigging.own_nccl_host()
    with rollout.step(weights[1]):
        progress("both replicas joined")
    expect(1, 2)
    rollout.update_weights(weights[0])
    expect(0, 2)
    progress(f"NCCL gave the tokens that IPC gave\n{rollout.last_step}")

    def killing_half_way():
        for position, pair in enumerate(weights[1].items()):
            if position == len(weights[1]) // 2:
                second.close()
            yield pair

    for index, source in ((1, killing_half_way()), (0, weights[0])):
        with pytest.raises(RolloutError) as caught:
            rollout.update_weights(source)
        progress(caught.value)
        assert list(caught.value.failures) == [1]
        assert_same(*outputs(connect("nccl", first)), expected[index])
    progress("the push went on without the replica that was killed")


def main(engine, folder):
    os.environ.update(rigging.environment(folder, one_gpu=gpus.only_one()) | NCCL_ON_LOOPBACK)
    model = write_llama(Path(folder, "model"))
    # Unlike vLLM, one SGLang takes both transports.
    plan = [("ipc", 0)] * (engine == "vllm" or not gpus.only_one()) + [("nccl", 1), ("nccl", 2)]
    with contextlib.ExitStack() as stack:
        started = []
        for index, (transport, gpu) in enumerate(plan):
            started.append(start(engine, model, Path(folder, str(index)), transport, gpu))
            stack.callback(started[-1].close)
        try:
            for server in started:
                progress(f"{server.wait().url} is up")
            run(model, started[0], *started[-2:])
        except BaseException:
            for server in started:
                print(f"the log of {server.url}:\n{server.log()[-6000:]}", flush=True)
            raise
    progress("all scenarios passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
