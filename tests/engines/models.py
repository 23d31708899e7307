"""Random Llama checkpoints, so that an engine can start without a download."""

from pathlib import Path

SHAPES = {
    "tiny": {
        "vocab_size": 32000,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "initializer_range": 0.06,
    },
    "1b": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "8b": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "32b": {
        "vocab_size": 152064,
        "hidden_size": 5120,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
    },
}


def write_llama(folder, size="tiny", seed=1, **changes):
    """Returns the folder's name. Only "tiny" gets weights: load others with the dummy format."""
    import tokenizers
    import torch
    import transformers

    shape = SHAPES[size] | changes
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **shape)
    if size != "tiny":
        config.save_pretrained(folder)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)

    vocabulary = {f"w{index}": index for index in range(shape["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def weight_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
