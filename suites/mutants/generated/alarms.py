"""Rewrites that keep the meaning, and the false alarms that they raise."""

import functools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from quantcheck.suites.mutants.generated.campaign import Campaign
from quantcheck.suites.mutants.generated.places import Place
from quantcheck.suites.mutants.generated.rewrites import REWRITES
from quantcheck.suites.mutants.generated.source import Change
from quantcheck.suites.mutants.generated.trial import Survey, Trials

_AT_A_TIME = 3  # rewrites in one cell


class Verdict(StrEnum):
    PASSED = "passed"
    FALSE_ALARM = "false alarm"
    SAME_BITS = "same bits"  # so it would test nothing
    VOID = "void"  # its cell fails without it too


@dataclass(frozen=True)
class Rewrite:
    place: Place
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Judged:
    rewrite: Rewrite
    verdict: Verdict
    failure: str = ""

    def record(self) -> dict[str, object]:
        place = self.rewrite.place
        return {
            "cell": place.cell.id,
            "target": place.target,
            "changes": [change.record() for change in self.rewrite.changes],
            "verdict": self.verdict,
            "failure": self.failure,
        }


def draw(campaign: Campaign, count: int, seed: int) -> list[Rewrite]:
    """An op, then one of its eager cells, then about half of the changes that this cell runs."""
    rng, drawn = random.Random(seed), list[Rewrite]()

    def add(place: Place) -> bool:
        reached, chosen = campaign.reached(place, REWRITES), list[Change]()
        for change in rng.sample(reached, len(reached)):
            if not any(map(change.overlaps, chosen)) and (not chosen or rng.random() < 0.5):
                chosen.append(change)
        rewrite = Rewrite(place, tuple(sorted(chosen, key=lambda c: (c.file, c.span))))
        is_new = bool(chosen) and rewrite not in drawn
        drawn.extend([rewrite] * is_new)
        return is_new

    eager = [place for place in campaign.hosts.places(quick=True) if place.is_eager]
    campaign.visit(eager, count, _AT_A_TIME, rng, add)
    return drawn


def judged(campaign: Campaign, drawn: Sequence[Rewrite]) -> Iterator[Judged]:
    jobs = [(each, campaign.surveys[each.place]) for each in drawn]
    return campaign.mapped(functools.partial(_judged, campaign.trials), jobs)


def _judged(trials: Trials, job: tuple[Rewrite, Survey]) -> Judged:
    rewrite, survey = job
    if not trials.moves_a_bit(rewrite.changes, rewrite.place, survey):
        return Judged(rewrite, Verdict.SAME_BITS)
    if not (failure := trials.failure(rewrite.changes, rewrite.place)):
        return Judged(rewrite, Verdict.PASSED)
    is_void = trials.fails_as_it_is(rewrite.place)
    return Judged(rewrite, Verdict.VOID if is_void else Verdict.FALSE_ALARM, failure)


def lines(found: Sequence[Judged]) -> Iterator[str]:
    verdicts = Counter(each.verdict for each in found)
    counted = [each for each in found if each.verdict in (Verdict.PASSED, Verdict.FALSE_ALARM)]
    yield f"\nFalse alarms: {verdicts[Verdict.FALSE_ALARM]} in {len(counted)} rewrites"
    yield f"Not counted: {verdicts[Verdict.SAME_BITS]} that moved no bit of any result"
    by_op = Counter(each.rewrite.place.cell.op for each in counted)
    by_rule = Counter(rule for each in counted for rule in {c.rule for c in each.rewrite.changes})
    for title, counts in (("By op:", by_op), ("With a change by each rule:", by_rule)):
        yield title
        yield from (f"  {name:20}{count}" for name, count in sorted(counts.items()))
    for each in (each for each in found if each.failure):
        yield f"\n{each.verdict.upper()} {each.rewrite.place}: {each.failure}"
        yield from (f"  {c.file}:{c.line}: {c.after}" for c in each.rewrite.changes)
