"""`linear`: f(x[..., K]) = x @ weight.T + bias, and its three gradients."""

from collections.abc import Sequence

from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Sample, Setting
from quantcheck.harness.ops.chain_builder import ChainBuilder
from quantcheck.harness.ops.inputs import families
from quantcheck.harness.ops.module import ModuleOp, SingleLinear, last_bias, output_shape
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature
from quantcheck.harness.ops.variants import (
    ON_RANKS,
    OVERRIDES,
    ROW_PARALLEL,
    SAVED_MEMORY,
    WEIGHT_CACHING,
    Variant,
    by_name,
)
from quantcheck.harness.oracle.chain.graph import Constant
from quantcheck.harness.oracle.verdict import Expectation

_MERGED = Variant(
    "merged",
    recipes=("fp8_current", "w8a8_fp8_block", "w4a16_nvfp4"),
    needs_fixed_weights=True,
    keeps_its_sizes=True,
    needs_quantization=True,
)
# As a query, a key and a value projection: quarters of the rows, and gains. No ratio of two
# scales is a power of two, and the largest is neither the first nor the last.
_PARTS = ((2, 1.0), (1, 2.0**1.7), (1, 2.0**-1.4))


class Linear(ModuleOp):
    name = "linear"
    families = families.COMMON + families.FOR_GEMMS
    costly, is_a_layer = False, True
    variants = ModuleOp.variants | by_name(
        WEIGHT_CACHING, SAVED_MEMORY, _MERGED, *OVERRIDES, *ON_RANKS, ROW_PARALLEL
    )
    fallbacks = (
        *ModuleOp.fallbacks,
        "distributed_weights",
        "quantized_input",
        "fsdp_group",
        "fp8_output",
    )

    def signature(self, setting: Setting) -> Signature:
        return Signature(
            args={"input": Arg("tokens inner")},
            params=self._layer(setting, "{}", "outer", "inner"),
            results=self._results(setting, "outer", [""]),
        )

    def draw(self, drawing: Drawing) -> Sample:
        x = drawing.values("input", drawing.family.input)
        drawing.layer("{}", drawing.gain(drawing.family.input))
        if drawing.setting.variant == _MERGED:
            parts = self.parts(drawing.setting, drawing.params["weight"])
            for part, (_, gain) in zip(parts, _PARTS, strict=True):
                part.mul_(gain)
        return drawing.sample(x, grads=drawing.gradients(drawing.signature.results))

    def parts(self, setting: Setting, weight: Tensor) -> Sequence[Tensor]:
        rows = [len(weight) // 4 * quarters for quarters, _ in _PARTS]
        return weight.split(rows) if setting.variant == _MERGED else [weight]

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        x, weight, grad_output = sample.args[0], sample.params["weight"], sample.grads.get(OUTPUT)
        shape = output_shape(x.shape, weight)
        bias, tensors = last_bias(setting, sample, "bias", grad_output)
        if setting.variant.parallelism or setting.variant in OVERRIDES:
            return self._as_a_chain(setting, sample, history, bias, tensors)
        parts = self.parts(setting, weight)
        layer = SingleLinear(setting, history, (x, weight, grad_output), parts=parts)
        tensors[OUTPUT] = layer.output(shape, bias)
        if grad_output is not None:
            tensors |= {"grad_input": layer.grad_input(x.shape), "grad_weight": layer.grad_weight()}
        if not self.options(setting).get("fp8_output"):
            return Expected(tensors, layer.amaxes)
        builder = ChainBuilder(setting, history)
        output = builder.linear("", Constant(x.flatten(0, -2)), weight, bias).output()
        tensors |= builder.expect({OUTPUT: (builder.round_trip(OUTPUT, output), shape)})
        return Expected(tensors, lambda: {**builder.amaxes(), **layer.amaxes()})

    def _as_a_chain(
        self,
        setting: Setting,
        sample: Sample,
        history: History,
        bias: Tensor | None,
        of_the_bias: dict[str, Expectation],
    ) -> Expected:
        x, weight, builder = sample.args[0], sample.params["weight"], ChainBuilder(setting, history)
        layer = self._split(setting, builder.linear("", Constant(x.flatten(0, -2)), weight, bias))
        nodes = {OUTPUT: (layer.output(), output_shape(x.shape, weight))}
        if sample.grads:
            grad_output = Constant(sample.grads[OUTPUT].flatten(0, -2))
            nodes["grad_input"] = layer.grad_input(grad_output), x.shape
            nodes["grad_weight"] = layer.grad_weight(grad_output), weight.shape
        return Expected(of_the_bias | builder.expect(nodes), builder.amaxes)
