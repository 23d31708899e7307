"""A very small random Llama with a tokenizer."""

import tokenizers
import torch
import transformers

TOKENS = 512


def write_llama(folder):
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=TOKENS,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(TOKENS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", eos_token="w2"
    ).save_pretrained(folder)
    return str(folder)
