"""What a timeline says of its cell today, and since when."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.history.sources import ALMOST_A_DAY, Source, version_change
from quantcheck.harness.history.speed import SMALLEST_CHANGE, Levels, Shift
from quantcheck.harness.history.timelines import Result, State, Timeline
from quantcheck.harness.results.records import Measurement, Outcome, Ruling

_MUST_BE_SEEN = math.log(1.25)  # noise that would hide this much is too little data
_FEWEST_ROUNDS = 6  # with fewer, a median has no 95% interval


class Verdict(StrEnum):
    """Most urgent first."""

    NEW_FAILURE = "new failure"
    BROKEN_EARLIER = "broken earlier"
    SILENT = "silent"
    LOST = "lost"
    NEW_SKIP = "new skip or xfail"
    WEAKER = "weaker evidence"
    SLOWER = "slower"
    NEVER_PASSED = "never passed"
    ACCEPTED = "accepted"
    FIXED = "fixed"
    FASTER = "faster"
    ENVIRONMENT = "the environment changed"
    TOO_LITTLE_DATA = "too little data"

    @property
    def is_regression(self) -> bool:
        return self in ACCEPTED_AS or self is Verdict.SILENT


# By the value of `regression` with which an expectations file accepts each.
ACCEPTED_AS = MappingProxyType(
    {
        Verdict.NEW_FAILURE: "failure",
        Verdict.BROKEN_EARLIER: "failure",
        Verdict.LOST: "lost",
        Verdict.NEW_SKIP: "skip",
        Verdict.WEAKER: "weaker",
        Verdict.SLOWER: "slower",
    }
)


class Change(NamedTuple):
    verdict: Verdict
    detail: str
    last_good: Source | None = None
    first_bad: Source | None = None
    ratio: float = 1.0  # of its times, where it is slower or faster
    is_gradual: bool = False

    @property
    def versions(self) -> str:
        if self.last_good is None or self.first_bad is None:
            return ""
        return version_change(self.last_good, self.first_bad) or "no version changed"

    @property
    def since(self) -> str:
        if self.first_bad is None:
            return f"last heard {self.last_good}" if self.last_good else ""
        if self.last_good is None:
            return f"first seen {self.first_bad}"
        return f"last good {self.last_good}, first bad {self.first_bad}: {self.versions}"


@dataclass(frozen=True)
class Rules:
    start: Source  # of the history
    window: int | None
    shared_noise: float
    # The acceptances that name the cell and its machine, by the regression.
    accepted: Mapping[str, Sequence[Ruling]]

    def accepts(self, verdict: Verdict, opened: Source) -> bool:
        rulings = self.accepted.get(ACCEPTED_AS[verdict], ())
        return any(ruling.reaches(opened.started) for ruling in rulings)

    def change_in(self, timeline: Timeline) -> Change | None:
        reported = timeline.reported
        if timeline.last.state.outcome is Outcome.MISSING:
            after = timeline.results.index(reported[-1]) + 1 if reported else 0
            first = timeline.results[after].source
            if not self.accepts(Verdict.LOST, first):
                last_seen = reported[-1].source if reported else None
                return Change(Verdict.LOST, timeline.last.state.reason, last_seen, first)
            return None
        change = self._of_outcomes(reported)
        if timeline.last.bench and not (change and change.verdict.is_regression):
            speed = self._still_slower(reported) or self._of_speed(reported)
            return speed if change is None or (speed and speed.verdict.is_regression) else change
        return change

    def _of_outcomes(self, results: Sequence[Result]) -> Change | None:
        good: Result | None = None
        opened: dict[Verdict, Source] = {}  # since `good`
        change = None
        for now in results:
            if good is not None and now.state is good.state and not opened:
                good, change = now, None  # nearly always
                continue
            last_good, was = good and good.source, change
            is_open = bool(opened) and (
                good is not None or not self._is_early(next(iter(opened.values())))
            )
            fault = _fault(good and good.state, now, is_failing=Verdict.NEW_FAILURE in opened)
            if fault is None:
                is_mended = bool(opened) or (good and good.state.outcome is not Outcome.PASSED)
                change = None
                if is_mended and now.state.outcome is Outcome.PASSED:
                    before = was.verdict if was and opened else good and good.state.outcome
                    change = Change(Verdict.FIXED, f"it was {before or 'accepted'}")
                good, opened = now, {}
                continue
            verdict, detail, is_waived = fault
            first = opened.setdefault(verdict, now.source)
            if verdict is Verdict.NEW_FAILURE:
                verdict = self._age_of_failure(first, now.source, has_passed=good is not None)
                is_accepted = self.accepts(Verdict.NEW_FAILURE, first)
                change = None if is_accepted else Change(verdict, detail, last_good, first)
                continue
            is_accepted = self.accepts(verdict, first)
            change = None if is_accepted else Change(verdict, detail, last_good, first)
            # An entry has its reason. It is shown once, unless it answers an open regression.
            if is_waived and is_open and was:
                change = Change(Verdict.ACCEPTED, detail, was.last_good, was.first_bad)
            if is_waived or is_accepted:
                good, opened = now, {}
        return change

    def _age_of_failure(self, first: Source, now: Source, *, has_passed: bool) -> Verdict:
        is_rerun = first.snapshot.selection != now.snapshot.selection
        if first is now or (is_rerun and first.night.is_like(now.night)):
            return Verdict.NEW_FAILURE
        is_older = self._is_early(first) and not has_passed  # perhaps than the history
        return Verdict.NEVER_PASSED if is_older else Verdict.BROKEN_EARLIER

    def _is_early(self, source: Source) -> bool:
        night = source.night
        return not night.is_apart and night.began - self.start.night.began < ALMOST_A_DAY

    def _still_slower(self, results: Sequence[Result]) -> Change | None:
        """Times that were taken in another way cannot show that it has recovered."""
        timed = [each for each in results if each.bench]
        for way in sorted({*map(_conditions, timed)} - {_conditions(timed[-1])}):
            change = self._of_speed([each for each in timed if _conditions(each) == way])
            if change and change.verdict is Verdict.SLOWER:
                return change
        return None

    def _of_speed(self, results: Sequence[Result]) -> Change | None:
        *earlier, now = timed = [each for each in results if each.bench]
        alike = comparable(timed)
        if earlier and all(_conditions(each) != _conditions(now) for each in earlier):
            pairs = zip(_conditions(earlier[-1]), _conditions(now), strict=True)
            return Change(Verdict.ENVIRONMENT, "; ".join(f"{a} → {b}" for a, b in pairs if a != b))
        if len(alike) < 2:
            why = f"fewer than {_FEWEST_ROUNDS} rounds" if earlier else "no earlier timing"
            return Change(Verdict.TOO_LITTLE_DATA, why)
        if accepted := [each for each in alike if self.accepts(Verdict.SLOWER, each.source)]:
            levels = Levels(measured(accepted), shared_noise=self.shared_noise)
            alike = alike[levels.stretches[-1].start :]
            if len(alike) < 2:
                return None
        levels = Levels(measured(alike), self.window, self.shared_noise)
        shift = levels.slowdown()
        if shift.is_real and shift.change > 0:
            good, bad = (each.source for each in alike[shift.first - 1 : shift.first + 1])
            ratio = math.exp(shift.change)
            return Change(Verdict.SLOWER, _figures(shift), good, bad, ratio, shift.is_gradual)
        if alike[-1] is not now:
            return Change(Verdict.TOO_LITTLE_DATA, f"fewer than {_FEWEST_ROUNDS} rounds")
        if (last := levels.last_change()).is_real and last.change < 0:
            faster = Change(Verdict.FASTER, _figures(last), ratio=math.exp(last.change))
            return faster if alike[last.first] is now else None
        if shift.change > shift.limit and shift.control > shift.change / 2:
            moved = f"the control moved {math.expm1(shift.control):+.0%}"
            return Change(Verdict.ENVIRONMENT, f"{_figures(shift)}, but {moved}")
        if shift.limit >= _MUST_BE_SEEN or shift.change > SMALLEST_CHANGE:
            return Change(Verdict.TOO_LITTLE_DATA, _figures(shift))
        return None


def comparable(results: Sequence[Result]) -> list[Result]:
    """Those that were timed well enough, and as the last one was."""
    timed = [each for each in results if each.bench]
    return [
        each
        for each, bench in zip(timed, measured(timed), strict=True)
        if bench.rounds >= _FEWEST_ROUNDS and _conditions(each) == _conditions(timed[-1])
    ]


def measured(results: Sequence[Result]) -> list[Measurement]:
    return [each.bench for each in results if each.bench]


def microseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _conditions(result: Result) -> tuple[str, str]:
    """Libraries are what is under test, and CUDA comes with torch."""
    assert result.bench is not None
    return result.source.manifest.environment.device_name, result.bench.method


def _figures(shift: Shift) -> str:
    times = map(microseconds, (shift.before_us, shift.before_us * math.exp(shift.change)))
    how = ", gradually" * (shift.is_gradual and shift.change > shift.limit)
    change, noise = math.expm1(shift.change), math.expm1(shift.limit)
    return f"{' → '.join(times)} µs ({change:+.0%}{how}, where {noise:.0%} would count)"


def _fault(
    good: State | None, now: Result, *, is_failing: bool
) -> tuple[Verdict, str, bool] | None:
    """What is wrong with a result beside the last good one, and whether an entry waives that."""
    state, waivers = now.state, now.source.manifest.skip_reasons
    detail = f"{state.outcome}: {state.reason}" if state.reason else str(state.outcome)
    if state.is_failure:
        return Verdict.NEW_FAILURE, detail, False
    if state.outcome is not Outcome.PASSED:
        ran = good is not None and good.outcome not in (Outcome.SKIPPED, state.outcome)
        is_waived = state.outcome is Outcome.XFAILED or state.reason in waivers
        return (Verdict.NEW_SKIP, detail, is_waived) if ran or is_failing else None
    if good is None or good.outcome is not Outcome.PASSED:
        return None
    if state.strength < good.strength:
        return Verdict.WEAKER, f"{good.grounds} → {state.grounds}", False
    if lost := {check: why for check, why in state.skipped if check in good.ran}:
        titles = ", ".join(f"{name} ({target})" if target else name for name, target in lost)
        why = next(iter(lost.values())).partition("\n")[0]
        detail = f"{titles} passed, and now {'are' if len(lost) > 1 else 'is'} skipped"
        is_waived = all(each in waivers for each in lost.values())
        return Verdict.WEAKER, f"{detail}: {why}" if why else detail, is_waived
    return None
