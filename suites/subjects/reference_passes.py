"""The reference's graph passes, as the ops `train_step` and `attention_quant`."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, fx

import quantcheck
from quantcheck import Case, Quantized
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.attention_backends import layer_attention
from quantcheck.reference_impl.formats import FP8_FORMATS, to_fp8
from quantcheck.reference_impl.kernels.static import static_fp8, static_fp8_op, static_nvfp4_op
from quantcheck.reference_impl.llama.config import LlamaConfig, RopeScaling
from quantcheck.reference_impl.llama.conversion import convert_to_fp8, convert_to_nvfp4
from quantcheck.reference_impl.llama.model import Llama, cross_entropy
from quantcheck.reference_impl.passes.compat import operator_of
from quantcheck.reference_impl.passes.inference.manager import PassConfig, PostGradPassManager
from quantcheck.reference_impl.passes.training.pipeline import PipelineStage, pipeline_step
from quantcheck.reference_impl.passes.training.recomputation import checkpoint_each
from quantcheck.reference_impl.passes.training.sharding import gather_on_use
from quantcheck.reference_impl.passes.training.step import TrainStep
from quantcheck.reference_impl.recipes import NVFP4BlockScaling

TRAINING_VARIANTS = (
    "experts",
    "two_layers",
    "pipeline",
    "frozen_weight",
    "unprobed",
    "activation_checkpoint",
    "nearest_rounding",
    "fsdp",
)
FUSION_VARIANTS = (
    "float16",
    "flatten",
    "reshape_chain",
    "identity_slice",
    "slice_scatter",
    "plain_operators",
    "division",
    "mixed_backends",
    "second_user",
    "dynamic_scale",
    "other_dtype",
    "unsupported_backend",
    "all_but_the_last_token",
    "coinciding_sizes",
)


def llama(case: Case) -> Llama:
    sizes = {field.name: case.options[field.name] for field in fields(LlamaConfig)}
    sizes["rope_scaling"] = RopeScaling(*sizes["rope_scaling"])
    with torch.device("meta"):
        model = Llama(LlamaConfig(**sizes))
    for name, param in case.params.items():
        model.get_submodule(name.removesuffix(".weight")).weight = param
    if not case.recipe.quantizes:
        return model
    with hardware.targeting(case.generation):
        try:
            if case.recipe.name == "nvfp4":
                recipe = NVFP4BlockScaling(disable_stochastic_rounding=not case.recipe.stochastic)
                return convert_to_nvfp4(model, recipe, emulate=not case.native)
            return convert_to_fp8(model, case.recipe.name, emulate=not case.native)
        except ValueError as error:
            raise quantcheck.Unsupported(str(error)) from None


def train_step(case: Case, model: Llama | None = None) -> quantcheck.Hooked:
    model = model or llama(case)
    if case.mesh is not None:
        gather_on_use(model, case.mesh.get_group())
    case.probe(dict(model.named_modules()))
    if case.options["activation_checkpoint"]:
        checkpoint_each(*model.layers.values())

    def trace(**settings: Any) -> Callable[..., Any]:
        if case.options["stages"] == 1:
            return TrainStep(model, cross_entropy, **settings)
        *inner, last = model.stages(case.options["stages"])
        stages = [PipelineStage(part, **settings) for part in inner]
        stages.append(PipelineStage(last, cross_entropy, **settings))
        return functools.partial(pipeline_step, stages)

    return quantcheck.Hooked(lambda x, targets: cross_entropy(model(x), targets), trace=trace)


def attention_quant(case: Case) -> quantcheck.Hooked:
    options, quantize = case.options, _quantizer(case)
    backends = ["triton" if fuses else "torch" for fuses in options["backends"]]
    layers = {f"layer{index}": backend for index, backend in enumerate(backends)}

    def call(query: Tensor, *rest: Tensor) -> Any:
        results = []
        for layer, backend in layers.items():
            output = query.new_empty(query.shape)
            layer_attention(query, *rest[:4], output, layer, backend, None, None)
            results.append(quantize(options["between"](output, *rest[4:])))
        results += [output] if options["second_user"] else []
        return results[0] if len(results) == 1 else tuple(results)

    manager = PostGradPassManager(PassConfig(fuse_attention_quant=True), layers)

    def run(graph: fx.Graph) -> int:
        manager(graph)
        return manager.matches[-1]["AttnFusionPass"]

    count, fused = len(layers), options["matches"]
    nodes = {
        layer_attention: (count, count),
        attention_with_output_scale: (0, fused),
        quantizer: (count, count - fused),
    }
    return quantcheck.Hooked(
        call,
        context=functools.partial(hardware.targeting, case.generation),
        rewrite=quantcheck.Rewrite(run, nodes=nodes, misses=lambda: manager.misses),
    )


def attention_with_output_scale(node: fx.Node) -> bool:
    return node.kwargs.get("output_scale") is not None


def quantizer(node: fx.Node) -> bool:
    custom = map(operator_of, (static_fp8_op, static_nvfp4_op))
    return node.target in (*custom, torch.ops.aten.clamp_max.default)


def _quantizer(case: Case) -> Callable[[Tensor], Any]:
    scale, cast = case.scales["output"], case.recipe.input
    if case.recipe.name == "nvfp4":
        return lambda x: Quantized(*static_nvfp4_op(x, scale))
    stored = getattr(torch, cast.format.torch_name), cast.max
    name = next(name for name, known in FP8_FORMATS.items() if (known.dtype, known.max) == stored)

    def measured(x: Tensor) -> Quantized:
        own = x.abs().max().float() / cast.max
        return Quantized(static_fp8_op(x, own, name), own)

    spellings: dict[str, Callable[[Tensor], Any]] = {
        "custom_op": lambda x: static_fp8_op(x, scale, name),
        "multiply": lambda x: static_fp8(x, scale, name),
        "divide": lambda x: to_fp8(x.float() / scale, FP8_FORMATS[name]),
    }
    return measured if case.options["dynamic_scale"] else spellings[case.options["quantizer"]]
