"""A LoRA trainer and its engine's arguments, for the GPU scenario and the benchmark."""

import torch

from tests.rlhf.lora_doubles import TARGETS

RANK = 16
_LORA = {"enable_lora": True, "max_lora_rank": RANK}
ENGINE_ARGS = {
    "sglang": _LORA
    | {
        "lora_target_modules": TARGETS,
        "max_loras_per_batch": 2,
        "enable_weights_cpu_backup": None,  # It would take host memory for the base at the start.
    },
    # On torch 2.11, vLLM's graphs of whole prompts give wrong log-probabilities.
    "vllm": _LORA | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
}


def on_meta(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def adapted(base):
    import peft

    return peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=TARGETS)
    )


class LoraTrainer:
    """Makes the samples that it is given more likely."""

    def __init__(self, model, rate):
        self.model = model.train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        self.adapter = [one for one in model.parameters() if one.requires_grad]
        self.optimizer = torch.optim.AdamW(self.adapter, lr=rate)

    def logprobs(self, prompt, samples):
        """Of each sample's tokens. The samples have one length."""
        rows = [[*prompt, *sample.token_ids] for sample in samples]
        tokens = torch.tensor(rows).to(self.model.device)
        logits = self.model(tokens, use_cache=False).logits[:, len(prompt) - 1 : -1]
        return logits.float().log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0]

    @torch.no_grad()
    def gap(self, prompt, samples):
        """The mean distance between the engine's log-probabilities and the model's."""
        theirs = torch.tensor([sample.logprobs for sample in samples])
        return (self.logprobs(prompt, samples).cpu() - theirs).abs().mean().item()

    def step(self, prompt, samples):
        loss = -self.logprobs(prompt, samples).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
