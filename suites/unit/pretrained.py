"""A tiny random Llama, saved as a Hugging Face checkpoint."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = [f"w{index}" for index in range(63)]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def save(folder, **changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | changes, max_position_embeddings=128)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(["?", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder
