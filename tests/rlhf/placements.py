"""Checks `placement` against an engine's own models: python -m tests.rlhf.placements ENGINE FOLDER.

It prints, as JSON, how the tensors of each family's checkpoint were found.
"""

import collections
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from tms_integrations._engines.plugin import placement

SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Mistral": {},
    "Qwen2": {"tie_word_embeddings": True},  # It has biases.
    "Qwen3": {},
    "Phi3": {},  # Its checkpoint is fused already.
    "Gemma2": {"hidden_act": "gelu_pytorch_tanh"},
}


def described(model, weights):
    """For each tensor that the model has a use for: "whole", "in part", or the reason for neither.

    `model` holds `weights`. A piece that has other values than the checkpoint's is an error.
    """
    stand_ins = {name: torch.empty_like(one, device="meta") for name, one in weights.items()}
    found = placement.locate(model, stand_ins)
    for name, pieces in found.items():
        if not isinstance(pieces, str):
            for part, place in pieces:
                cut = weights[name].as_strided(part.shape, part.stride(), part.storage_offset())
                assert torch.equal(place, cut), name
            view = placement.whole_view(stand_ins[name], pieces)
            assert view is None or torch.equal(view, weights[name]), name
            found[name] = "in part" if view is None else "whole"
    return found


def sglang_model(folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.utils import get_model_architecture

    config = ModelConfig(str(folder), dtype="float32")
    kind = get_model_architecture(config)[0]
    with mock.patch.dict(sys.modules, {"vllm._custom_ops": mock.Mock()}):
        return kind(config.hf_config)


def vllm_model(folder):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.utils import get_model_cls

    from tests.engines.ranks import vllm_rank

    config = get_current_vllm_config()
    config.model_config = vllm_rank._load_model_config(folder)
    kind, kernels = get_model_cls(config.model_config), {"Attention": vllm_rank.Attention}
    kernels |= dict.fromkeys(["SiluAndMul", "GeluAndMul"], torch.nn.Identity)
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.model_executor.", "vllm.models.")):
            vars(module).update({key: one for key, one in kernels.items() if key in vars(module)})
    return kind(vllm_config=config)


def main(engine, folder):
    import transformers

    with mock.patch("torch.cuda.is_available", return_value=False):
        ranks = importlib.import_module(f"tests.engines.ranks.{engine}_rank")
    (folder / "config.json").write_text(json.dumps(sys.modules[ranks.LlamaRank.__module__].CONFIG))
    mode = {"mode": "direct"} if engine == "vllm" else {}
    _rank = ranks.Rank(0, folder, f"file://{folder}/store", tp=1, pp=1, **mode)  # for its groups
    results = {}
    for family, options in FAMILIES.items():
        config = getattr(transformers, f"{family}Config")(**SIZES | options)
        config.architectures = [f"{family}ForCausalLM"]
        config.save_pretrained(folder / family)
        names = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        weights = {name: torch.randn_like(one) for name, one in names}
        model = {"sglang": sglang_model, "vllm": vllm_model}[engine](folder / family)
        with torch.no_grad():
            model.load_weights(list(weights.items()))
        before = {name: one.clone() for name, one in model.state_dict().items()}
        found = described(model, weights)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
        results[family] = collections.Counter(found.get(name, "unused") for name in weights)
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
