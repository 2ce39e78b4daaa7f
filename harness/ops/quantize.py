"""`quantize`: f(x[R, C]) gives the dequantised values in float32, or `Quantized` bytes."""

from dataclasses import replace
from typing import Any

from quantcheck.harness.ops.base import Expected, History, Op, Sample, Setting
from quantcheck.harness.ops.dimensions import FEATURES, TOKENS
from quantcheck.harness.ops.inputs import families
from quantcheck.harness.ops.inputs.layouts import FOR_MATRICES
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature
from quantcheck.harness.ops.variants import COMMON, Variant, by_name
from quantcheck.harness.oracle.cast import CastExpectation
from quantcheck.harness.oracle.operand import Operand, copy_name, finite_amax
from quantcheck.harness.oracle.views import View, ViewExpectation, views
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.recipes import ScaleRule

_SECOND_COPY = "columnwise"
_GRADIENT = (("role", "grad_output"),)
_VIEWS = Variant(
    "views",
    recipes=("fp8_current", "fp8_rowwise", "mxfp8"),
    needs_quantization=True,
    keeps_its_sizes=True,
)


class Quantize(Op):
    name = "quantize"
    timed_variants = "columnwise", "both_copies"
    families = families.COMMON + families.FOR_QUANTISERS
    has_gemm = costly = has_baseline = False
    layouts = FOR_MATRICES
    dims = TOKENS, FEATURES
    defaults = Op.defaults | {"role": "input", "columnwise": False, "both_copies": False}
    variants = COMMON | by_name(
        Variant("weight", (("role", "weight"),), recipes=("fp8_current", "fp8_block", "nvfp4")),
        Variant("grad_output", _GRADIENT, recipes=("fp8_current", "nvfp4"), needs_backward=True),
        Variant(
            "columnwise",
            (("columnwise", True),),
            recipes=("fp8_current", "fp8_rowwise", "mxfp8", "nvfp4"),
            real_sizes=True,
        ),
        Variant(
            "both_copies",
            (("both_copies", True),),
            recipes=("fp8_rowwise", "mxfp8", "nvfp4"),
            needs_quantization=True,
            real_sizes=True,
        ),
        Variant("nearest_rounding", _GRADIENT, recipes=("nvfp4",), nearest_rounding=True),
        _VIEWS,
    )

    def options(self, setting: Setting) -> dict[str, Any]:
        if not (chosen := self._views(setting)):
            return super().options(setting)
        role = "weight" if setting.recipe.input.rule is ScaleRule.NONE else "input"
        return super().options(setting) | {"views": tuple(chosen.values()), "role": role}

    def signature(self, setting: Setting) -> Signature:
        options = self.options(setting)
        cast = setting.recipe.casts[options["role"]]
        copies = {
            name: replace(cast, block=cast.block[::-1]) if columnwise else cast
            for name, columnwise in self._copies(setting).items()
        }
        return Signature(
            args={"input": Arg("tokens inner", role=options["role"])},
            results={n: Arg("tokens inner", dtype=FLOAT32, cast=c) for n, c in copies.items()}
            | dict.fromkeys(self._views(setting), Arg("...", dtype=FLOAT32, view=True)),
        )

    def meeting(self, setting: Setting, fill: str) -> set[str]:
        return {self.options(setting)["role"]}

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        x, role = sample.args[0], self.options(setting)["role"]
        (earlier,), cast = history.get(role, (0.0,)), setting.recipe.casts[role]

        def copy(columnwise: bool) -> CastExpectation:
            operand = Operand(x, cast, columnwise=columnwise, earlier_amax=earlier)
            operand = setting.suppose(copy_name(role, columnwise=columnwise), operand)
            return CastExpectation(operand, columnwise)

        copies = {name: copy(columnwise) for name, columnwise in self._copies(setting).items()}
        viewed = {n: ViewExpectation(copies[OUTPUT], v) for n, v in self._views(setting).items()}
        return Expected(copies | viewed, lambda: {role: (finite_amax(x),)})

    def _copies(self, setting: Setting) -> dict[str, bool]:
        """Whether each one's blocks run down the columns."""
        options = self.options(setting)
        return {OUTPUT: options["columnwise"]} | (
            {_SECOND_COPY: True} if options["both_copies"] else {}
        )

    def _views(self, setting: Setting) -> dict[str, View]:
        return views(setting.length(1)) if setting.variant == _VIEWS else {}
