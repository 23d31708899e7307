"""A small Llama, with and without peft's adapters."""

import copy

import pytest
import torch

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def llama(seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes | config)
    return transformers.LlamaForCausalLM(config)


def train(model):
    """Changes each trainable parameter, and returns what peft itself merges the model to."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn(parameter.shape).to(parameter)
    return copy.deepcopy(model).cpu().merge_and_unload().state_dict()


def trained(config):
    """A peft model, and what peft itself merges it to."""
    model = peft.get_peft_model(llama(), copy.deepcopy(config))
    return model, train(model)


def assert_serves(engine, expected):
    """`engine` is one of lora_doubles."""
    for name, tensor in engine.served().items():
        torch.testing.assert_close(tensor, expected[name], rtol=1e-4, atol=1e-4)
