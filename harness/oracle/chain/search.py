"""The verdict on a chain's results: the search for the nearest legal one, and its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck.harness.oracle.chain.descent import EDGES, Descent
from quantcheck.harness.oracle.chain.graph import SIGNS, Choice, Node, Picks, Reading, Use
from quantcheck.harness.oracle.operand import finite_amax
from quantcheck.harness.oracle.prequantized import dequantised
from quantcheck.harness.oracle.rounding import single, spacing
from quantcheck.harness.oracle.stochastic import compare_draws
from quantcheck.harness.oracle.verdict import (
    MalformedError,
    Result,
    Verdict,
    fallback_hint,
    mismatch,
    norm,
    of_identical_calls,
    ratio,
    shape_problem,
    too_far,
)
from quantcheck.harness.spec.formats import BFLOAT16, Format
from quantcheck.harness.spec.recipes import Cast

# Two quantisations with independent errors lie √2 units apart, so no freedom explains more.
_BEYOND_ANY_FREEDOM = 2.0
# A flip moves a code by one step, and rounding leaves it 1/√12 of a step off on average.
_EVERY_CODE_FLIPPED = math.sqrt(12)
_FEWEST_DRAWS = 8


class Chain:
    """One call's search. Each result is a stage of it, which starts where the last one ended."""

    def __init__(self, dtype: Format, *, rounds_by_block: bool, noisy: bool) -> None:
        self.dtype, self.rounds_by_block = dtype, rounds_by_block
        self.noisy = noisy  # its accumulator is shorter than float32
        self.picks: Picks = {}
        self.matched: Picks = {}  # where the last stage that passed ended
        self.searched: set[Choice] = set()
        self.hasty = False  # the caller will try other inputs before it believes in wrong lines
        self.has_failed = False  # an earlier result has, whose fault the later ones inherit
        self.trials = 0  # the readings that its searches have tried

    def start_from(self, picks: Picks) -> None:
        self.picks = self.matched = picks

    def expect(
        self, name: str, node: Node, shape: torch.Size, cast: Cast | None = None
    ) -> "ChainExpectation":
        return ChainExpectation(self, Use(name, node), shape, cast)

    def settle(self, picks: Picks, *, passed: bool) -> None:
        self.picks = picks
        self.has_failed |= not passed
        if passed:
            self.matched = picks

    def amaxes(self, node: Node) -> tuple[float, ...]:
        """Each that the call may have recorded for an operand, once its results are judged."""
        return tuple(
            finite_amax(single(node.at(Reading(self.picks, sign), form)))
            for sign in SIGNS
            for form in range(node.forms)
        )


@dataclass(frozen=True)
class ChainExpectation:
    chain: Chain
    node: Node
    shape: torch.Size
    cast: Cast | None = None  # by which the result may come quantised

    def decoded(self, draw: Result) -> Result:
        return draw if self.cast is None else dequantised(draw, self.cast, self.shape)

    def judge(self, draws: Sequence[Result]) -> Verdict:
        try:
            draws = list(map(self.decoded, draws))
        except MalformedError as error:
            return Verdict(None, None, str(error))
        legal = self.node.at(Reading(self.chain.picks))
        if not legal.isfinite().all():
            edges = _edges(self.chain.picks)
            if not torch.equal(legal.isfinite(), self.node.at(Reading(edges)).isfinite()):
                self.chain.picks = edges  # a rounding that suited other inputs overflows on these
        results = []
        for draw in draws:
            if problem := shape_problem(draw, self.shape):
                return Verdict(None, None, problem)
            assert isinstance(draw, Tensor)
            results.append(got := draw.double().reshape(legal.shape))
            if not torch.equal(got.isfinite(), self.node.at(Reading(self.chain.picks)).isfinite()):
                picks = Descent(self.node, got, self.chain.dtype).at_edges(self.chain.picks)
                legal = self.node.at(Reading(picks))
                if (wrong := got.isfinite() != legal.isfinite()).any():
                    return Verdict(None, None, mismatch(wrong, got, legal))
                self.chain.picks = picks
        if self.node.random:
            return self._judge_nearest(torch.stack(results))
        verdicts = [self._judge_nearest(results[0][None])]
        for other in results[1:]:
            if _is_doubtful(verdicts[-1]) and not _same(other, results[0]):
                verdicts.append(self._judge_nearest(other[None]))
        return of_identical_calls(verdicts)

    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        if near:
            self.judge(near)
        legal: Tensor = self.node.at(Reading(self.chain.picks))
        return legal.reshape(self.shape)

    def _judge_nearest(self, draws: Tensor) -> Verdict:
        descent = Descent(self.node, draws.mean(dim=0), self.chain.dtype)
        picks, verdict = self._search(draws, descent)
        self.chain.trials += descent.trials
        if verdict.problem and descent.is_spent:
            stop = f"the search stopped at its budget of {descent.trials} trials"
            verdict = replace(verdict, problem=f"{verdict.problem}; {stop}")
        if copy := self._left_unquantised(draws, picks, failed=bool(verdict.problem)):
            fit = f"fits best with {copy} left unquantised"
            problem = f"{verdict.problem}; it {fit}" if verdict.problem else f"the result {fit}"
            verdict = Verdict(verdict.value, verdict.limit, problem, _is_doubtful(verdict))
        self.chain.searched.update(self.node.choices)
        self.chain.settle(descent.paired(picks), passed=not verdict.problem)
        return replace(verdict, searched=True)

    def _search(self, draws: Tensor, descent: Descent) -> tuple[Picks, Verdict]:
        picks = self.chain.picks
        verdict = self._verdict(draws, Reading(picks))
        if verdict.problem and (found := descent.at_edges(picks)) != picks:
            picks, verdict = found, self._verdict(draws, Reading(found))
        if self._is_settled(verdict) or self._is_gross(verdict, draws, picks):
            return picks, verdict
        # Ties break afresh on all inputs, and fitting them would take the whole search each time.
        if self.chain.matched and (loose := self._with_loose_ties(draws, picks)):
            return picks, loose
        if self.chain.noisy:
            for found in descent.steepest(picks):
                picks, verdict = found, self._verdict(draws, Reading(found))
                if not verdict.problem and self._is_settled(verdict):
                    break
            if self._will_do(verdict):
                return picks, verdict
        for found in descent.widening(
            picks, self.chain.searched, thorough=not self.chain.has_failed
        ):
            if found != picks:
                nearer = self._verdict(draws, Reading(found))
                if verdict.problem or not nearer.problem:
                    picks, verdict = found, nearer
                if (
                    verdict.problem
                    and self.chain.matched
                    and (loose := self._with_loose_ties(draws, picks))
                ):
                    return picks, loose
            if not verdict.problem:
                return picks, verdict
        if self.chain.rounds_by_block:
            verdict = self._verdict(draws, Reading(picks, loose_ties=True))
        return picks, verdict

    def _is_gross(self, verdict: Verdict, draws: Tensor, picks: Picks) -> bool:
        """Where quantising costs nothing, a float32 bias that passes through bfloat16 looks so."""
        if _excess(verdict) < _EVERY_CODE_FLIPPED:
            return False
        legal = self.node.at(Reading(picks))
        return norm(draws[0] - legal) > norm(spacing(legal, BFLOAT16))

    def _with_loose_ties(self, draws: Tensor, picks: Picks) -> Verdict | None:
        """Where that is good enough."""
        if not self.chain.rounds_by_block:
            return None
        verdict = self._verdict(draws, Reading(picks, loose_ties=True))
        return verdict if self._will_do(verdict) else None

    def _is_settled(self, verdict: Verdict) -> bool:
        """A wrong guess at the last rounding alone uses more than half of the limit."""
        return self._will_do(verdict) and (self.node.random or verdict.share <= 1 / 2)

    def _will_do(self, verdict: Verdict) -> bool:
        return not verdict.problem or (bool(verdict.suspects) and self.chain.hasty)

    def _left_unquantised(self, draws: Tensor, picks: Picks, *, failed: bool) -> str | None:
        """One operand's noise can hide within wide limits, but not its direction."""
        got, legal = draws.mean(dim=0), self.node.at(Reading(picks))
        rounding = norm(spacing(legal, self.chain.dtype)) / 2
        if legal.dim() < 2 or norm(got - legal) <= rounding:
            return None
        distances = {}
        for copy in self.node.copies:
            noise = self.node.at(Reading(picks, left_out=copy)) - legal
            along = float(((got - legal) * noise).nansum())
            # A correct result lies at 0 along the noise, and one without it at 1.
            is_along = norm(noise) > 2 * rounding and along > 0.75 * norm(noise) ** 2
            if is_along and along > self._by_chance(picks, noise, len(draws)):
                distances[copy] = norm(got - legal - noise)
        best = min(distances, key=distances.__getitem__, default=None)
        # A gross error lies a little along any direction.
        return None if failed and best and distances[best] > 0.95 * norm(got - legal) else best

    def _by_chance(self, picks: Picks, direction: Tensor, count: int) -> float:
        """How far along it the mean of so many correct results may lie.

        An operand that matters little only flips later codes near ties, as a short accumulator
        does too. Stochastic rounding may go four standard deviations.
        """
        mean = self.node.at(Reading(picks))
        if not self.node.random:
            moved = (
                self.node.at(Reading(picks, sign)) - mean for sign in (-1, 1) * self.chain.noisy
            )
            return sum(max(float((each * direction).nansum()), 0.0) for each in moved)
        draws = (self.node.at(Reading(picks, draw=index)) for index in range(_FEWEST_DRAWS))
        along = torch.stack([((each - mean) * direction).nansum() for each in draws])
        return 4 * float(along.square().mean().sqrt()) / math.sqrt(count)

    def _verdict(self, draws: Tensor, reading: Reading) -> Verdict:
        legal = self.node.at(reading)
        unquantised = self.node.at(Reading(_edges(reading.picks), unquantised=True))
        # Each step's error bound is pushed through the same oracle, once in each direction. That
        # flips every code which an error within the bound could flip.
        moved = [self.node.at(replace(reading, sign=sign)) - legal for sign in (-1, 1)]
        reach = torch.maximum(moved[0].abs(), moved[1].abs()).nan_to_num(0.0, 0.0)
        step = spacing(legal, self.chain.dtype).nan_to_num(0.0, 0.0)
        whole = math.hypot(norm(reach), norm(step) / 2)
        unit = max(norm(legal - unquantised), norm(step) / math.sqrt(12))
        if self.node.random:
            count = max(len(draws), _FEWEST_DRAWS)
            ours = torch.stack([self.node.at(replace(reading, draw=i)) for i in range(count)])
            found = compare_draws(draws, ours, slack=norm(step) / 2, offset=norm(reach), unit=unit)
            return _weighed(found)

        difference = (draws[0] - legal).nan_to_num(0.0, 0.0, 0.0)
        value, limit = ratio(norm(difference), unit), ratio(whole, unit)
        verdict = Verdict(value, limit)
        if norm(difference) > whole:
            hint = fallback_hint(draws[0], legal, unquantised)
            verdict = _weighed(Verdict(value, limit, too_far(value, limit) + hint))
        if legal.dim() < 2 or not _is_doubtful(verdict):
            return verdict
        noise = (legal - unquantised).nan_to_num(0.0, 0.0, 0.0)
        # A line may also use the whole tensor's share of its own noise.
        allowed = (reach + step).hypot(limit * noise)
        return _judge_lines(verdict, difference, allowed, noise.hypot(step))


def _edges(picks: Picks) -> Picks:
    return {choice: option for choice, option in picks.items() if choice.kind in EDGES}


def _weighed(verdict: Verdict) -> Verdict:
    """A whole tensor's problem is tentative only where flipped codes could explain it."""
    explicable = _excess(verdict) < _BEYOND_ANY_FREEDOM
    return replace(verdict, tentative=bool(verdict.problem) and explicable)


def _excess(verdict: Verdict) -> float:
    return (verdict.value or 0.0) - (verdict.limit or 0.0)


def _judge_lines(whole: Verdict, difference: Tensor, allowed: Tensor, noise: Tensor) -> Verdict:
    suspects: set[str] = set()
    for name, dim in (("row", 1), ("column", 0)):
        distance, limit = difference.norm(dim=dim), allowed.norm(dim=dim)
        # One line's own noise may be small by luck, so the noisiest line's stands for all.
        beyond = distance / (limit + _EVERY_CODE_FLIPPED * noise.norm(dim=dim).max())
        if (beyond > 1).any():
            index = int(beyond.nan_to_num(0.0).argmax())
            problem = (
                f"{name} {index} is {ratio(float(beyond[index]), 1.0):.3g} times as far from the "
                "nearest legal result as flipped codes can take it"
            )
            return Verdict(
                whole.value, whole.limit, "; ".join(filter(None, (whole.problem, problem)))
            )
        suspects.update(f"{name} {index}" for index in (distance > limit).nonzero()[:, 0].tolist())
    return whole if whole.problem else whole.with_suspects(frozenset(suspects))


def _is_doubtful(verdict: Verdict) -> bool:
    return verdict.tentative or not verdict.problem


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())
