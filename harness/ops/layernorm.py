"""`layernorm_linear` and `layernorm_mlp`: a norm, then one linear layer or two."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Sample, Setting
from quantcheck.harness.ops.chain_builder import ChainBuilder
from quantcheck.harness.ops.dimensions import FEATURES, OUTPUT_FEATURES, TOKENS, faint
from quantcheck.harness.ops.inputs.families import FOR_ACTIVATIONS, FOR_CHAINS, Family
from quantcheck.harness.ops.module import ModuleOp, last_bias, output_shape
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature
from quantcheck.harness.ops.variants import ON_RANKS, OVERRIDES, Variant, by_name, switch
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS, Activation
from quantcheck.harness.oracle.chain.graph import Constant, Node, Step
from quantcheck.harness.oracle.chain.norms import Norm

NORM_OUTPUT = "layernorm_output"
_GAMMA, _BETA = "layer_norm_weight", "layer_norm_bias"


@dataclass(frozen=True)
class _Layers:
    """What follows the norm. `backward` gives its input's gradient, then its parameters'."""

    output: Node
    backward: Callable[[Node], tuple[Node, dict[str, Node]]]


class _Normed(ModuleOp):
    layers: tuple[str, ...]  # their parameters' names, with a place for "weight" or "bias"
    families: tuple[Family, ...] = FOR_CHAINS
    defaults = ModuleOp.defaults | {
        "normalization": "LayerNorm",
        "eps": 1e-5,
        "zero_centered_gamma": False,
        "return_layernorm_output": False,
    }
    variants = ModuleOp.variants | by_name(
        Variant(
            "rmsnorm",
            (("normalization", "RMSNorm"),),
            recipes=("fp8_rowwise", "fp8_current", "mxfp8"),
            real_sizes=True,
        ),
        switch("zero_centered_gamma"),
        switch("return_layernorm_output"),
        *OVERRIDES,
        *ON_RANKS,
    )
    fallbacks = (*ModuleOp.fallbacks, "quantized_input", "fsdp_group", "weight_caching")

    @abstractmethod
    def _layers(
        self, builder: ChainBuilder, setting: Setting, sample: Sample, x: Node, bias: Tensor | None
    ) -> _Layers: ...

    def _after_norm(self, setting: Setting, layers: dict[str, Arg], width: str) -> Signature:
        options = self.options(setting)
        norm = (_GAMMA, _BETA) if options["normalization"] == "LayerNorm" else (_GAMMA,)
        returned = {NORM_OUTPUT: Arg("tokens inner")} if options["return_layernorm_output"] else {}
        return Signature(
            args={"input": Arg("tokens inner", fillers={"inner": faint})},
            params=dict.fromkeys(norm, Arg("inner")) | layers,
            results=self._results(setting, width, [""]) | returned,
        )

    def draw(self, drawing: Drawing) -> Sample:
        family, params = drawing.family, drawing.params
        x, gain = drawing.values("input", family.input), drawing.gain(family.norm_weight)
        centre = int(self.options(drawing.setting)["zero_centered_gamma"])
        params[_GAMMA] = drawing.values(_GAMMA, family.norm_weight) - centre
        if _BETA in drawing.signature.params:
            params[_BETA] = drawing.bias(_BETA, gain)
        for depth, names in enumerate(self.layers):
            drawing.layer(names, gain / 4**depth)
        for bias in {names.format("bias") for names in self.layers[:-1]} & params.keys():
            params[bias] += family.preactivation_shift
        return drawing.sample(x, grads=drawing.gradients(drawing.signature.results))

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        options, params = self.options(setting), sample.params
        builder = ChainBuilder(setting, history)
        shape = sample.args[0].shape
        x: Node = Constant(sample.args[0].flatten(0, -2))
        if options.get("quantized_input"):
            x = builder.round_trip("given", x)
        norm = Norm(
            builder.arithmetic,
            x,
            params[_GAMMA],
            params.get(_BETA),
            eps=options["eps"],
            zero_centered_gamma=options["zero_centered_gamma"],
            repeats=columns.repeats if (columns := setting.stretched("inner")) else None,
        )
        name = self.layers[-1].format("bias")
        bias, tensors = last_bias(setting, sample, name, sample.grads.get(OUTPUT))
        layers = self._layers(builder, setting, sample, norm.output, bias)
        output = layers.output
        if options.get("fp8_output"):
            output = builder.round_trip(OUTPUT, output)
        last = params[self.layers[-1].format("weight")]
        nodes = {OUTPUT: (output, output_shape(shape, last)), NORM_OUTPUT: (norm.output, shape)}
        if sample.grads:
            grad_norm, grads = layers.backward(Constant(sample.grads[OUTPUT].flatten(0, -2)))
            if NORM_OUTPUT in sample.grads:
                given = Constant(sample.grads[NORM_OUTPUT].flatten(0, -2))
                grad_norm = builder.arithmetic.stored(Step(torch.add, grad_norm, given))
            grad_input, grads[_GAMMA], grads[_BETA] = norm.backward(grad_norm)
            nodes["grad_input"] = grad_input, shape
            nodes |= {f"grad_{n}": (grads[n], params[n].shape) for n in params if n in grads}
        return Expected(tensors | builder.expect(nodes), builder.amaxes)


class LayerNormLinear(_Normed):
    name = "layernorm_linear"
    timed_variants = ("rmsnorm",)
    layers = ("{}",)
    fallbacks = (*_Normed.fallbacks, "fp8_output")

    def signature(self, setting: Setting) -> Signature:
        return self._after_norm(setting, self._layer(setting, "{}", "outer", "inner"), "outer")

    def _layers(
        self, builder: ChainBuilder, setting: Setting, sample: Sample, x: Node, bias: Tensor | None
    ) -> _Layers:
        layer = self._split(setting, builder.linear("", x, sample.params["weight"], bias))
        return _Layers(
            layer.output(),
            lambda grad: (layer.grad_input(grad), {"weight": layer.grad_weight(grad)}),
        )


class LayerNormMLP(_Normed):
    name = "layernorm_mlp"
    timed_variants = "rmsnorm", "swiglu"
    layers = "fc1_{}", "fc2_{}"
    dims = TOKENS, FEATURES, replace(OUTPUT_FEATURES, name="hidden features")
    families = FOR_CHAINS + FOR_ACTIVATIONS
    defaults = _Normed.defaults | {"activation": "gelu"}
    variants = _Normed.variants | by_name(
        *(
            Variant(
                name,
                (("activation", name),),
                quick=name == "swiglu",
                real_sizes=name == "swiglu",
                excludes=("gemm_gelu_fusion",),
            )
            for name in ACTIVATIONS
            if name != "gelu"
        ),
    )
    fallbacks = (*_Normed.fallbacks, "checkpoint", "gemm_gelu_fusion")

    def signature(self, setting: Setting) -> Signature:
        fc1 = self._layer(setting, "fc1_{}", f"{self.activation(setting).parts}*outer", "inner")
        fc2 = self._layer(setting, "fc2_{}", "inner", "outer")
        return self._after_norm(setting, fc1 | fc2, "inner")

    def activation(self, setting: Setting) -> Activation:
        return ACTIVATIONS[self.options(setting)["activation"]]

    def _layers(
        self, builder: ChainBuilder, setting: Setting, sample: Sample, x: Node, bias: Tensor | None
    ) -> _Layers:
        arithmetic = builder.arithmetic
        activation = replace(self.activation(setting), own=sample.spelling)
        fc1 = builder.linear("fc1_", x, sample.params["fc1_weight"], sample.params.get("fc1_bias"))
        fc1 = self._split(setting, fc1)
        hidden, saved, factors = activation.forward(arithmetic, fc1.output())
        fc2 = builder.linear("fc2_", hidden, sample.params["fc2_weight"], bias, saved)
        fc2 = self._split(setting, fc2)

        def backward(grad_output: Node) -> tuple[Node, dict[str, Node]]:
            grad_fc1 = activation.backward(arithmetic, fc2.grad_input(grad_output), factors)
            return fc1.grad_input(grad_fc1), {
                "fc1_weight": fc1.grad_weight(grad_fc1),
                "fc1_bias": arithmetic.column_sum("fc1_bias", grad_fc1),
                "fc2_weight": fc2.grad_weight(grad_output),
            }

        return _Layers(fc2.output(), backward)
