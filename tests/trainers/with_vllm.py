"""GRPOTrainer beside a real vLLM that has 0.85 of the GPU: python -m tests.trainers.with_vllm"""

import functools
import os
import socket
import tempfile
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as free:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_OFFLINE="1", VLLM_USE_FLASHINFER_SAMPLER="0")


def main(folder):
    import torch
    import transformers
    from trl.generation import vllm_generation

    from tests.trainers import grpo
    from tests.trainers.models import write_llama
    from tms_integrations import torch_memory_saver
    from tms_integrations.trainers.trl import MemorySaverCallback

    # TRL passes no engine arguments on. This one only shortens the start.
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, enforce_eager=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(write_llama(folder / "model"))
    model.name_or_path = str(folder / "model")
    # With this, the trainer and vLLM do not fit at once.
    total = torch.cuda.mem_get_info()[1]
    model.ballast = torch.zeros(total // 4, dtype=torch.uint8, device="cuda")

    sizes = {"per_device_train_batch_size": 64, "per_device_eval_batch_size": 32}
    steps = {"max_steps": 16, "save_steps": 12, "eval_steps": 8, "num_generations": 16}
    trainer = grpo.make_trainer(model, folder, [MemorySaverCallback()], **sizes, **steps)
    llm, seen, taken = trainer.vllm_generation.llm, [], []

    def generate(*args, real=llm.generate, **kwargs):
        seen.append(grpo.resident(trainer))
        taken.append(1 - torch.cuda.mem_get_info()[0] / total)
        return real(*args, **kwargs)

    llm.generate = generate
    trainer.train()
    rewards = grpo.rewards(trainer)
    print("rewards", [round(one, 3) for one in rewards], "share of the GPU", min(taken))
    print("log-probability gaps", grpo.rewards(trainer, "sampling/sampling_logp_difference/mean"))
    assert rewards[-1] > rewards[0] + 0.2 and len(grpo.rewards(trainer, "eval_reward")) == 2
    assert all(one == {False} for one in seen) and min(taken) > 0.8

    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-12"))
    print("after the checkpoint", grpo.rewards(trainer)[12:], torch_memory_saver.stats())
    assert trainer.state.global_step == 16 and grpo.rewards(trainer)[-1] > rewards[0] + 0.2
    print("learned", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
