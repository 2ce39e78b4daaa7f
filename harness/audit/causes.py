"""Why a layer's GEMM is not its recipe's."""

import math

from torch import Tensor

from quantcheck.harness.audit.casts import PLAIN, ROLES, Pair, kind_of
from quantcheck.harness.audit.products import Product, unwatched
from quantcheck.harness.audit.search import Evidence
from quantcheck.harness.judge.diagnosis.flaws import FLAWS, Flaw
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.results.records import Diagnosis
from quantcheck.harness.spec.recipes import Cast

_JUDGED = 4  # flaws, the nearest by a cheap measure
_Hypothesis = tuple[Flaw, tuple[int, ...]]  # with the operands that have it


def other_recipe(gemm: str, expected: Pair, computed: Pair, name: str) -> Diagnosis:
    differing = [i for i, cast in enumerate(computed) if kind_of(cast) != kind_of(expected[i])]
    roles = [ROLES[gemm][index] for index in differing]
    if not differing:
        return Diagnosis(cause="conventions", detail=f"it computes {name}, in other conventions")
    cause = _difference(expected[differing[0]], computed[differing[0]])
    words = "it is not quantised" if not computed.quantizes else f"it computes {name}"
    for role, index in zip(roles, differing, strict=True) if computed.quantizes else ():
        words += f"; its {role} is {kind_of(computed[index])}, and not {kind_of(expected[index])}"
    return Diagnosis(cause=cause, operands=roles, detail=words)


def _difference(expected: Cast, computed: Cast) -> str:
    if PLAIN in (kind_of(computed), kind_of(expected)):
        return PLAIN if kind_of(computed) == PLAIN else "quantised"
    if expected.format is not computed.format:
        return "format"
    return "granularity" if expected.block != computed.block else "scale_rule"


def of_the_result(product: Product, pair: Pair) -> Diagnosis | None:
    with unwatched():
        got = product.got
        legal = product.expectation(pair).legal([got] if got.isfinite().all() else [])
        return beside(got, legal, product.added)


def beside(got: Tensor, legal: Tensor, bias: Tensor | float) -> Diagnosis | None:
    """A NaN, zeros, a gain or an offset, on top of the recipe's result."""
    if not got.isfinite().all():
        return Diagnosis(cause="nan", detail="its result is not finite, though its inputs are")
    if not (got - bias).any():
        return Diagnosis(cause="unwritten", detail="its product is zero")
    if not legal.isfinite().all():
        return None
    allowed = norm(got - legal) / 4
    for offset in (0.0, bias):
        seen, expected = got - offset, legal - offset
        gain = float((seen * expected).sum() / (expected**2).sum())
        if math.isfinite(gain) and norm(seen - gain * expected) <= allowed:
            return Diagnosis(cause="gain", detail=f"it has a constant gain of {gain:.3g}")
    difference = got - legal
    if len(got) >= 16 and norm(difference - difference.mean(dim=0)) <= allowed:
        words = "each output feature is off by a constant, as by a wrong bias"
        return Diagnosis(cause="bias", detail=words)
    return None


def gain_of(product: Product, pair: Pair) -> tuple[float, bool]:
    """And whether the bias has it too."""
    with unwatched():
        legal, found = product.expectation(pair).legal(), []
        for has_bias, offset in ((True, 0.0), (False, product.added)):
            seen, expected = product.got - offset, legal - offset
            gain = float((seen * expected).sum() / expected.square().sum()) or 1.0
            found.append((norm(seen - gain * expected), gain, has_bias))
    return min(found)[1:]


class Flaws:
    """The matrix's hypotheses. One that explained an earlier layer is tried first."""

    def __init__(self) -> None:
        self._last: list[_Hypothesis] = []

    def __call__(self, evidence: Evidence, pair: Pair) -> Diagnosis | None:
        with unwatched():
            found = next((each for each in self._last if _passes(evidence, pair, each)), None)
            found = found or self._search(evidence, pair)
        if found is None:
            return None
        self._last, (flaw, operands) = [found], found
        roles = [ROLES[evidence.gemm][index] for index in operands]
        words = f"{'each of ' * (len(roles) > 1)}its {' and '.join(roles)} {flaw.words}"
        return Diagnosis(cause=flaw.cause, operands=roles, detail=words)

    def _search(self, evidence: Evidence, pair: Pair) -> _Hypothesis | None:
        product = evidence.failing(pair)
        right = product.expectation(pair)
        misfits, start = dict[_Hypothesis, float](), product.misfit(pair)
        for flaw in FLAWS:
            values = [_values(flaw, right.a), _values(flaw, right.b)]
            for operands in ((0,), (1,), (0, 1)):
                if all(values[index] is not None for index in operands):
                    a, b = (
                        values[i] if i in operands else next(each.distinct()).values
                        for i, each in enumerate((right.a, right.b))
                    )
                    assert a is not None
                    assert b is not None
                    misfits[flaw, operands] = product.misfit_of(a @ b.t())
        nearer = sorted(
            (each for each in misfits if misfits[each] < start), key=misfits.__getitem__
        )
        return next((h for h in nearer[:_JUDGED] if _passes(evidence, pair, h)), None)


def _flawed(flaw: Flaw, operand: Operand) -> Operand | None:
    return flaw(operand, lambda training_only: [])


def _values(flaw: Flaw, operand: Operand) -> Tensor | None:
    flawed = _flawed(flaw, operand)
    return next(flawed.legal()).values if flawed else None


def _passes(evidence: Evidence, pair: Pair, hypothesis: _Hypothesis) -> bool:
    flaw, operands = hypothesis

    def alter(*given: Operand) -> tuple[Operand, Operand]:
        a, b = ((i in operands and _flawed(flaw, each)) or each for i, each in enumerate(given))
        return a, b

    def is_right(product: Product) -> bool:
        expectation: GemmExpectation = product.expectation(pair, alter)
        return not expectation.judge([product.got]).problem

    return all(is_right(each) for each in evidence.products if each.suits(pair))
