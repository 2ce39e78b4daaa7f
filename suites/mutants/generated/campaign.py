"""Drawing faults, and finding the fate of each."""

import functools
import multiprocessing
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from quantcheck.harness.runner.processes import end_with_the_parent, kill_children
from quantcheck.suites.mutants.generated.places import Hosts, Place
from quantcheck.suites.mutants.generated.rules import RULES, Rule
from quantcheck.suites.mutants.generated.source import Change, changes_in
from quantcheck.suites.mutants.generated.trial import Survey, Trials

_AT_A_TIME = 10  # faults in one cell, since running its original costs as much as several do
_DRAWS = 12  # under stochastic rounding, of the original and of a survivor


class Fate(StrEnum):
    CAUGHT = "caught"
    SURVIVED = "survived"
    RAISES = "raises"  # which any test would notice
    NO_WITNESS = "no witness"
    VOID = "void"  # the cell in which it failed fails without it too


@dataclass(frozen=True)
class Fault:
    change: Change
    place: Place  # where it was drawn
    fate: Fate
    witness: str = ""  # or its error
    failure: str = ""
    failed_in: Place | None = None  # a whole cell, if the usual inputs did not show it
    peers: Sequence[str] | None = None  # their gates that catch it, where any could


@dataclass
class Campaign:
    hosts: Hosts
    trials: Trials
    workers: int
    surveys: dict[Place, Survey] = field(default_factory=dict)

    def survey(self, wanted: Sequence[Place]) -> None:
        new = [place for place in dict.fromkeys(wanted) if place not in self.surveys]
        self.surveys |= zip(new, self.mapped(self.trials.survey, new), strict=True)

    def draw(self, count: int, seed: int, admits: Callable[[Change], bool]) -> dict[Change, Place]:
        """An op, then one of its cells, then a rule and its change to a line that the cell runs."""
        rng, drawn = random.Random(seed), dict[Change, Place]()

        def add(place: Place) -> bool:
            if new := [c for c in self.reached(place) if c not in drawn and admits(c)]:
                rule = rng.choice(sorted({change.rule for change in new}))
                drawn[rng.choice([change for change in new if change.rule == rule])] = place
            return bool(new)

        self.visit(self.hosts.places(quick=True), count, _AT_A_TIME, rng, add)
        return drawn

    def visit(
        self,
        places: Sequence[Place],
        count: int,
        at_a_time: int,
        rng: random.Random,
        add: Callable[[Place], bool],
    ) -> None:
        """Surveyed places, with each op as likely as the next, until `count` have added one."""
        left = list(places)
        while left and count:
            ops = list(dict.fromkeys(place.cell.op for place in left))
            by_op = [[place for place in left if place.cell.op == op] for op in ops]
            chosen = [rng.choice(rng.choice(by_op)) for _ in range(0, count, at_a_time)]
            self.survey(chosen)
            for place in (chosen * at_a_time)[:count]:
                if add(place):
                    count -= 1
                elif place in left:
                    left.remove(place)

    def fates(self, drawn: dict[Change, Place]) -> Iterator[Fault]:
        everywhere = self.hosts.places(quick=False)
        jobs = [
            (change, self.surveys[place], [place, *_beside(place, everywhere)])
            for change, place in drawn.items()
        ]
        return self.mapped(functools.partial(_fate, self.trials), jobs)

    def unreached(self) -> list[Change]:
        """In the files that some surveyed cell has run."""
        files = {file for survey in self.surveys.values() for file in survey.lines}
        reached = {change for place in self.surveys for change in self.reached(place)}
        return [c for file in sorted(files) for c in changes_in(*file) if c not in reached]

    def reached(self, place: Place, rules: Mapping[str, Rule] = RULES) -> list[Change]:
        files = sorted(self.surveys[place].lines.items(), key=lambda each: each[0][1])
        named = tuple(rules.items())
        return [c for file, lines in files for c in _changes_in(*file, named) if c.line in lines]

    def mapped(self, work: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(self.workers, context, initializer=end_with_the_parent)
        try:
            yield from pool.map(work, jobs)
        except BaseException:
            kill_children()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


@functools.cache
def _changes_in(path: str, file: str, rules: tuple[tuple[str, Rule], ...]) -> list[Change]:
    return changes_in(path, file, dict(rules))


def _beside(place: Place, everywhere: Sequence[Place]) -> list[Place]:
    """The other variants."""
    return [
        other
        for other in everywhere
        if other != place
        and other.target == place.target
        and other.cell._replace(variant="", shapes="") == place.cell._replace(variant="", shapes="")
    ]


def _fate(trials: Trials, job: tuple[Change, Survey, Sequence[Place]]) -> Fault:
    change, survey, cells = job
    look = trials.look(change, cells[0], survey)
    if not look.witness:
        return Fault(change, cells[0], Fate.RAISES if look.error else Fate.NO_WITNESS, look.error)
    fault = Fault(change, cells[0], Fate.SURVIVED, look.witness, peers=look.peers)
    # Apart from the search, whose time limit would discount a fault that is slow to judge.
    if survey.passes_at_once and (failure := trials.failure([change], cells[0], whole=False)):
        return replace(fault, fate=Fate.CAUGHT, failure=failure)
    for place in cells:
        if failure := trials.failure([change], place):
            if not trials.fails_as_it_is(place):
                return replace(fault, fate=Fate.CAUGHT, failure=failure, failed_in=place)
            if place == cells[0]:
                return replace(fault, fate=Fate.VOID, failure=failure)
    if survey.is_stochastic and _is_off_by_chance(trials, change, cells[0]):
        return Fault(change, cells[0], Fate.NO_WITNESS)
    return fault


def _is_off_by_chance(trials: Trials, change: Change, place: Place) -> bool:
    """A change that only draws other random numbers has a witness under some seeds alone."""
    wider = replace(trials, forms=_DRAWS).survey(place)
    looks = (replace(trials, seed=-n).look(change, place, wider) for n in range(_DRAWS))
    return not (wider.problem or all(each.witness for each in looks))
