"""Teach a language model to write digits, with the trainer and the engine on one GPU.

    python examples/colocated_rl.py --engine sglang
    python examples/colocated_rl.py --engine vllm --model random    # needs no download

The two take turns: the trainer's weights and optimizer are paused while the engine samples, and
the engine's memory is released while the trainer learns.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from tms_integrations import offload
from tms_integrations.rlhf import Completion, Rollout

PROMPTS = ["In the year", "The recipe needs", "The score was", "She lives at"]
SAMPLES, NEW_TOKENS = 32, 16
RANDOM_SHAPE: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def train(
    engine: Any, model: Any, optimizer: Any, trainer: Any, tokenizer: Any, steps: int
) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and how far the engine's log-probabilities were from ours."""
    rollout = Rollout(engine, dtype=torch.bfloat16)
    prompts = [tokenizer.encode(text) for text in PROMPTS]

    for _ in range(steps):
        samples = rollout.generate(
            prompts, max_new_tokens=NEW_TOKENS, n=SAMPLES, temperature=1, ignore_eos=True
        )

        with rollout.step(model, trainer=trainer):
            results = [
                backward(model, tokenizer, prompt, samples[i * SAMPLES : (i + 1) * SAMPLES])
                for i, prompt in enumerate(prompts)
            ]
            optimizer.step()
            optimizer.zero_grad()

        reward, gap = torch.tensor(results).mean(0).tolist()
        yield reward, gap
    print(rollout.last_step)


def backward(
    model: Any, tokenizer: Any, prompt: list[int], samples: list[Completion]
) -> tuple[float, float]:
    """The policy gradient of one prompt's samples, with their mean reward as the baseline."""
    texts = [tokenizer.decode(sample.token_ids) for sample in samples]
    rewards = torch.tensor([sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

    tokens = torch.tensor([prompt + sample.token_ids for sample in samples], device=model.device)
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(tokens).logits[:, len(prompt) - 1 : -1]
    logprobs = logits.float().log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0]
    (-advantages.to(model.device) * logprobs.mean(-1)).mean().backward()

    gap = logprobs.detach().cpu() - torch.tensor([sample.logprobs for sample in samples])
    return rewards.mean().item(), gap.abs().mean().item()


def load_trainer(path: str, device: str, lr: float) -> tuple[Any, Any, Any]:
    """The model in float32, its optimizer, and their handle. They are paused."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    model.to(device, torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    trainer = offload(model, optimizer)
    trainer.pause()  # so that the engine finds the GPU empty
    return model, optimizer, trainer


def start_engine(name: str, path: str, overrides: dict[str, Any]) -> Any:
    for variable in ("SGLANG_HOST_IP", "VLLM_HOST_IP"):
        os.environ.setdefault(variable, "127.0.0.1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    args = {"enable_memory_saver": True, "dtype": "bfloat16", "skip_tokenizer_init": True}
    if name == "sglang":
        import sglang

        return sglang.Engine(model_path=path, **args | {"context_length": 256} | overrides)

    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles are pickled
    import vllm

    args |= {"max_model_len": 256, "weight_transfer_config": {"backend": "ipc"}}
    return vllm.LLM(path, **args | overrides)


def write_random_model(folder: str) -> str:
    """A small Llama whose tokens are the ASCII characters."""
    import tokenizers

    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    characters.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=128, **RANDOM_SHAPE)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def gpu_mib() -> int:
    """What this process and the engine's hold, as the driver sees it."""
    import psutil
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    return int(sum(user.usedGpuMemory or 0 for user in users if user.pid in ours)) >> 20


def make_parser(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--engine", choices=["sglang", "vllm"], required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--engine-args", type=json.loads, default={}, metavar="JSON")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this example needs a GPU")

    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(folder) if args.model == "random" else args.model
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        model, optimizer, trainer = load_trainer(path, "cuda", args.lr)
        engine = start_engine(args.engine, path, args.engine_args)
        try:
            steps = train(engine, model, optimizer, trainer, tokenizer, args.steps)
            for step, (reward, gap) in enumerate(steps, 1):
                figures = f"reward {reward:.3f}  logprob gap {gap:.4f}  GPU {gpu_mib()} MiB"
                print(f"step {step:2}  {figures}", flush=True)
        finally:
            (engine if args.engine == "sglang" else engine.llm_engine.engine_core).shutdown()


if __name__ == "__main__":
    main()
