"""What the four module ops share: options, fallbacks, and one linear layer's inputs and oracle."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.ops.base import History, Op, Sample, Setting
from quantcheck.harness.ops.chain_builder import ChainBuilder, ChainedLinear
from quantcheck.harness.ops.dimensions import (
    INPUT_FEATURES,
    OUTPUT_FEATURES,
    TOKENS,
    Dimension,
    zero,
)
from quantcheck.harness.ops.parallel_linear import on_its_ranks
from quantcheck.harness.ops.signature import OUTPUT, Arg
from quantcheck.harness.ops.variants import FOR_MODULES
from quantcheck.harness.oracle.chain.graph import Constant
from quantcheck.harness.oracle.exact import Exactly
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.operand import HADAMARD_RUN, Operand, copy_name, finite_amax
from quantcheck.harness.oracle.prequantized import MergedOperand
from quantcheck.harness.oracle.verdict import Expectation
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.instructions import FLOAT32_SUM
from quantcheck.harness.spec.recipes import Cast, ScaleRule
from quantcheck.harness.spec.workloads import INFER, TRAIN

RETURNED_BIAS = "returned_bias"


class ModuleOp(Op):
    dims: tuple[Dimension, ...] = TOKENS, INPUT_FEATURES, OUTPUT_FEATURES
    defaults = Op.defaults | {
        "bias": True,
        "return_bias": False,
        "fp8_weights": False,
        "weight_caching": False,
        "activation_checkpoint": False,
    }
    variants = FOR_MODULES
    takes_fixed_weights = True
    passes = MappingProxyType({INFER: BASE, TRAIN: BASE})
    fallbacks: tuple[str, ...] = (
        "debug",
        "cpu_offload",
        "delayed_wgrad",
        "fuse_wgrad_accumulation",
        "non_opaque_quantizer",
    )

    def adjust(self, setting: Setting) -> Setting:
        if not self.options(setting).get("backward_override"):
            return setting
        plain = Cast(setting.variant.dtype, ScaleRule.NONE)
        return replace(setting, recipe=replace(setting.recipe, grad_output=plain))

    def arguments(
        self, setting: Setting, sample: Sample, args: tuple[Tensor, ...], *, cached: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        caches = self.options(setting)["weight_caching"]
        return args, {"is_first_microbatch": not cached} if caches else {}

    def _split(self, setting: Setting, layer: ChainedLinear) -> ChainedLinear:
        return on_its_ranks(layer, setting, self.signature(setting).params[f"{layer.prefix}weight"])

    def _layer(self, setting: Setting, names: str, outer: str, inner: str) -> dict[str, Arg]:
        """Its parameters. `names` has a place for "weight" or "bias"."""
        weight = Arg(f"{outer} {inner}", role="weight", fillers={inner: zero})
        bias = {names.format("bias"): Arg(outer)} if self.options(setting)["bias"] else {}
        return {names.format("weight"): weight, **bias}

    def _results(self, setting: Setting, width: str, suffixes: Iterable[object]) -> dict[str, Arg]:
        """The output and, where they are returned, the biases with these suffixes."""
        output = Arg(f"tokens {width}", fillers={"tokens": zero, width: zero})
        returned = suffixes if self.options(setting)["return_bias"] else ()
        return {OUTPUT: output} | {f"{RETURNED_BIAS}{each}": Arg(width) for each in returned}


def output_shape(input_shape: torch.Size, last_weight: Tensor) -> torch.Size:
    return torch.Size((*input_shape[:-1], len(last_weight)))


class SingleLinear:
    """The oracle for a layer whose input and output gradient are given exactly."""

    def __init__(
        self,
        setting: Setting,
        history: History,
        operands: tuple[Tensor, Tensor, Tensor | None],
        suffix: str = "",
        parts: Sequence[Tensor] = (),
    ) -> None:
        self._parts = parts
        self._setting, self._history, self._suffix = setting, history, suffix
        x, weight, grad_output = operands
        self._matrices = {"input": x.flatten(0, -2), "weight": weight}
        if grad_output is not None:
            self._matrices["grad_output"] = grad_output.flatten(0, -2)

    def amaxes(self) -> History:
        return {
            role + self._suffix: (finite_amax(matrix),)
            for role, matrix in self._matrices.items()
            if matrix.numel()
        }

    def output(self, shape: torch.Size, bias: Tensor | None) -> Expectation:
        return self._setting.gemm(self._copy("input"), self._copy("weight"), shape, bias)

    def grad_input(self, shape: torch.Size) -> Expectation:
        copies = self._copy("grad_output"), self._copy("weight", columnwise=True)
        return self._setting.gemm(*copies, shape)

    def grad_weight(self) -> GemmExpectation:
        copies = (self._copy(role, columnwise=True) for role in ("grad_output", "input"))
        return self._setting.gemm(next(copies), next(copies), self._matrices["weight"].shape)

    def _copy(self, role: str, *, columnwise: bool = False) -> Operand:
        matrix, cast = self._matrices[role], self._setting.recipe.casts[role]
        if role == "weight" and len(self._parts) > 1:
            return MergedOperand(self._parts, cast, self._setting.variant.dtype)
        if columnwise and cast.hadamard:
            matrix = F.pad(matrix, (0, 0, 0, -len(matrix) % HADAMARD_RUN))
        earlier = self._history.get(role + self._suffix, (0.0,))[0]
        operand = Operand(matrix, cast, columnwise=columnwise, earlier_amax=earlier)
        return self._setting.suppose(copy_name(role + self._suffix, columnwise=columnwise), operand)


def last_bias(
    setting: Setting,
    sample: Sample,
    name: str,
    grad_output: Tensor | None,
    suffix: str = "",
    *,
    gathered: bool = False,
) -> tuple[Tensor | None, dict[str, Expectation]]:
    """The bias that a module's last GEMM adds, and what is expected of it and its gradient.

    Where it may be `gathered` row by row, torch sums that gradient in the activation dtype.
    """
    bias, returned = sample.params.get(name), RETURNED_BIAS + suffix
    if bias is None:
        return None, {}
    if dict(setting.variant.options).get("return_bias"):
        gradient = {f"grad_{name}": Exactly(sample.grads[returned])} if sample.grads else {}
        return None, {returned: Exactly(bias), **gradient}
    if grad_output is None:
        return bias, {}
    rows = grad_output.flatten(0, -2)
    if not len(rows):
        return bias, {f"grad_{name}": Exactly(torch.zeros_like(bias), or_none=True)}
    builder = ChainBuilder(setting, {})
    if gathered or builder.arithmetic.token_shares > 1:
        total = builder.arithmetic.column_sum(name, Constant(rows), in_dtype=gathered)
        return bias, builder.expect({f"grad_{name}": (total, bias.shape)})
    # A sum over tokens is a GEMM with a row of ones.
    plain = Cast(setting.variant.dtype, ScaleRule.NONE)
    ones, terms = Operand(torch.ones(1, len(rows)), plain), Operand(rows, plain, columnwise=True)
    return bias, {
        f"grad_{name}": GemmExpectation(ones, terms, bias.shape, plain.format, FLOAT32_SUM)
    }
