"""Finding a layer's GEMM by its values, among all the tensors that a step wrote.

A result that lies near the product of two of them is the record that a probe would have made.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.execution.gemm_trace import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from quantcheck.harness.execution.memory_log import Written
from quantcheck.harness.ops.base import Setting
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.verdict import norm

# Each GEMM's operands, by the recipe's name for them, and whether they are summed over their rows.
_OPERANDS = {
    FORWARD: (("input", False), ("weight", False)),
    INPUT_GRADIENT: (("grad_output", False), ("weight", True)),
    WEIGHT_GRADIENT: (("grad_output", True), ("input", True)),
}
# Two FP8 operands, each off by all of half a step, move a product by a quarter of its size.
_NEAR = 0.25
_SKETCH = 16  # candidates are compared by this many random sums of their rows or columns


class Found(NamedTuple):
    """With neither `unquantised` nor `illegal`, the oracle accepts it."""

    compiled: bool
    unquantised: str | None = None  # the operands without whose casts it fits best
    illegal: str | None = None  # or else what the oracle has against it


class _Matrix(NamedTuple):
    values: Tensor
    compiled: bool = False
    codes: bool = False  # of a cast whose input was never stored. Their one scale is not known


_Pair = tuple[_Matrix, _Matrix]


class GemmSearch:
    def __init__(self, setting: Setting, written: Iterable[Written]) -> None:
        self._setting, self._rng = setting, torch.Generator().manual_seed(0)
        casts = setting.recipe.casts.values()
        formats = {cast.format.torch_name for cast in casts if cast.format.bits == 8}
        self._flat: list[_Matrix] = []
        for values, compiled in written:
            raw = values.dtype == torch.uint8  # as TransformerEngine stores FP8
            for each in [values.view(getattr(torch, f)) for f in formats] if raw else [values]:
                if each.is_floating_point() and each.dtype != torch.float4_e2m1fn_x2:
                    self._flat.append(_Matrix(each.float(), compiled, each.itemsize == 1))

    def find(
        self, role: str, weight: Tensor, gradient: Tensor | None, counts: Sequence[int]
    ) -> Found | None:
        """`counts` are the rows of each expert, or of a dense layer. None if nothing is near."""
        weight = weight.detach().cpu().float().reshape(-1, *weight.shape[-2:])
        if len(counts) != len(weight):  # without its router's probe, which `numerics` reports
            return None
        if role == WEIGHT_GRADIENT:
            assert gradient is not None
            matches = self._sums_over_rows(gradient.cpu().float().reshape(weight.shape), counts)
        else:
            matches = self._products_with(weight, role, counts)
        legal = illegal = None
        for result, pairs in matches:
            got = result.values.to(self._setting.dtype).double()
            fits = [_Fit(self._setting, role, pair, got, counts) for pair in pairs]
            fits = [fit for fit in fits if fit.distance <= _NEAR * norm(got)]
            fits.sort(key=lambda fit: fit.distance)
            unquantised = min(filter(None, (fit.without_a_cast() for fit in fits)), default=None)
            # Once a result is legal, only one that was computed beside it without a cast counts.
            if not fits or (legal and not unquantised):
                continue
            if not all(fit.problem for fit in fits):
                legal = legal or Found(result.compiled)
            elif unquantised:
                return Found(result.compiled, unquantised=unquantised[1])
            else:
                illegal = illegal or Found(result.compiled, illegal=fits[0].problem)
        return legal or illegal

    def _products_with(
        self, weight: Tensor, role: str, counts: Sequence[int]
    ) -> Iterator[tuple[_Matrix, list[_Pair]]]:
        factors, rows = weight.mT if role == FORWARD else weight, sum(counts)
        operands = self._matrices(rows, factors.shape[1])
        results = [each for each in self._matrices(rows, factors.shape[2]) if not each.codes]
        if not operands or not results:
            return
        # Each expert's rows are summed apart, and then multiplied by its own weight.
        mixing = self._mixing(rows)
        apart = torch.block_diag(*mixing.split(list(counts), dim=1))
        mixed = torch.stack([apart @ each.values for each in operands])
        products = (mixed.unflatten(1, (-1, _SKETCH)) @ factors).sum(dim=1)
        near = _aligned(torch.stack([mixing @ each.values for each in results]), products)
        for result, hits in zip(results, near.tolist(), strict=True):
            if any(hits):
                yield result, [(a, _Matrix(weight)) for a in itertools.compress(operands, hits)]

    def _sums_over_rows(
        self, gradient: Tensor, counts: Sequence[int]
    ) -> Iterator[tuple[_Matrix, list[_Pair]]]:
        """The experts' gradients add up to the product over all rows."""
        groups, outer, inner = gradient.shape
        firsts, seconds = (self._matrices(sum(counts), width) for width in (outer, inner))
        if not firsts or not seconds:
            return
        left, right = self._mixing(outer), self._mixing(inner).t()
        products = torch.einsum(
            "air,brj->abij",
            torch.stack([left @ each.values.t() for each in firsts]),
            torch.stack([each.values @ right for each in seconds]),
        )
        hits = _aligned((left @ gradient.sum(dim=0) @ right)[None], products.flatten(0, 1))[0]
        pairs = list(itertools.compress(itertools.product(firsts, seconds), hits.tolist()))
        for each in self._flat:
            if len(each.values) == gradient.numel() and not each.codes:
                for form in each.values.view_as(gradient), each.values.view(groups, inner, -1).mT:
                    if _aligned(form[None], gradient[None]):
                        yield each._replace(values=form), pairs

    def _matrices(self, rows: int, width: int) -> list[_Matrix]:
        """Laid out by rows or by columns. Spare rows may follow."""
        return [
            each._replace(values=form[:rows])
            for each in self._flat
            if len(each.values) >= rows * width and len(each.values) % width == 0
            for form in (each.values.view(-1, width), each.values.view(width, -1).t())
        ]

    def _mixing(self, length: int) -> Tensor:
        return torch.randn(_SKETCH, length, generator=self._rng)


def _aligned(firsts: Tensor, seconds: Tensor) -> Tensor:
    """For each pair, whether one is near a positive multiple of the other."""
    firsts, seconds = (F.normalize(t.flatten(1).double(), eps=1e-300) for t in (firsts, seconds))
    return firsts @ seconds.t() >= math.sqrt(1 - _NEAR**2)


class _Group(NamedTuple):
    """One expert's GEMM, with its operands quantised as the recipe is written."""

    gemm: GemmExpectation
    got: Tensor
    a: Tensor
    b: Tensor

    def off(self, a: Tensor, b: Tensor) -> float:
        return norm(self.got - a @ b.t())


class _Fit:
    """A result as the product of one pair of operands, expert by expert."""

    def __init__(
        self, setting: Setting, role: str, pair: _Pair, result: Tensor, counts: Sequence[int]
    ) -> None:
        self._setting, self._operands, self._grouped = setting, _OPERANDS[role], len(counts) > 1
        self._groups: dict[int, _Group] = {}
        # Weights and their gradients are stacked by expert, and all else has its rows in turn.
        wholes = result, pair[0].values, pair[1].values
        parts = (whole if whole.dim() == 3 else whole.split(list(counts)) for whole in wholes)
        for index, (got, a, b) in enumerate(zip(*parts, strict=True)):
            if not counts[index]:
                continue
            group = self._group(got, a, b)
            if pair[0].codes or pair[1].codes:
                product = group.a @ group.b.t()
                scale = (got * product).sum() / product.square().sum()
                group = self._group(got, *((a * scale, b) if pair[0].codes else (a, b * scale)))
            self._groups[index] = group
        self.distance = math.hypot(*(each.off(each.a, each.b) for each in self._groups.values()))

    @functools.cached_property
    def problem(self) -> str | None:
        for index, group in self._groups.items():
            if problem := group.gemm.judge([group.got]).problem:
                return problem + self._place(index)
        return None

    def without_a_cast(self) -> tuple[float, str] | None:
        """The operands that fit better as they were given, after how far off that still is.

        Each cast that is left out must halve the distance.
        """
        (first, _), (second, _) = self._operands
        for index, group in self._groups.items():
            a, b = group.gemm.a.unquantised, group.gemm.b.unquantised
            left, names = min(
                (2 * group.off(a, group.b), first),
                (2 * group.off(group.a, b), second),
                (4 * group.off(a, b), f"{first} and {second}"),
            )
            if left < group.off(group.a, group.b):
                return left / norm(group.got), f"{names} unquantised{self._place(index)}"
        return None

    def _group(self, got: Tensor, *matrices: Tensor) -> _Group:
        a, b = (
            Operand(matrix, self._setting.recipe.casts[name], columnwise=columnwise)
            for matrix, (name, columnwise) in zip(matrices, self._operands, strict=True)
        )
        gemm = self._setting.gemm(a, b, got.shape)
        return _Group(gemm, got, next(a.legal()).values, next(b.legal()).values)

    def _place(self, index: int) -> str:
        return f", in expert {index}" if self._grouped else ""
