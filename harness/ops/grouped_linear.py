"""`grouped_linear`: f(x[M, K], m_splits) gives each run of rows to a linear layer of its own."""

import zlib
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Sample, Setting
from quantcheck.harness.ops.dimensions import EXPERTS, Dimension, RealSize, block_of
from quantcheck.harness.ops.inputs.families import COMMON, FOR_EXPERTS, FOR_GEMMS
from quantcheck.harness.ops.inputs.layouts import FOR_MATRICES
from quantcheck.harness.ops.module import ModuleOp, SingleLinear, last_bias, output_shape
from quantcheck.harness.ops.routing import EXPERT_COUNTS, SMALLEST_GROUP, route, with_groups
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature
from quantcheck.harness.ops.variants import EXPERT_PARALLEL, WEIGHT_CACHING, by_name, switch
from quantcheck.harness.oracle.exact import Exactly, Grouped
from quantcheck.harness.oracle.verdict import Expectation


class GroupedLinear(ModuleOp):
    name = "grouped_linear"
    families = COMMON + FOR_GEMMS + FOR_EXPERTS
    dims = *ModuleOp.dims, EXPERTS
    layouts = FOR_MATRICES
    is_a_layer = True
    defaults = ModuleOp.defaults | {"num_gemms": 4, "host_splits": False}
    variants = ModuleOp.variants | by_name(
        WEIGHT_CACHING, switch("host_splits"), *EXPERT_COUNTS, EXPERT_PARALLEL
    )
    fallbacks = (
        *ModuleOp.fallbacks,
        "distributed_weights",
        "output_buffers",
        "single_grouped_parameter",
        "save_original_input",
    )

    def signature(self, setting: Setting) -> Signature:
        experts = range(self.options(setting)["num_gemms"])
        layers = (self._layer(setting, f"{{}}{index}", "outer", "inner") for index in experts)
        return Signature(
            args={"input": Arg("tokens inner"), "splits": Arg("num_gemms", counts="tokens")},
            params={name: param for layer in layers for name, param in layer.items()},
            results=self._results(setting, "outer", experts),
        )

    def arguments(
        self, setting: Setting, sample: Sample, args: tuple[Tensor, ...], *, cached: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        options, (x, splits) = self.options(setting), args
        keywords = super().arguments(setting, sample, args, cached=cached)[1]
        if options.get("output_buffers"):
            for name, width in (("out", len(sample.params["weight0"])), ("dgrad_out", x.shape[1])):
                keywords[name] = x.new_full((len(x), width), torch.nan, dtype=setting.dtype)
        return (x, sample.args[1].tolist() if options["host_splits"] else splits), keywords

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        return with_groups(call, self.options(setting)["num_gemms"])

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        is_grouped = dimension.key == "tokens"
        return block_of(setting.recipe) if is_grouped else super().unit_of(setting, dimension)

    def draw(self, drawing: Drawing) -> Sample:
        family, splits = drawing.family, self._route(drawing)
        # Neighbours differ by no power of two, so that a scale which they share shows.
        gains = 2.0 ** (0.7 * (torch.arange(len(splits)) % 3 - 1) * (family.bias))
        by_row = gains.repeat_interleave(splits)[:, None]
        x = drawing.values("input", family.input) * by_row
        grads = {name: grad / by_row for name, grad in drawing.gradients([OUTPUT]).items()}
        for index, gain in enumerate(gains):
            drawing.layer(f"{{}}{index}", drawing.gain(family.input))
            drawing.params[f"weight{index}"] /= gain
        grads |= drawing.gradients(list(drawing.signature.results)[1:])
        return drawing.sample(x, splits, grads=grads)

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        x, counts = sample.args[0], sample.args[1].tolist()
        shape = output_shape(x.shape, sample.params["weight0"])
        grads = sample.grads[OUTPUT].split(counts) if sample.grads else [None] * len(counts)
        tensors: dict[str, Expectation] = {}
        outputs, grad_inputs, layers = {}, {}, []
        for index, (rows, grad) in enumerate(zip(x.split(counts), grads, strict=True)):
            weight = sample.params[f"weight{index}"]
            layers.append(layer := SingleLinear(setting, history, (rows, weight, grad), str(index)))
            bias, of_bias = last_bias(
                setting, sample, f"bias{index}", grad, str(index), gathered=True
            )
            tensors |= of_bias
            if not len(rows):
                tensors[f"grad_weight{index}"] = Exactly(torch.zeros_like(weight), or_none=True)
                continue
            outputs[index] = layer.output(torch.Size((len(rows), shape[1])), bias)
            if grad is not None:
                grad_inputs[index] = layer.grad_input(rows.shape)
                tensors[f"grad_weight{index}"] = layer.grad_weight()
        tensors[OUTPUT] = Grouped(outputs, counts, shape)
        tensors["grad_input"] = Grouped(grad_inputs, counts, x.shape)
        return Expected(tensors, lambda: {k: v for one in layers for k, v in one.amaxes().items()})

    def _route(self, drawing: Drawing) -> Tensor:
        setting, family, rng = drawing.setting, drawing.family, drawing.rng
        options, tokens = self.options(setting), drawing.sizes["tokens"]
        if rows := setting.stretched("tokens"):
            return rows.groups
        if options["host_splits"]:
            # A CUDA graph is recorded for each list of splits, so few families may differ.
            seed = zlib.crc32(f"{family.experts}/{tokens}".encode())
            rng = torch.Generator().manual_seed(seed)
        unit = min(max(SMALLEST_GROUP, setting.recipe.input.block[1]), tokens)
        unit = 1 if setting.variant.ragged else unit
        takes_turns = family in self.families and not options["host_splits"]
        turn = self.families.index(family) if takes_turns else 0
        return route(family, options["num_gemms"], tokens, unit, turn, rng)
