"""The sizes of real language models, from which a benchmark takes its shapes."""

import json
import re
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.spec.errors import UsageError

_MOST_BYTES = 2**24


class Model(NamedTuple):
    """A size is 0 where the model has no such part."""

    name: str
    dim: int
    hidden: int = 0  # of a dense MLP
    heads: int = 0
    key_value_heads: int = 0
    head_size: int = 128
    vocabulary: int = 0
    experts: int = 0
    expert_hidden: int = 0


_MODELS = (
    Model("llama3_8b", 4096, 14336, heads=32, key_value_heads=8, vocabulary=128256),
    Model("llama3_70b", 8192, 28672, heads=64, key_value_heads=8, vocabulary=128256),
    # Its attention is Llama 3 8B's.
    Model("mixtral_8x7b", 4096, experts=8, expert_hidden=14336),
    # No op has its latent attention.
    Model("deepseek_v3", 7168, 18432, experts=256, expert_hidden=2048),
)
MODELS = MappingProxyType({model.name: model for model in _MODELS})
USUAL_MODELS = tuple(MODELS)[:3]


def find_model(text: str) -> Model:
    """By its name, or from a Hugging Face `config.json` or its folder."""
    if text in MODELS:
        return MODELS[text]
    path = Path(text).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"--model {text} is neither a config.json nor one of {', '.join(MODELS)}")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    name = path.resolve().parent.name if path.name == "config.json" else path.stem
    return _described(re.sub(r"\W", "_", name, flags=re.ASCII) or "model", config, path)


def _described(name: str, config: object, path: Path) -> Model:
    config = config.get("text_config", config) if isinstance(config, dict) else config
    given = config if isinstance(config, dict) else {}

    def size(*keys: str) -> int:
        for key in keys:
            if (value := given.get(key)) is not None:
                if type(value) is not int or not 0 <= value < 10**9:
                    raise UsageError(f"{path}: {key} must be a whole number, and is {value!r}")
                return value
        return 0

    if not (dim := size("hidden_size", "n_embd", "d_model")):
        raise UsageError(f"{path} has no hidden_size, so it describes no transformer")
    hidden = size("intermediate_size", "n_inner", "ffn_dim") or 4 * dim
    heads = 0 if size("kv_lora_rank") else size("num_attention_heads", "n_head")
    experts = size("num_local_experts", "n_routed_experts", "num_experts")
    return Model(
        name,
        dim,
        hidden if size("first_k_dense_replace") or not experts else 0,
        heads,
        heads and (size("num_key_value_heads") or heads),
        size("head_dim") or dim // (heads or 1),
        size("vocab_size"),
        experts,
        experts and (size("moe_intermediate_size") or hidden),
    )
