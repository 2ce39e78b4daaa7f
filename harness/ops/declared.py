"""The op that `declare_op` describes: its inputs and its oracle follow from its maths."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch
from quantcheck.harness.ops.base import (
    Drawing,
    Expected,
    GraphPass,
    History,
    Op,
    Sample,
    Setting,
    Work,
)
from quantcheck.harness.ops.dimensions import (
    MANY_FEATURES,
    TOKENS,
    Dimension,
    RealSize,
    block_of,
    each_in_turn,
    past_int32,
)
from quantcheck.harness.ops.inputs.families import FLOORS, FOR_ANY_MATHS, GAUSSIAN, Family
from quantcheck.harness.ops.inputs.layouts import FOR_MATRICES
from quantcheck.harness.ops.marked_maths import MarkedMaths
from quantcheck.harness.ops.signature import Arg, Signature, Sizes
from quantcheck.harness.ops.variants import COMMON, Variant, by_name
from quantcheck.harness.oracle.chain.activations import Activation
from quantcheck.harness.oracle.operand import finite_amax
from quantcheck.harness.spec.errors import Unsupported, UsageError, describe
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.instructions import FLOAT32_SUM
from quantcheck.harness.spec.recipes import RECIPES, Recipe
from quantcheck.harness.spec.user_ops import OpDeclaration

_BLOCKS = (3, 2, 4, 5, 1, 6)  # no two usual sizes alike
_FEW_TOKENS = 16  # beside a dimension that is judged whole
_MOST_VALUES = 2**21  # in a tensor of such a call
_MOST_AT_USUAL_SIZES = 2**26
_SMALLEST = 2.0**-100  # below it, float32 arithmetic loses a tensor's small values
_UNQUANTISED = replace(RECIPES["bf16"], grad_output=None)


class _Outline(NamedTuple):
    roles: Mapping[str, str | None]  # by result: the operand as which it is quantised
    activation: Activation | None
    by_token: bool  # no token's results depend on another, or on its position


class DeclaredOp(Op):
    families = FOR_ANY_MATHS

    def __init__(self, declaration: OpDeclaration) -> None:
        self.declaration, self.name = declaration, declaration.name
        self.has_gemm = self.takes_fixed_weights = bool(declaration.weights)
        self.defaults = dict(declaration.options)
        self.variants = COMMON | by_name(
            *(Variant(name, (*changes.items(),)) for name, changes in declaration.variants.items())
        )
        sizes = zip(declaration.dims[1:], _BLOCKS[1:], strict=False)
        self.dims = TOKENS, *(Dimension(n, n, MANY_FEATURES, usual=usual) for n, usual in sizes)
        is_matrix = len(next(iter(declaration.args.values())).split()) == 2
        self.layouts = FOR_MATRICES if is_matrix else ()
        if "matches" in self.defaults:
            self.graph_pass = GraphPass(lambda options: options["matches"], required=False)
        self._outlines: dict[Variant, _Outline] = {}

    @property
    def identity(self) -> str:
        return self.declaration.identity

    def check(self) -> None:
        """That the maths runs, and gives the declared results, in each variant."""
        for name in self.declaration.variants.keys() & COMMON.keys():
            raise UsageError(f"op {self.name}: `variants`: every op has the variant {name} already")
        for variant in self.variants.values():
            where = f" in the variant {variant.name}" * bool(variant.options)
            try:
                self._outline(variant)
            except Exception as error:
                words = error if isinstance(error, UsageError) else f"it raised {describe(error)}"
                raise UsageError(f"op {self.name}: `maths`{where}: {words}") from None

    def refusal(self, recipe: Recipe) -> str | None:
        return "delayed scaling needs a backward pass" if recipe.stateful else None

    def adjust(self, setting: Setting) -> Setting:
        return replace(setting, recipe=replace(setting.recipe, grad_output=None))

    def activation(self, setting: Setting) -> Activation | None:
        return self._outline(setting.variant).activation

    def meeting(self, setting: Setting, fill: str) -> set[str]:
        return {"input", "weight"} if self.has_gemm else {"input"}

    def signature(self, setting: Setting) -> Signature:
        signature, roles = self._signature(setting), self._outline(setting.variant).roles
        results = {
            name: replace(arg, dtype=FLOAT32, cast=setting.recipe.casts[role])
            if (role := roles[name])
            else arg
            for name, arg in signature.results.items()
        }
        return replace(signature, results=results)

    def draw(self, drawing: Drawing) -> Sample:
        if drawing.family != FLOORS:
            return super().draw(drawing)
        return self._under_the_floor(drawing, super().draw(replace(drawing, family=GAUSSIAN)))

    def suits(self, setting: Setting, family: Family, sample: Callable[[], Sample]) -> bool:
        """Not where float32 would overflow or underflow on the way, or the maths is undefined."""
        if not super().suits(setting, family, sample):
            return False
        made = self._run(setting, sample())[0]
        if not family.nonfinite and not all(each.isfinite().all() for each in made.values):
            return False
        amaxes = list(filter(None, map(finite_amax, made.values)))
        held = max(map(finite_amax, made.marked)) < setting.variant.dtype.max / 2
        return held and all(_SMALLEST < each < FLOAT32.max / 2**16 for each in amaxes)

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        made, results = self._run(setting, sample)
        casts = {name: arg.cast for name, arg in self.signature(setting).results.items()}
        nodes = {name: (made.matrix(each), each.shape) for name, each in results.items()}
        return Expected(made.builder.expect(nodes, casts))

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        calls = each_in_turn(setting.recipe, self.dims, ragged=setting.variant.ragged)
        if setting.variant.past_int32:
            if not self._outline(setting.variant).by_token:
                raise Unsupported(
                    "its tokens depend on each other, so the oracle would need them all"
                )
            calls = past_int32(calls)
        return [self._affordable(setting, self.judgeable(setting, call)) for call in calls]

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        """The maths may sum along any dimension, so at most the tokens can have fillers."""
        whole = [each.key for each in self.dims[self._outline(setting.variant).by_token :]]
        tokens = max(_FEW_TOKENS, setting.recipe.input.block[0])
        others = {each.key: block_of(setting.recipe) for each in self.dims} | {TOKENS.key: tokens}
        return replace(call.whole(*whole) if whole else call, others=others)

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        signature, dtype = self.signature(setting), setting.variant.dtype
        given = sum(each.nbytes for each in (*sample.args, *sample.params.values()))
        written = sum(signature.nbytes(name, sizes, dtype) for name in signature.results)
        return Work(signature.flops(sizes), 0, given + written)

    def _affordable(self, setting: Setting, call: RealSize) -> RealSize:
        def fits(rung: RealSize) -> bool:
            signature, sizes = self._signature(setting), rung.sizes(call=False)
            tensors = *signature.args.values(), *signature.params.values()
            return max(arg.shape(sizes).numel() for arg in tensors) <= _MOST_VALUES

        return next(filter(fits, reversed(ladder := call.ladder())), ladder[0])

    def _signature(self, setting: Setting) -> Signature:
        declared, options = self.declaration, self.options(setting)

        def args(tensors: Mapping[str, str], role: str = "input") -> dict[str, Arg]:
            return {
                name: Arg(" ".join(map(sized, axes.split())), role=role)
                for name, axes in tensors.items()
                if options.get(name, True)
            }

        def sized(axis: str) -> str:
            return "*".join(str(options.get(factor, factor)) for factor in axis.split("*"))

        return Signature(
            args=args(declared.args),
            params=args(declared.params) | args(declared.weights, "weight"),
            results=args(declared.results),
        )

    def _run(self, setting: Setting, sample: Sample) -> tuple[MarkedMaths, dict[str, Tensor]]:
        declared, signature = self.declaration, self._signature(setting)
        assert declared.maths is not None
        absent: dict[str, Any] = dict.fromkeys(
            (*declared.args, *declared.params, *declared.weights)
        )
        tensors = absent | dict(zip(signature.args, sample.args, strict=True)) | {**sample.params}
        made = MarkedMaths(setting, sample.spelling)
        with dispatch.unwatched():
            results = made.run(declared.maths, tensors, self.options(setting))
        if len(results) != len(signature.results):
            names = ", ".join(signature.results)
            raise UsageError(f"it returns {len(results)} tensor(s), and `results` has {names}")
        return made, dict(zip(signature.results, results, strict=True))

    def _outline(self, variant: Variant) -> _Outline:
        if variant not in self._outlines:
            self._outlines[variant] = self._try_out(Setting(_UNQUANTISED, variant, FLOAT32_SUM))
        return self._outlines[variant]

    def _try_out(self, setting: Setting) -> _Outline:
        signature, sizes = self._signature(setting), self.sizes(setting, _FEW_TOKENS + 1)
        for name, arg in {**signature.args, **signature.params, **signature.results}.items():
            if arg.shape(sizes).numel() > _MOST_AT_USUAL_SIZES:
                raise UsageError(f"its {name} has more than 2²⁶ values at the usual sizes, {sizes}")
        rng = torch.Generator().manual_seed(0)
        sample = self.draw(Drawing(setting, signature, GAUSSIAN, sizes, rng))
        (made, results), (_, again) = (self._run(setting, sample) for _ in range(2))
        for name, result in results.items():
            made.stored(result)
            if result.shape != (shape := signature.results[name].shape(sizes)):
                raise UsageError(
                    f"its {name} is {[*result.shape]}, where `results` says {[*shape]} for {sizes}"
                )
            if not result.isfinite().all():
                raise UsageError(f"its {name} is not finite on Gaussian inputs")
            if not torch.equal(result, again[name]):
                raise UsageError(f"its {name} differs between two calls, so it cannot be an oracle")
        roles = {name: made.role_of(result) for name, result in results.items()}
        by_token = self._is_by_token(setting, sample, results)
        return _Outline(roles, next(iter(made.activations), None), by_token)

    def _is_by_token(self, setting: Setting, sample: Sample, results: dict[str, Tensor]) -> bool:
        signature, picked = self._signature(setting), torch.tensor([5, 2, 2, 11])

        def some(tensor: Tensor, arg: Arg) -> Tensor:
            axis = arg.axis(TOKENS.key)
            return tensor if axis is None else tensor.index_select(axis, picked)

        args = tuple(map(some, sample.args, signature.args.values()))
        again = self._run(setting, replace(sample, args=args))[1]
        return all(
            torch.allclose(again[name], some(results[name], arg), rtol=1e-9, atol=0)
            for name, arg in signature.results.items()
        )

    def _under_the_floor(self, drawing: Drawing, usual: Sample) -> Sample:
        """With the gain that takes its first operand with a declared floor to just below that."""
        setting, casts = drawing.setting, drawing.setting.recipe.casts

        def scaled(exponent: float) -> Sample:
            if usual.params:
                params = {name: each * 2.0**exponent for name, each in usual.params.items()}
                return replace(usual, params=params)
            return replace(usual, args=tuple(each * 2.0**exponent for each in usual.args))

        def is_below(exponent: float) -> bool:
            operands = self._run(setting, scaled(exponent))[0].operands
            floored = ((casts[role].floor, each) for role, each in operands if casts[role].floor)
            return next((finite_amax(each) < floor / 2 for floor, each in floored), True)

        low, high = math.log2(_SMALLEST), 0.0
        while high - low > 1 / 2:
            middle = (low + high) / 2
            low, high = (middle, high) if is_below(middle) else (low, middle)
        return scaled(low)
