"""TRL's own GRPOTrainer, which teaches a random model to write low token numbers."""

import datasets
import pyarrow
import transformers
import trl

from tests.support import is_mapped
from tests.trainers.models import TOKENS


def low_tokens(completion_ids, **_):
    return [sum(token < TOKENS // 4 for token in ids) / len(ids) for ids in completion_ids]


def prompts(count):
    # With a fingerprint, because datasets fails to compute one under some versions of pyarrow.
    table = pyarrow.table({"prompt": ["w10 w11 w12"] * count})
    return datasets.Dataset(table, fingerprint=f"prompts{count}")


def make_trainer(model, folder, callbacks, peft_config=None, **options):
    settings = {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_enable_sleep_mode": True,
        "vllm_gpu_memory_utilization": 0.85,
        "vllm_max_model_length": 64,
        "max_completion_length": 8,
        "learning_rate": 3e-3,
        "beta": 0.01,  # so that there is a reference model
        "logging_steps": 1,
        "eval_strategy": "steps",
        "report_to": "none",
        "disable_tqdm": True,
    }
    config = trl.GRPOConfig(output_dir=str(folder), **settings | options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(getattr(model, "name_or_path", model))
    return trl.GRPOTrainer(
        model,
        low_tokens,
        config,
        prompts(config.per_device_train_batch_size),
        eval_dataset=prompts(2),
        processing_class=tokenizer,
        callbacks=callbacks,
        peft_config=peft_config,
    )


def resident(trainer):
    """For each of the trainer's large tensors, whether its memory is there."""
    tensors = list(trainer.model.parameters())
    if trainer.ref_model is not None:
        tensors += trainer.ref_model.parameters()
    if trainer.optimizer is not None:
        tensors += [state["exp_avg"] for state in trainer.optimizer.state.values()]
    tensors += [one.grad for one in trainer.model.parameters() if one.grad is not None]
    return set(map(is_mapped, tensors))


def rewards(trainer, key="reward"):
    return [row[key] for row in trainer.state.log_history if key in row]
