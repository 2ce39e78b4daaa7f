"""Refitting the oracle under hypotheses. One stands only if the ordinary verdict then passes."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.judge.diagnosis.flaws import FLAWS, Flaw
from quantcheck.harness.judge.diagnosis.regions import misfit_of
from quantcheck.harness.judge.diagnosis.witnesses import Witness, copies_in
from quantcheck.harness.oracle.chain.search import ChainExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.verdict import Result, Showable
from quantcheck.harness.results.records import Diagnosis

_JUDGED = 8  # hypotheses, the nearest by a cheap measure
_MOST_SINGLES = 12
_NEARER = 0.9
# Wide limits, as a chain's in NVFP4, accept several hypotheses. The true one is much nearer.
_CLEARLY_NEARER = 0.5
# For all of one tensor's hypotheses, of which each may take a chain's whole search.
MOST_TRIALS = 6000


class OutOfTimeError(Exception):
    """Says which of its two allowances the search has used up."""


@dataclass(frozen=True)
class Hypothesis:
    flaw: Flaw
    copies: tuple[str, ...]

    @property
    def words(self) -> str:
        *others, last = self.copies
        names = f"each of {', '.join(others)} and {last}" if others else last
        return f"{names} {self.flaw.words}"


class Budget:
    """Of one search, in time and in the trials of chains."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._trials = deadline, 0

    def renew(self) -> None:
        self._trials = 0

    def legal(self, expectation: Showable, near: Sequence[Result] = ()) -> Tensor:
        with self._charging(expectation):
            return expectation.legal(near)

    def passes(self, expectation: Showable, results: Sequence[Result]) -> bool:
        with self._charging(expectation):
            verdict = expectation.judge(results)
        return not verdict.problem or bool(verdict.suspects)  # a chain's unlucky rows

    @contextlib.contextmanager
    def _charging(self, expectation: Showable) -> Iterator[None]:
        if time.perf_counter() > self._deadline:
            raise OutOfTimeError("would have run past --timeout")
        if self._trials >= MOST_TRIALS:
            raise OutOfTimeError(f"stopped at its budget of {MOST_TRIALS} trials")
        yield
        if isinstance(expectation, ChainExpectation):
            self._trials += expectation.chain.trials


class Refit:
    def __init__(self, deadline: float) -> None:
        self._budget = Budget(deadline)
        self._earlier = functools.cache(
            lambda inputs, tensor: copies_in(Observation(inputs, {}), tensor)
        )

    def __call__(self, wrong: Sequence[Witness], right: Sequence[Witness]) -> Diagnosis | None:
        self._budget.renew()
        first = wrong[0]
        baseline = misfit_of(first.got, first.written)
        nearer = {
            hypothesis: misfit
            for hypothesis in self._hypotheses(first)
            if (misfit := self._misfit(hypothesis, first)) < _NEARER * baseline
        }
        for hypothesis in sorted(nearer, key=nearer.__getitem__)[: 3 * _JUDGED]:
            nearer[hypothesis] = sum(self._misfit(hypothesis, each) for each in wrong[:3]) / 3
        shortlist = sorted(nearer, key=lambda each: (nearer[each], len(each.copies)))[:_JUDGED]
        fitting = [
            hypothesis
            for hypothesis in shortlist
            if all(self._passes(hypothesis, witness) for witness in wrong)
        ]
        # A fault may strike only some calls, so the right ones only decide between hypotheses.
        # But many a flaw ends in NaN, so one that explains nothing else must suit them all.
        only_nan = not any(witness.got.isfinite().all() for witness in wrong)
        # Many end in zeros too, and a short accumulator's wide limits cannot tell those apart.
        zeroes = (self._zeroes(each, witness) for each in fitting for witness in wrong)
        is_short = first.draws[0].inputs.setting.accumulator.is_short
        if only_nan or (len(fitting) > 1 and not (is_short and all(zeroes))):
            always = [each for each in fitting if all(self._passes(each, w) for w in right)]
            fitting = always if always or only_nan else fitting
        return self._choose(fitting, wrong)

    def _choose(self, fitting: list[Hypothesis], wrong: Sequence[Witness]) -> Diagnosis | None:
        def left(hypothesis: Hypothesis) -> float:
            return sum(self._misfit(hypothesis, each, search=True) for each in wrong[:3])

        before = sum(misfit_of(witness.got, witness.nearest) for witness in wrong[:3])
        misfits = {hypothesis: left(hypothesis) for hypothesis in fitting}
        least = min(misfits.values(), default=before)
        if not fitting or least > _CLEARLY_NEARER * before:
            return None
        near = [each for each in fitting if _CLEARLY_NEARER * misfits[each] <= least]
        best = min(near, key=lambda each: len(each.copies))
        if rivals := [each for each in near if not _implies(each, best)]:
            words = f"either {best.words}, or {rivals[0].words}"
            if {each.flaw.cause for each in rivals} == {best.flaw.cause}:
                return Diagnosis(cause=best.flaw.cause, detail=words)
            return Diagnosis(detail=f"unknown: {words}")
        return Diagnosis(cause=best.flaw.cause, operands=list(best.copies), detail=best.words)

    def _hypotheses(self, witness: Witness) -> Iterator[Hypothesis]:
        """Each flaw in one copy, in one role of every layer or expert, and in all copies."""
        copies = copies_in(witness.draws[0], witness.tensor)
        for flaw in FLAWS:
            names = tuple(
                name
                for name, operand in copies.items()
                if flaw(operand, functools.partial(self._past, witness, name)) is not None
            )
            roles: dict[str, tuple[str, ...]] = {}
            for name in names:
                role = re.sub(r"\d", "", name)
                roles[role] = *roles.get(role, ()), name
            singles = [(name,) for name in names[:_MOST_SINGLES]]
            for group in filter(None, dict.fromkeys([*singles, *roles.values(), names])):
                yield Hypothesis(flaw, group)

    def _zeroes(self, hypothesis: Hypothesis, witness: Witness) -> bool:
        """Whether it leaves nothing of one of its copies."""
        copies = copies_in(witness.draws[0], witness.tensor)
        flawed = (
            hypothesis.flaw(operand, functools.partial(self._past, witness, name))
            for name, operand in copies.items()
            if name in hypothesis.copies
        )
        return any(each and not next(each.distinct()).values.any() for each in flawed)

    def _past(self, witness: Witness, name: str, *, training_only: bool) -> list[Operand]:
        calls = [call for call in witness.draws[0].earlier if call.trains or not training_only]
        earlier = (self._earlier(replace(call, evaluate=False), witness.tensor) for call in calls)
        return [copies[name] for copies in earlier if name in copies]

    def _supposing(self, hypothesis: Hypothesis, witness: Witness) -> Showable:
        def suppose(name: str, operand: Operand) -> Operand:
            if name not in hypothesis.copies:
                return operand
            return hypothesis.flaw(operand, functools.partial(self._past, witness, name)) or operand

        return witness.expectation(suppose)

    def _misfit(self, hypothesis: Hypothesis, witness: Witness, *, search: bool = False) -> float:
        near = witness.results if search else ()
        legal = self._budget.legal(self._supposing(hypothesis, witness), near)
        return misfit_of(witness.got, legal)

    def _passes(self, hypothesis: Hypothesis, witness: Witness) -> bool:
        return self._budget.passes(self._supposing(hypothesis, witness), witness.results)


def _implies(other: Hypothesis, best: Hypothesis) -> bool:
    return other.flaw.cause == best.flaw.cause and set(best.copies) <= set(other.copies)
