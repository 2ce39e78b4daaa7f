"""A Hugging Face model of any architecture, and a call for it. None of its own code runs."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.audit import texts
from quantcheck.harness.audit.checkpoint.files import shard_files
from quantcheck.harness.audit.extras import library
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.spec.errors import UsageError

_OWN_TEXT = (
    "A number format with few bits cannot hold every value, so each tensor is divided by a scale "
    "before it is rounded. The scale is chosen so that the largest value just fits. When a few "
    "values are far larger than the rest, the others are left with only a handful of steps, and "
    "the smallest become zero. Smaller blocks limit that damage, at the price of more scales to "
    "store. In 2024, 8 bits were common for weights and activations alike, and 4 for weights alone."
)


def _loaded(kind: Any, part: str, source: str, **settings: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **settings)
    except Exception as error:  # the hub, safetensors and the parsers each have their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if "custom code" in cause:
            cause = "it needs code of its own, which an audit does not run"
        raise UsageError(f"cannot load the {part} of {source}: {cause}") from None


def load_model(source: str, dtype: str) -> Any:
    transformers = library("transformers")
    transformers.logging.disable_progress_bar()
    if Path(source).is_dir():
        shard_files(Path(source))  # for its message
    config = _loaded(transformers.AutoConfig, "configuration", source)
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    known = (
        k for k in named if isinstance(k, type) and issubclass(k, transformers.PreTrainedModel)
    )
    kind = next(known, transformers.AutoModel)
    model, report = _loaded(kind, "weights", source, dtype=dtype, output_loading_info=True)
    if lacking := sorted(report["missing_keys"]):
        raise UsageError(f"{source} lacks {len(lacking)} weight(s), such as {lacking[0]}")
    if unused := sorted(key for key in report["unexpected_keys"] if "scale" in key):
        raise UsageError(
            f"transformers does not know the format of {source}, and would leave out {unused[0]}. "
            "Without --text, --questions, --mode and --target, its weights are read directly"
        )
    return model


def load_tokenizer(source: str) -> Any:
    tokenizer = _loaded(library("transformers").AutoTokenizer, "tokenizer", source)
    if not texts.tokens_of(tokenizer, "a"):  # for a folder without one, it makes an empty one
        raise UsageError(f"{source} has no tokenizer")
    return tokenizer


def reads_text(model: Any) -> bool:
    return bool(model.main_input_name == "input_ids")


def writes_text(model: Any) -> bool:
    return reads_text(model) and model.can_generate() and not model.config.is_encoder_decoder


def positions_of(model: Any) -> int | None:
    found = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return found if isinstance(found, int) and found > 0 else None


def text_windows(model: Any, tokenizer: Any, path: Path | None, window: int, most: int) -> Tensor:
    """A short text is one window."""
    tokens = texts.tokens_of(tokenizer, texts.read_text(path, window * most) if path else _OWN_TEXT)
    if len(tokens) < 2:
        raise UsageError(f"{path} has {len(tokens)} token(s), and an audit needs 2")
    window = min(
        window,
        len(tokens) + len(texts.opening_of(tokenizer)),
        (positions_of(model) or window + 2) - 2,
    )
    windows = texts.windows_of(tokenizer, tokens, window, most)
    if windows.max() >= model.get_input_embeddings().num_embeddings:
        raise UsageError(f"the tokenizer of {model.name_or_path} has more tokens than its model")
    return windows


def call_for(model: Any, tokens: Tensor | None, window: int) -> Call:
    """With those tokens, or else with random inputs of the sizes that its configuration names."""
    config, name, rng = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    given: dict[str, Any] = {}
    if reads_text(model):
        size = 1, min(window, (positions_of(model) or window + 2) - 2)
        count = model.get_input_embeddings().num_embeddings
        given[name] = torch.randint(count, size, generator=rng) if tokens is None else tokens[None]
    else:
        given[name] = torch.randn(_shape(model), generator=rng).to(model.dtype)
    if hasattr(config, "vision_config") and type(model).__name__.endswith(
        ("CLIPModel", "SiglipModel")
    ):
        given["pixel_values"] = torch.randn(_image(config.vision_config), generator=rng).to(
            model.dtype
        )
    if (
        config.is_encoder_decoder
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
    ):
        given["decoder_input_ids"] = given[name] if reads_text(model) else torch.arange(32)[None]
    if "use_cache" in inspect.signature(model.forward).parameters:
        given["use_cache"] = False
    return Call(
        **{key: v.to(model.device) if isinstance(v, Tensor) else v for key, v in given.items()}
    )


def _shape(model: Any) -> tuple[int, ...]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        return _image(getattr(config, "encoder", None) or config)
    if name == "input_values":
        return 1, 16_000  # a second of sound
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return 1, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 1500)
    raise UsageError(
        f"{model.name_or_path} takes {name}, which the command cannot make up: call "
        "quantcheck.audit(model, call) with a call of your own"
    )


def _image(config: Any) -> tuple[int, ...]:
    size = getattr(config, "image_size", 224)
    return 1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
