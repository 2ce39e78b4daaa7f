"""Finding the choices that bring a chain nearest to one result, within a budget of work."""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from quantcheck.harness.oracle.chain.graph import Choice, Node, Picks, Reading
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.formats import Format

EDGES = ("edge", "exception")
# It counts readings and not seconds, so that no verdict depends on the machine or its load.
MOST_TRIALS = 4000
_USUAL = ("usual", "apart")
_GAIN = 0.99  # a smaller one is chance, and no reason for another round
_CLEAR_GAIN = 0.8
_RUNNERS_UP = 3
_DISTANCE = operator.itemgetter(0)


def _pairs(choices: Sequence[Choice]) -> list[tuple[Choice, Choice]]:
    """Each amax, with the cast that usually sees the same form."""
    every = itertools.product(choices, repeat=2)
    return [(amax, cast) for amax, cast in every if amax.usually_as == cast.name]


class Descent:
    def __init__(self, node: Node, got: Tensor, dtype: Format) -> None:
        self._node, self._got, self._dtype = node, got, dtype
        self._finite = got.isfinite()
        self._last: tuple[Tensor, tuple[int, float]] | None = None
        self.trials = 0

    @property
    def is_spent(self) -> bool:
        return self.trials >= MOST_TRIALS

    def at_edges(self, picks: Picks) -> Picks:
        """The ways with NaN and small scales: the whole library's, and then each copy's own."""
        start = self._node.at(Reading(picks))
        best, matters = self._misfit(picks), False
        # Exceptions that suited other inputs may hide the library's way with these.
        trial = {choice: option for choice, option in picks.items() if choice.kind != "exception"}
        picks, best = min((picks, best), (trial, self._misfit(trial)), key=lambda found: found[1])
        for kind in (*EDGES, *EDGES):
            for choice in self._of_kind(kind):
                for option in range(choice.options):
                    trial = {**picks, choice: option}
                    if (misfit := self._misfit(trial)) < best:
                        best, picks = misfit, trial
                    matters |= self._last is not None and self._last[0] is not start
            if not matters or best <= (0, self._exact_enough(picks)):
                break
        return picks

    def paired(self, picks: Picks) -> Picks:
        """An amax whose form does not show here most likely has its cast's, which a peak shows."""
        legal = self._node.at(Reading(picks))
        for amax, cast in _pairs(self._node.choices):
            if amax not in picks and (form := picks.get(cast)):
                trial = {**picks, amax: form}
                picks = trial if self._node.at(Reading(trial)) is legal else picks
        return picks

    def steepest(self, picks: Picks) -> Iterator[Picks]:
        """After each single change that helps most, for as long as one helps much.

        Under an accumulator's noise no form fits exactly, and the first that helps may lead astray.
        """
        best, usual = self._distance(picks), self._of_kind(*_USUAL)
        # An amax that is rounded apart may show only together with a later rounding.
        apart = {**picks, **dict.fromkeys(self._of_kind("apart"), 1)}
        origins = [picks] if apart == picks else [picks, apart]
        while usual and not self.is_spent:
            distance, picks = min((self._best_change(o, usual) for o in origins), key=_DISTANCE)
            origins = [picks]
            if distance >= _CLEAR_GAIN * best:
                return
            best = distance
            yield picks

    def widening(
        self, start: Picks, searched: Collection[Choice], *, thorough: bool
    ) -> Iterator[Picks]:
        """The best so far, after each wider search: this stage, afresh, the stages before it,
        and last the rare choices.
        """
        usual, rare = self._of_kind(*_USUAL), self._of_kind("rare", "stored")
        own = [choice for choice in usual if choice not in searched]
        best = self._descend(start, own)
        yield best[1]
        afresh = {choice: option for choice, option in start.items() if choice not in own}
        if any(start.get(choice) for choice in own):
            best = min(best, self._descend(afresh, own), key=_DISTANCE)
            yield best[1]
        if len(own) < len(usual):
            best = self._descend(best[1], usual)
            yield best[1]
        for swapped in self._swapped(best[1], usual):
            if self._distance(swapped) < _CLEAR_GAIN * best[0]:
                best = self._descend(swapped, usual)
                yield best[1]
        # The usual choices may have gone astray to make up for a rare one.
        others = self._runners_up(afresh, own) if thorough and self._of_kind("stored") else ()
        for origin in itertools.chain([best[1]], others) if rare else ():
            distance = self._distance(origin)
            while (found := self._best_change(origin, rare))[0] < _GAIN * distance:
                best = min(best, found, key=_DISTANCE)
                yield best[1]
                kept = {**afresh, **{choice: found[1].get(choice, 0) for choice in rare}}
                restart = min(found, self._in_pairs(kept, own), key=_DISTANCE)
                distance, origin = self._descend(restart[1], usual)
                best = min(best, (distance, origin), key=_DISTANCE)
                yield best[1]

    def _descend(self, picks: Picks, choices: Sequence[Choice]) -> tuple[float, Picks]:
        """Try every form of each use in turn, until none of them brings the result nearer.

        One rounding at a time would stick: a use's roundings only show when all are right.
        """
        best, untried, turn = self._distance(picks), len(choices), 0
        exact_enough = self._exact_enough(picks)
        while untried and best > exact_enough and not self.is_spent:
            choice, before = choices[turn % len(choices)], best
            for option in range(choice.options):
                trial = {**picks, choice: option}
                if (distance := self._distance(trial)) < best:
                    best, picks = distance, trial
            untried = len(choices) - 1 if best < _GAIN * before else untried - 1
            turn += 1
        return best, picks

    def _best_change(self, picks: Picks, choices: Sequence[Choice]) -> tuple[float, Picks]:
        changes = () if self.is_spent else choices
        trials = [{**picks, choice: o} for choice in changes for o in range(choice.options)]
        return min(((self._distance(t), t) for t in (picks, *trials)), key=_DISTANCE)

    def _runners_up(self, picks: Picks, choices: Sequence[Choice]) -> Iterator[Picks]:
        """The nearest few forms of a cast. The best may only mimic a rounding further up."""
        paired = {cast for _, cast in _pairs(choices)}
        casts = [each for each in choices if each in paired]
        trials = [picks, *({**picks, c: form} for c in casts for form in range(1, c.options))]
        distinct = {self._distance(trial): trial for trial in reversed(trials)}
        yield from (distinct[distance] for distance in sorted(distinct)[:_RUNNERS_UP])

    def _in_pairs(self, picks: Picks, choices: Sequence[Choice]) -> tuple[float, Picks]:
        """A cast's form may not show while its amax has another, so this moves both at once."""
        best = self._distance(picks), picks
        for amax, cast in _pairs(choices):
            trials = [{**best[1], amax: form, cast: form} for form in range(cast.options)]
            best = min(best, *((self._distance(t), t) for t in trials), key=_DISTANCE)
        return best

    def _swapped(self, picks: Picks, choices: Sequence[Choice]) -> Iterator[Picks]:
        """A cast that is tried first may take the form that belongs to its amax."""
        for amax, cast in _pairs(choices):
            if picks.get(amax, 0) != picks.get(cast, 0):
                yield {**picks, amax: picks.get(cast, 0), cast: picks.get(amax, 0)}

    def _of_kind(self, *kinds: str) -> list[Choice]:
        return [choice for choice in self._node.choices if choice.kind in kinds]

    def _exact_enough(self, picks: Picks) -> float:
        legal = self._node.at(Reading(picks))
        return norm(torch.where(legal.isfinite(), spacing(legal, self._dtype), 0.0)) / 16

    def _distance(self, picks: Picks) -> float:
        """A form that overflows where the result does not is no match, however the rest fits."""
        misplaced, distance = self._misfit(picks)
        return math.inf if misplaced else distance

    def _misfit(self, picks: Picks) -> tuple[int, float]:
        """How many values are finite in only one of the two, and how far apart the rest are."""
        self.trials += 1
        legal = self._node.at(Reading(picks))
        if self._last is None or self._last[0] is not legal:  # most choices change nothing
            misplaced = int((legal.isfinite() != self._finite).sum())
            self._last = legal, (misplaced, norm(self._got - legal))
        return self._last[1]
