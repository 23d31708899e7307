"""`tms-integrations demo`."""

import re

import pytest
import torch

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
on_each_device = pytest.mark.parametrize(
    "variables", [pytest.param(NO_GPU, id="cpu"), pytest.param({}, id="gpu", marks=pytest.mark.gpu)]
)


def lines(result, label):
    return re.findall(rf"^{label} +(.*)$", result.stdout, re.MULTILINE)


def assert_passed(result, variables):
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("CPU" if variables else "a captured CUDA graph") in lines(result, "Device")[0]
    before, after = lines(result, "Generated")
    assert before == after
    assert lines(result, "Addresses")[0].endswith("the same")
    assert "paused" in lines(result, "weights")[0] and "paused" in lines(result, "kv_cache")[0]
    return before


@on_each_device
def test_built_in_model(command, variables):
    result = command("demo", **variables)
    tokens = assert_passed(result, variables)
    assert len(set(tokens.split())) > 8, "repeated tokens would show little"
    if variables:  # a GPU's figure includes other processes
        running, paused, resumed = (
            int(lines(result, label)[0].split()[0]) for label in ("Running", "Paused", "Resumed")
        )
        assert running - paused > 250 and resumed - paused > 100


def test_demo_fails_if_the_weights_do_not_come_back(run_python):
    result = run_python(
        """
        import functools, sys
        from tms_integrations import TorchMemorySaver, cli

        TorchMemorySaver.pause = functools.partialmethod(TorchMemorySaver.pause, backup="none")
        sys.exit(cli.main(["demo"]))
        """,
        NO_GPU,
        check=False,
    )
    assert result.returncode == 1
    assert lines(result, "Tokens") == ["DIFFERENT"]
    assert "the tokens changed" in result.stderr


@on_each_device
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_hugging_face_model_gives_the_tokens_of_generate(command, tmp_path, family, variables):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "Question", ":", "What", "is", "the", *(f"w{i}" for i in range(250))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    folder = tmp_path / "my model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    prompt = tokenizer.encode("Question: What is the capital of France?\nAnswer:")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
    result = command("demo", "--model", "~/my model", HOME=tmp_path, **variables)
    assert assert_passed(result, variables) == repr(tokenizer.decode(expected[0, len(prompt) :]))


def test_model_that_cannot_be_loaded_is_named(command, tmp_path):
    pytest.importorskip("transformers")
    result = command("demo", "--model", str(tmp_path), HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert f"cannot load '{tmp_path}'" in result.stderr and "Traceback" not in result.stderr


def test_missing_transformers_comes_with_the_install_line(run_python):
    result = run_python("""
        import sys
        from tms_integrations import cli

        sys.modules["transformers"] = None
        assert cli.main(["demo", "--model", "any"]) == 1
    """)
    assert "pip install 'transformers" in result.stderr
