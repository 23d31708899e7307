"""The doubles with LoRA turned on. Each rank has a model that the plugin's own code looks into."""

import copy
import re
from types import SimpleNamespace

import torch

from tests.rlhf import doubles
from tests.rlhf.doubles import Refusal
from tests.rlhf.host_kernels import host_kernels
from tms_integrations import torch_memory_saver
from tms_integrations._engines.plugin import adapters, questions
from tms_integrations._torch.gpus import gpu_uuid

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LIMITS = {"max_rank": 8, "targets": [*TARGETS, "embed_tokens"]}


class FusedModel(torch.nn.Module):
    """Holds a checkpoint as engines do: fused, padded, tied, and split by rows between ranks."""

    def __init__(self, weights, rank=0, ranks=1, device="cpu"):
        super().__init__()
        self.share, self.places, rows = (rank, ranks), {}, {}
        for name, tensor in weights.items():
            fused = re.sub("gate_proj|up_proj", "gate_up", re.sub("[qkv]_proj", "qkv", name))
            fused = fused.replace(".", "_")
            self.places[name] = fused, rows.setdefault(fused, 0), tensor.shape
            rows[fused] += len(self._own(tensor))
            padded = (rows[fused] + 8 * ("embed" in name), *tensor.shape[1:])
            made = torch.empty(padded, dtype=tensor.dtype, device=device)
            self.register_parameter(fused, torch.nn.Parameter(made, requires_grad=False))
        self.load_weights(weights.items())

    def _own(self, tensor):
        rank, ranks = self.share
        return tensor.chunk(ranks)[rank] if tensor.dim() == 2 else tensor

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if name in self.places:
                fused, start, shape = self.places[name]
                assert tensor.shape == shape, "size mismatch"
                own = self._own(tensor)
                getattr(self, fused).data.narrow(0, start, len(own)).copy_(own)


class _WithLora:
    """`limits` is None if LoRA is off."""

    def __init__(self, weights, ranks=1, device="cpu", limits=LIMITS, **options):
        super().__init__(weights, ranks, **options)
        self.limits, self.adapter, self.questions = limits, None, []
        self.models = [FusedModel(weights, rank, ranks, device) for rank in range(ranks)]

    def load_weights(self, pairs):
        super().load_weights(pairs)
        for model in self.models:
            model.load_weights(
                (name, self.weights[name]) for name, _ in pairs if name in self.shapes
            )

    def answers(self, question):
        self.questions.append(question["kind"])
        replies = []
        for rank, model in enumerate(self.models):
            state = copy.copy(self.state)
            state.models = SimpleNamespace(target=lambda model=model: model)
            state.resident = "weights" not in self.released
            with host_kernels():
                replies.append(questions.answer(question, state, rank))
        return replies

    def replace_adapter(self, adapter):
        if self.admitting or "weights" in self.released:
            self.broken.append("got an adapter while it was serving, or had no weights")
        read = adapter and [adapters.read(adapter["source"], rank) for rank in range(self.ranks)]
        with self.state.replacing_adapter(adapter and adapter["name"]):
            self.before.get("adapter", lambda: None)()
            self.adapter = adapter and (adapter["config"], read[-1])
            self.after.get("adapter", lambda: None)()

    def served(self):
        """The weights that a request gets: the base with the adapter added."""
        assert self.admitting
        weights = dict(self.weights)
        config, tensors = self.adapter or (None, {})
        for name in (name for name in tensors if "A" in name):
            first, second = tensors[name], tensors[name.replace("_A", "_B")]
            layer = name.removeprefix("base_model.model.").partition(".lora_")[0]
            assert len(first) == config["r"] and layer.split(".")[-1] in config["target_modules"]
            delta = second.float() @ first.float() * config["lora_alpha"] / config["r"]
            base = weights[f"{layer}.weight"]
            weights[f"{layer}.weight"] = base + (delta.T if "embedding" in name else delta)
        return weights


class SGLang(_WithLora, doubles.SGLang):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.by_ticket = {}

    def set_internal_state(self, server_args):
        try:
            return super().set_internal_state(server_args)
        except Exception as error:
            self.command_failure = repr(error)
            return [False]

    def command(self, name, /, ticket=None, **arguments):
        if name == "answer":
            self.by_ticket[ticket] = self.answers(arguments["question"])
        elif name == "forget":
            self.by_ticket.pop(ticket, None)
        elif name in ("set_adapter", "remove_adapter"):
            self.replace_adapter(arguments or None)
        else:
            super().command(name, **arguments)

    def server_info(self):
        info = super().server_info()
        for report in info["internal_states"][0]["memory_saver"]["ranks"]:
            answers = {ticket: each[report["rank"]] for ticket, each in self.by_ticket.items()}
            report.update(lora=self.limits, answers=answers)
        return info

    def release_memory_occupation(self, tags):
        self.backup = self.backup or "keep_parameters" in tags
        super().release_memory_occupation(tags)


class Vllm(_WithLora, doubles.Vllm):
    def handle(self, route, query, body):
        reply = super().handle(route, query, body)
        if body.get("method") == "memory_saver_answer":
            return {"results": [{"answer": one} for one in reply["results"][0]]}
        return reply

    def memory_saver_command(self, name, **arguments):
        return super().memory_saver_command(name, **arguments) | {"lora": self.limits}

    def memory_saver_answer(self, question, first_rank):
        try:
            return self.answers(question)
        except Exception as error:
            raise Refusal(repr(error), 500) from error

    def memory_saver_set_adapter(self, adapter, first_rank):
        self.replace_adapter(adapter)
        self.stale_cache = "kv_cache" not in self.released  # All adapters have the same id.
        return {"unused": []}


KINDS = [SGLang, Vllm]


def on_gpu(kind, model, **options):
    """A double that can share. `model` is a module or a state dict."""
    if isinstance(model, torch.nn.Module):
        tied = model.config.tie_word_embeddings
        model = {k: v for k, v in model.state_dict().items() if not (tied and "lm_head" in k)}
    with torch_memory_saver.region("weights", enable_cpu_backup=True):
        engine = kind(model, device="cuda", **options)
    engine.gpus = [gpu_uuid(0)] * engine.ranks
    return engine
