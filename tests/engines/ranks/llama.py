"""The model that the ranks hold, and what both engines' ranks can be asked."""

import logging
import os

import torch

from tests import fake_cuda
from tests.rlhf import placements
from tms_integrations import torch_memory_saver as saver

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 100,  # The engines pad this to 128.
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LAYER = {
    **{f"self_attn.{part}_proj": (64, 64) for part in "qkvo"},
    **{"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)},
    **{"input_layernorm": (64,), "post_attention_layernorm": (64,)},
}
SHAPES = {
    "model.embed_tokens.weight": (100, 64),
    **{f"model.layers.{i}.{name}.weight": LAYER[name] for i in range(2) for name in LAYER},
    "model.norm.weight": (64,),
    "lm_head.weight": (100, 64),
}
PART = "model.layers.1.self_attn.k_proj.weight"  # of a fused parameter, on the last stage
WHOLE = "model.layers.1.self_attn.o_proj.weight"


def weights(version):
    """Versions 0, 1 and 2 differ everywhere. A name as the version is 0 with that tensor of 1."""
    if isinstance(version, str):
        return weights(0) | {version: weights(1)[version]}
    generator = torch.Generator().manual_seed(version)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


class LlamaRank:
    """A subclass makes `model` and `draft` in the region "weights", and then calls `learn`."""

    def learn(self):
        """Load each version directly, to know what this rank's share of it looks like."""
        self._known = {}
        for version in (2, 1, PART, WHOLE, 0):
            self.load_directly(version)
            self._known[version] = self._values(self.model)
        with torch.no_grad():
            for parameter in self.draft.parameters():
                parameter.normal_()
        self._draft = self._values(self.draft)
        self._backups = os.environ["TMS_DISK_BACKUP_DIR"]
        self._warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self._warnings.append(record.getMessage())
        logging.getLogger(self.logger_name).addHandler(handler)

    def load_directly(self, version):
        self.model.load_weights(list(weights(version).items()))

    def holds(self, version):
        return torch.equal(self._values(self.model), self._known[version])

    def placement(self):
        """How the plugin finds each of version 0's tensors here. See `placements.described`."""
        return placements.described(self.model, weights(0))

    def has_its_draft(self):
        return torch.equal(self._values(self.draft), self._draft)

    def refuse_backups(self, refuse):
        """On the CPU, every backup goes to disk."""
        os.environ["TMS_DISK_BACKUP_DIR"] = f"{__file__}/folder" if refuse else self._backups

    def fill_gpu(self, full):
        """Only this process finds the GPU full."""
        if full:
            self._failure = fake_cuda.driver().failing("cuMemCreate", times=10**6, error=2)
            self._failure.__enter__()
        else:
            self._failure.__exit__(None, None, None)

    def is_released(self):
        return saver.stats()["weights"].state == "paused"

    def pauses(self):
        return saver.stats()["weights"].pauses

    def new_warnings(self):
        warnings, self._warnings[:] = self._warnings[:], []
        return warnings

    @staticmethod
    def _values(model):
        return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Draft(torch.nn.Linear):
    """Like EAGLE's, it takes names of the target's for parameters of its own."""

    def __init__(self):
        super().__init__(64, 100, bias=False)

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if name == "lm_head.weight":
                self.weight.data.copy_(tensor)
