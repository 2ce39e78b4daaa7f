"""Finding the pair of casts that a GEMM computes. One stands only if the verdict passes."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from quantcheck.harness.audit import probes
from quantcheck.harness.audit.casts import (
    FORWARD,
    ROW,
    TENSOR,
    Casts,
    Pair,
    built_in,
    kind_of,
    with_scales,
)
from quantcheck.harness.audit.products import FAR_APART, Probed, Product, unwatched
from quantcheck.harness.audit.quirks import (
    adds,
    as_listed,
    fills_its_range,
    has_odd_points,
    is_rare,
    with_each_constant,
)
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.spec.recipes import RECIPES, UNQUANTISED, Cast

_T = TypeVar("_T")
_KINDS = 9  # of each operand, that are looked at in all their conventions and legal forms
_AS_NEAR = 1.05  # a misfit that is no worse than another
_CASTS = 4  # of each operand, that are then paired
_JUDGED = 6  # of those pairs
_PATIENCE = 4  # searches that fail, before any is left out
_SIMILAR = 1.15
_HOPELESS = 4.0  # times its limit, for the nearest pair
_PLAIN = Pair(UNQUANTISED, UNQUANTISED)


class Fit(NamedTuple):
    template: Pair  # before it was given the layer's own static scales
    pair: Pair
    verdict: Verdict


@dataclass
class Evidence:
    """What one GEMM of one layer has given. A search begins with the first product."""

    gemm: str
    products: Sequence[Product]
    scales: Sequence[float]  # the numbers that the layer holds
    multiply: probes.Multiply | None = None  # any first operand by the second

    def scaled(self, template: Pair) -> Pair:
        """With the static scales that come nearest."""
        first, second = (with_scales(cast, self.scales) for cast in template)
        start, misfit = second[0] if len(second) == 1 else UNQUANTISED, self.products[0].misfit
        a = _least(first, lambda cast: misfit(Pair(cast, start)))
        return Pair(a, _least(second, lambda cast: misfit(Pair(a, cast))))

    def fit(self, template: Pair) -> Fit:
        return Fit(template, pair := self.scaled(template), self._verdict(pair))

    def misfit(self, template: Pair) -> float:
        pair = self.scaled(template)
        return sum(each.least_misfit(pair) for each in self.products if each.label != FAR_APART)

    def ranked(self, templates: Sequence[Pair]) -> list[Pair]:
        """By all products. Of those that are as near, a built-in and a plain one come first."""
        misfits = {each: self.misfit(each) for each in templates}
        near = _AS_NEAR * min(misfits.values())

        def rank(pair: Pair) -> tuple[float, int, int]:
            extras = (
                c.scales_like_input
                + bool(c.static_scale or c.scale_floor)
                + c.stochastic
                + bool(c.static_scale and c.zero_point)
                for c in pair
            )
            places = (list(RECIPES).index(each.name) for each in built_in(pair, self.gemm))
            return max(misfits[pair], near), min(places, default=len(RECIPES)), sum(extras)

        return sorted(misfits, key=rank)

    def failing(self, pair: Pair) -> Product:
        return next((p for p in self.products if p.verdict(pair).problem), self.products[0])

    def forget(self) -> None:
        for product in self.products:
            product.a.forget()
            product.b.forget()

    def _verdict(self, pair: Pair) -> Verdict:
        verdicts = []
        for product in self.products:
            verdicts.append(product.verdict(pair))
            if verdicts[-1].problem:
                return verdicts[-1]
        if self.multiply and (found := probes.block_length(self.multiply, self.products[0], pair)):
            seen, expected = (f"{each} values" if each else "the whole sum" for each in found)
            if seen != expected:
                problem = f"[faint_runs] expected one scale for {expected}, saw one for {seen}"
                return Verdict(None, None, problem)
        return max(verdicts, key=lambda verdict: verdict.share)


class Search:
    """Most layers are alike, so it begins with what has fitted before."""

    def __init__(self) -> None:
        self._fitted: Counter[Pair] = Counter()
        self._failures: list[tuple[Pair, float]] = []  # the nearest pair, and its misfit

    @property
    def usual(self) -> list[Pair]:
        """The commonest first."""
        return [pair for pair, _ in self._fitted.most_common()]

    @property
    def count(self) -> int:
        return self._fitted.total()

    def fit(self, evidence: Evidence, casts: Casts, also: Sequence[Pair] = ()) -> Fit:
        return self.as_before(evidence, casts, also) or self.among(evidence, casts, also)

    def as_usual(self, evidence: Evidence, casts: Casts, also: Sequence[Pair] = ()) -> Fit:
        """As `fit`, but without a search where the commonest pair is among those casts."""
        usual = self.usual[0]
        if not is_among(usual, casts):
            return self.fit(evidence, casts, also)
        return self.as_before(evidence, casts, also) or evidence.fit(usual)

    def as_before(self, evidence: Evidence, casts: Casts, also: Sequence[Pair] = ()) -> Fit | None:
        a, b = casts
        known = [pair for pair in self.usual if is_among(pair, casts) or pair in also]
        if UNQUANTISED in a and UNQUANTISED in b and _PLAIN not in known:
            known.append(_PLAIN)  # every model has such layers
        if len(known) > 1:
            misfits = {each: evidence.products[0].misfit(evidence.scaled(each)) for each in known}
            known = [each for each in known if misfits[each] <= 2 * min(misfits.values())]
        return next((fit for fit in map(evidence.fit, known) if self._passes(fit)), None)

    def among(self, evidence: Evidence, casts: Casts, also: Sequence[Pair] = ()) -> Fit:
        """A pair that passes, or else the nearest. `also` are more pairs to try."""
        if known := self._as_it_failed_before(evidence, casts):
            return known
        # Operands that are rotated only make sense together.
        common = ([cast for cast in each if not is_rare(cast)] for each in casts)
        first, second = casts if casts[0][0].hadamard else _likeliest(evidence, *common)
        pairs = evidence.ranked([*itertools.starmap(Pair, itertools.product(first, second)), *also])
        evidence.forget()
        nearest = evidence.fit(pairs[0])
        if self._passes(nearest):
            return nearest
        is_hopeless = _is_hopeless(nearest.verdict, evidence.products[0])
        others = [] if is_hopeless else _some(pairs[1:], _JUDGED, lambda pair: pair)
        rare = _with_rare_conventions(evidence, casts, pairs) if evidence.gemm == FORWARD else ()
        fits = map(evidence.fit, itertools.chain(others, rare))
        if fit := next(filter(self._passes, fits), None):
            return fit
        self._failures.append((nearest.template, evidence.products[0].misfit(nearest.pair)))
        return nearest

    def _as_it_failed_before(self, evidence: Evidence, casts: Casts) -> Fit | None:
        """Where search after search has failed, one more layer that is just as far off is alike."""
        if len(self._failures) < max(_PATIENCE, self.count):
            return None
        for template, before in self._failures[::-1]:
            if is_among(template, casts):
                misfit = evidence.products[0].misfit(evidence.scaled(template))
                if before / _SIMILAR <= misfit <= before * _SIMILAR:
                    return evidence.fit(template)
        return None

    def _passes(self, fit: Fit) -> bool:
        if not fit.verdict.problem:
            self._fitted[fit.template] += 1
        return not fit.verdict.problem


def is_among(pair: Pair, casts: Casts) -> bool:
    return all(as_listed(cast) in listed for cast, listed in zip(pair, casts, strict=True))


def _with_rare_conventions(evidence: Evidence, casts: Casts, near: list[Pair]) -> Iterator[Pair]:
    """They are too many for the whole search, so they are sought around the `near` pairs."""
    kinds = [{kind_of(pair[side]) for pair in near} for side in (0, 1)]
    late = [cast for cast in casts[0] if has_odd_points(cast) and kind_of(cast) in kinds[0]]
    weights = list(dict.fromkeys(pair.b for pair in near))
    full = (cast for cast in casts[1] if fills_its_range(cast) and cast.block[0] <= 1)
    pairs = [*(Pair(a, b) for a in late for b in weights), *(Pair(near[0].a, b) for b in full)]
    rough = sorted(pairs, key=lambda pair: evidence.products[0].misfit(evidence.scaled(pair)))
    yield from evidence.ranked(rough[: 2 * _JUDGED])[:_JUDGED] if pairs else ()
    best = near[0]
    for turn, side in enumerate((1, 0, 1, 0)):
        # Beside a fine scale, a constant changes so many codes that its kind is not near.
        fine = (c for c in casts[side] if c.format.bits == 8 and c.block in (TENSOR, ROW))
        sought = kinds[side] | {kind_of(each) for each in fine if not each.zero_point}
        listed = (cast for cast in casts[side] if adds(cast) and kind_of(cast) in sought)
        scaled = evidence.scaled(best)
        misfits = {
            cast: evidence.products[0].misfit(scaled.with_side(side, cast))
            for each in listed
            for cast in with_each_constant(each)
        }
        if misfits and min(misfits.values()) <= evidence.products[0].misfit(scaled) * _AS_NEAR:
            nearest = sorted(misfits, key=misfits.__getitem__)[:_JUDGED]
            pairs = [best, *(best.with_side(side, cast) for cast in nearest)]
            best = min(pairs, key=evidence.misfit)
        if turn and any(map(adds, best)):
            yield best
        elif turn:
            return


def _is_hopeless(verdict: Verdict, first: Product) -> bool:
    is_of_a_norm = f"[{first.label}] expected at most" in str(verdict.problem)
    return is_of_a_norm and verdict.share > _HOPELESS


def _some(ranked: Sequence[_T], count: int, casts: Callable[[_T], Sequence[Cast]]) -> list[_T]:
    """The first, and all with power-of-two scales, which only a verdict can tell apart."""
    tied = (each for each in ranked[count:] if all(c.rule.power_of_two for c in casts(each)))
    return [*ranked[:count], *tied]


def _least(casts: Sequence[Cast], misfit: Callable[[Cast], float]) -> Cast:
    return casts[0] if len(casts) == 1 else min(casts, key=misfit)


def _likeliest(
    evidence: Evidence, a: Sequence[Cast], b: Sequence[Cast]
) -> tuple[list[Cast], list[Cast]]:
    """The two operands' errors add, so each is sought in turn, beside the other's nearest form."""
    product, found = evidence.products[0], [list(a), list(b)]
    with unwatched():
        pair, other = _PLAIN, product.a.sample
        for side in (1, 0, 1, 0):
            found[side], other = _nearest(evidence, side, (a, b)[side], pair, other)
            pair = evidence.scaled(pair.with_side(side, found[side][0]))
    first = [each.a for each in evidence.ranked([Pair(cast, found[1][0]) for cast in found[0]])]
    second = [each.b for each in evidence.ranked([Pair(first[0], cast) for cast in found[1]])]
    return _some(first, _CASTS, lambda c: [c]), _some(second, _CASTS, lambda c: [c])


def _nearest(
    evidence: Evidence, side: int, casts: Sequence[Cast], pair: Pair, other: Tensor
) -> tuple[list[Cast], Tensor]:
    """All conventions of one operand's nearest kinds, and the values of the nearest form."""
    product = evidence.products[0]

    def nearest(cast: Cast, forms: int | None) -> tuple[float, Tensor]:
        found = []
        for each in with_scales(cast, evidence.scales):
            operands = product.operands(pair.with_side(side, each))
            # A weight that was read out depends on what the input's cast let through.
            beside = (
                operands[1].unquantised if isinstance(product.b, Probed) and not side else other
            )
            for form in itertools.islice(operands[side].distinct(), forms):
                values = beside @ form.values.t() if side else form.values @ beside.t()
                found.append((product.misfit_of(values), form.values))
        (product.b if side else product.a).forget()
        return min(found, key=lambda each: each[0])

    rough = {cast: nearest(cast, 1)[0] for cast in casts}
    kinds = list(dict.fromkeys(map(kind_of, sorted(casts, key=rough.__getitem__))))[:_KINDS]
    near = [
        cast
        for cast in casts
        if kind_of(cast) in kinds[:1]
        or (kind_of(cast) in kinds and rough[cast] <= 2 * min(rough.values()))
    ]
    exact = {cast: nearest(cast, None) for cast in near}
    near.sort(key=lambda cast: exact[cast][0])
    best = {kind_of(cast) for cast in near if exact[cast][0] <= _AS_NEAR * exact[near[0]][0]}
    return [cast for cast in near if kind_of(cast) in best], exact[near[0]][1]
