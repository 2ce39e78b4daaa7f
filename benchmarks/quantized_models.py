"""Real models, and the libraries' own ways of quantising them, for `benchmarks.audits`."""

import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantcheck.harness.audit.quantizing import as_linear

_TOKENS = 128
_TEXT = Path(__file__).parents[1] / "docs" / "concepts" / "numerics.md"
Call = tuple[Tensor]


class Loaded(NamedTuple):
    model: Any
    call: Call
    calibration: Call  # other data


class Config(NamedTuple):
    recipe: str  # that the audit must find
    apply: Callable[[Any, Call], None]
    target: str | None = None  # the GPU that it needs, which is simulated


def _language_model(name: str) -> Loaded:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(_TEXT.read_text(), return_tensors="pt", verbose=False).input_ids
    first, second = tokens.split(_TOKENS, dim=1)[:2]
    return Loaded(model, (first,), (second,))


def _vision_transformer() -> Loaded:
    import transformers

    kind = transformers.AutoModelForImageClassification
    model = kind.from_pretrained("google/vit-base-patch16-224", dtype=torch.bfloat16)
    first, second = (torch.rand(2, 1, 3, 224, 224) * 2 - 1).bfloat16()
    return Loaded(model, (first,), (second,))


class _Experts(nn.Module):
    """As `nn.Linear`, which is all that quanto and compressed-tensors take."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.up, self.down = (
            nn.ModuleList(map(_linear, stack))
            for stack in (stacked.gate_up_proj, stacked.down_proj)
        )

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            gate, up = self.up[expert](x[tokens]).chunk(2, dim=-1)
            y = self.down[expert](nn.functional.silu(gate) * up)
            total = total.index_add(0, tokens, (y * weights[tokens, places, None]).to(x.dtype))
        return total


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    return layer


def _mixtral() -> Loaded:
    """With random weights."""
    import transformers

    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_local_experts": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **counts))
    for block in model.model.layers:
        block.mlp.experts = _Experts(block.mlp.experts)
    first, second = torch.randint(1024, (2, 1, _TOKENS))
    return Loaded(model.bfloat16().eval(), (first,), (second,))


MODELS: dict[str, Callable[[], Loaded]] = {
    "SmolLM2-135M": lambda: _language_model("HuggingFaceTB/SmolLM2-135M"),
    "GPT-2": lambda: _language_model("openai-community/gpt2"),
    "ViT-B/16": _vision_transformer,
    "Mixtral": _mixtral,
}


def is_taken(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear) and name not in ("lm_head", "classifier")


def _training(name: str) -> Callable[[Any, Call], None]:
    def apply(model: Any, calibration: Call) -> None:
        from torchao import float8

        config = float8.Float8LinearConfig.from_recipe_name(name)
        config = dataclasses.replace(config, emulate=True)
        float8.convert_to_float8_training(model.train(), config=config, module_filter_fn=is_taken)

    return apply


def _serving(make: Callable[[Any], Any]) -> Callable[[Any, Call], None]:
    def apply(model: Any, calibration: Call) -> None:
        api = importlib.import_module("torchao.quantization")
        config = make(api)
        config.set_inductor_config = False
        api.quantize_(model, config, filter_fn=is_taken)

    return apply


def _mxfp8(api: Any) -> Any:
    from torchao.prototype.mx_formats.inference_workflow import MXDynamicActivationMXWeightConfig
    from torchao.quantization.quantize_.common import KernelPreference

    return MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED)


def _quanto(weights: str) -> Callable[[Any, Call], None]:
    def apply(model: Any, calibration: Call) -> None:
        from optimum import quanto

        quanto.quantize(model, weights=getattr(quanto, weights), exclude=["lm_head", "classifier"])
        quanto.freeze(model)

    return apply


def _preset(name: str, **weights: Any) -> Callable[[Any, Call], None]:
    """compressed-tensors' observers are in another package, so this takes minima and maxima."""

    def apply(model: Any, calibration: Call) -> None:
        from compressed_tensors import quantization

        from quantcheck.suites.subjects.compressed_tensors_presets import calibrator

        scheme, inputs = quantization.preset_name_to_scheme(name, ["Linear"]), {}
        scheme.weights = scheme.weights.model_copy(update=weights)
        layers = [module for path, module in model.named_modules() if is_taken(module, path)]
        hooks = [m.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]})) for m in layers]
        with torch.no_grad():
            model(*calibration)
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            quantization.initialize_module_for_quantization(layer, scheme, force_zero_point=False)
            layer.weight_scale.data, _, whole = calibrator(scheme.weights)(layer.weight.detach())
            if whole is not None:
                layer.weight_global_scale.data = whole
            if hasattr(layer, "input_scale"):
                layer.input_scale.data = calibrator(scheme.input_activations)(inputs[layer])[0]
            layer.quantization_status = quantization.QuantizationStatus.FROZEN

    return apply


CONFIGS = {
    "torchao tensorwise": Config("fp8_current", _training("tensorwise")),
    "torchao rowwise": Config("fp8_rowwise", _training("rowwise")),
    "torchao FP8 weights": Config("w8a16_fp8", _serving(lambda q: q.Float8WeightOnlyConfig())),
    "torchao FP8 rows": Config(
        "w8a8_fp8",
        _serving(lambda q: q.Float8DynamicActivationFloat8WeightConfig(granularity=q.PerRow())),
        "sm90",
    ),
    "torchao INT8": Config(
        "w8a8_int8", _serving(lambda q: q.Int8DynamicActivationInt8WeightConfig())
    ),
    "torchao MXFP8": Config("mxfp8", _serving(_mxfp8)),
    "quanto INT8": Config("unquantised+int8-row", _quanto("qint8")),
    "quanto FP8": Config("w8a16_fp8", _quanto("qfloat8_e4m3fn")),
    "compressed-tensors FP8": Config("fp8_static", _preset("FP8")),
    "compressed-tensors W4A16": Config("unquantised+int4-64", _preset("W4A16", group_size=64)),
    "compressed-tensors NVFP4A16": Config("w4a16_nvfp4", _preset("NVFP4A16")),
}


def quantized(model: Any, config: Config, calibration: Call) -> Any:
    as_linear(model)
    config.apply(model, calibration)
    return model
