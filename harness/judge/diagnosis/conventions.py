"""The recipe that a failing subject does satisfy, and what its departures cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.instances import Instances, Retries
from quantcheck.harness.judge.checks.numerics import NUMERICS
from quantcheck.harness.judge.checks.state import STATE
from quantcheck.harness.judge.diagnosis.departures import (
    NAN_UNSPECIFIED,
    Departure,
    departing,
    departures_from,
    slight_departures_from,
    with_other_floors,
)
from quantcheck.harness.judge.diagnosis.layers import rerun
from quantcheck.harness.judge.diagnosis.refit import Budget
from quantcheck.harness.judge.diagnosis.regions import misfit_of
from quantcheck.harness.judge.diagnosis.witnesses import Witness, copies_in
from quantcheck.harness.judge.verdicts import Judged, judge_calls
from quantcheck.harness.ops.inputs.families import FLOORS
from quantcheck.harness.oracle.prequantized import GivenOperand
from quantcheck.harness.oracle.verdict import Showable, norm
from quantcheck.harness.spec.recipes import Cast, Recipe, ScaleRule
from quantcheck.harness.spec.user_recipes import declaration_of

_NEARER = 0.9
_JUDGED = 3  # departures at each step, the nearest by a cheap measure
_COMPARED = 4  # wrong results, over which that measure is taken
_MOST_UNEXPLAINED = 2

Departures = tuple[Departure, ...]


class Declared(NamedTuple):
    call: str
    departures: Departures
    costs: list[str]
    unmet: list[str]  # the inputs on which the subject fails that recipe too


def declared(calls: Sequence[Judged], instances: Instances, deadline: float) -> Declared | None:
    """The search only proposes. What the checks then say of the subject decides."""
    config = instances.config
    search = _Search(calls, instances, Budget(deadline))
    with dispatch.unwatched():
        departures = search.fitting()
    if any(each.is_a_floor for each in departures):
        # Every floor above some value turns the small inputs into the same zeros.
        tried = (each for each in with_other_floors(departures) if search.explains(each))
        departures = next((each for each in tried if _has_floors(each, instances)), ())
    recipe = departing(config.recipe, departures) if departures else None
    if not recipe or config.op.refusal(recipe):
        return None
    again = replace(
        instances.afresh(replace(config, recipe=recipe), instances.policy),
        retries=Retries(always=True),
    )
    numerics, state = (rerun(check, again, deadline) for check in (NUMERICS, STATE))
    before, after = _failing(calls), _failing(numerics.calls)
    problems = [p for result in (numerics, state) for f in result.findings for p in f.problems]
    if not after < before or (problems and not after) or _failing(state.calls):
        return None
    with dispatch.unwatched():
        costs = [search.cost(each, departures) for each in departures]
    return Declared(declaration_of(recipe), departures, costs, sorted(after))


def _has_floors(departures: Departures, instances: Instances) -> bool:
    recipe = departing(instances.config.recipe, departures)
    if not recipe or instances.config.op.refusal(recipe):
        return False
    config = replace(instances.config, recipe=recipe)
    again = instances.afresh(config, instances.policy)
    inputs = replace(config.inputs, family=FLOORS, rebuilt=True)
    with again.interpreting():
        verdicts = judge_calls(again.eager(inputs).run, inputs)
    return not any(verdict.problem for verdict in verdicts.values())


def _failing(calls: Sequence[Judged]) -> set[str]:
    wrong = (call for call in calls if any(verdict.problem for verdict in call.verdicts.values()))
    return {call.draws[0].inputs.label for call in wrong}


class _Search:
    """Takes the wrong results in turn, and adds what makes each of them right."""

    def __init__(self, calls: Sequence[Judged], instances: Instances, budget: Budget) -> None:
        self._config, self._budget = instances.config, budget
        self._usual, self._explained = calls[0].draws, list[Witness]()
        self._roles = {tensor: self._roles_in(tensor) for tensor in calls[0].verdicts}
        each = (Witness(draws, n) for draws, all_ in calls for n, v in all_.items() if v.problem)
        wrong = [
            witness for witness in each if self._roles.get(witness.tensor) and witness.is_readable
        ]
        self._nonfinite = [w for w in wrong if w.draws[0].inputs.family.nonfinite]
        # A NaN from finite inputs is never a convention.
        self._wrong = [w for w in wrong if w not in self._nonfinite and w.got.isfinite().all()]

    def fitting(self) -> Departures:
        found: Departures = ()
        explained, unexplained = self._explained, 0
        for witness in self._wrong:
            tried = self._proposals(found, witness)
            better = next((each for each in tried if self._passes(each, witness)), None)
            if better is not None and (better == found or self._pass(better, explained[-2:])):
                found = better
                explained.append(witness)
            elif witness.draws is self._usual:
                return ()
            elif (unexplained := unexplained + 1) == _MOST_UNEXPLAINED:
                break
        for departure in found[:-1]:  # a later one may have made it needless
            fewer = tuple(each for each in found if each is not departure)
            found = fewer if self._pass(fewer, explained) else found
        return found + self._about_nan(found)

    def explains(self, departures: Departures) -> bool:
        """All that the search has explained."""
        with dispatch.unwatched():
            return self._pass(departures, self._explained[::-1])

    def cost(self, departure: Departure, among: Departures) -> str:
        if departure.cause == NAN_UNSPECIFIED.cause:
            return f"{departure.words}: inputs with a NaN or an infinity are not judged"
        others = tuple(each for each in among if each is not departure)
        usual = Witness(self._usual, self._wrong[0].tensor)
        shares = {
            witness.label: self._error(among, witness) / error
            for witness in (usual, *self._wrong)
            if witness.tensor == usual.tensor and (error := self._error(others, witness))
        }
        times = {label: round(share, 2) for label, share in shares.items()}
        worst = max(times, key=times.__getitem__, default=None)
        shown = (label for label in times if label in (usual.label, worst))
        costs = (f"{times[label]:.2f} times the error on [{label}]" for label in shown)
        return f"{departure.words}: {', and '.join(costs)}"

    def _proposals(self, found: Departures, witness: Witness) -> Iterator[Departures]:
        if found:
            yield found
        nearer = self._nearer(found, witness)
        yield from nearer
        slight = self._suiting(slight_departures_from, witness)
        yield from ((*start, each) for start in (*nearer[:1], found) for each in slight)
        yield from self._nearer(nearer[0], witness) if nearer else ()

    def _nearer(self, found: Departures, witness: Witness) -> list[Departures]:
        start, every = self._misfit(found, witness), self._suiting(departures_from, witness)
        misfits = {(*found, each): self._misfit((*found, each), witness) for each in every}
        nearer = sorted(
            (k for k, v in misfits.items() if v < _NEARER * start), key=misfits.__getitem__
        )
        # Floors that leave the same zeros here differ on the inputs before and after.
        around = [*self._explained[-1:], *self._wrong[self._wrong.index(witness) :]]
        around = [each for each in around if each.tensor == witness.tensor][:_COMPARED]
        nearest = [each for each in nearer if misfits[each] * _NEARER <= misfits[nearer[0]]]
        nearest.sort(key=lambda each: round(sum(self._misfit(each, w) for w in around), 6))
        return list(dict.fromkeys([*nearest, *nearer]))[:_JUDGED]

    def _about_nan(self, found: Departures) -> Departures:
        roles = set[str]()
        for witness in self._nonfinite:
            if not self._passes(found, witness):
                inputs = witness.draws[0].inputs
                met = inputs.op.meeting(inputs.setting, inputs.family.nonfinite or "")
                roles |= met & set(self._roles[witness.tensor])
        return (replace(NAN_UNSPECIFIED, roles=tuple(sorted(roles))),) if roles else ()

    def _suiting(
        self, departures: Callable[[Cast], Iterator[Departure]], witness: Witness
    ) -> list[Departure]:
        """In each quantised operand, and in all of them."""
        roles, casts = self._roles[witness.tensor], self._config.recipe.casts
        kinds = dict.fromkeys(each for role in roles for each in departures(casts[role]))
        groups = dict.fromkeys([*((role,) for role in roles), roles])
        return [replace(kind, roles=group) for kind in kinds for group in groups]

    def _roles_in(self, tensor: str) -> tuple[str, ...]:
        copies = copies_in(self._usual[0], tensor).items()
        names = [name for name, copy in copies if not isinstance(copy, GivenOperand)]
        casts = self._config.recipe.casts.items()
        quantised = (role for role, cast in casts if cast.rule is not ScaleRule.NONE)
        return tuple(role for role in quantised if any(role in name for name in names))

    def _expectation(self, departures: Departures, witness: Witness) -> Showable | None:
        recipe = departing(self._config.recipe, departures)
        if not recipe or self._config.op.refusal(recipe):
            return None
        return witness.expectation(recipe=self._in_this_cell(recipe))

    def _in_this_cell(self, recipe: Recipe) -> Recipe:
        return replace(self._config, recipe=recipe).setting.recipe

    def _misfit(self, departures: Departures, witness: Witness) -> float:
        expectation = self._expectation(departures, witness)
        return misfit_of(witness.got, self._budget.legal(expectation)) if expectation else 1.0

    def _passes(self, departures: Departures, witness: Witness) -> bool:
        expectation = self._expectation(departures, witness)
        return expectation is not None and self._budget.passes(expectation, witness.results)

    def _pass(self, departures: Departures, witnesses: Sequence[Witness]) -> bool:
        return all(self._passes(departures, witness) for witness in witnesses)

    def _error(self, departures: Departures, witness: Witness) -> float:
        """Of the recipe as written, from the unquantised result."""
        exact = self._config.recipe.with_casts(Cast.unquantised)
        if not (expectation := self._expectation(departures, witness)):
            return 0.0
        return norm(expectation.legal() - witness.expectation(recipe=exact).legal())
