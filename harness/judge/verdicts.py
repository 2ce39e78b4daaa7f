"""Putting a subject's results before the oracle."""

import functools
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.execution.instances import Retries
from quantcheck.harness.judge import memo
from quantcheck.harness.ops.base import Expected, History, Probed, Setting
from quantcheck.harness.ops.inputs.families import GAUSSIAN, UNLIKE_BLOCKS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.oracle.chain.graph import Picks
from quantcheck.harness.oracle.chain.search import ChainExpectation
from quantcheck.harness.oracle.operand import Suppose, as_written
from quantcheck.harness.oracle.retries import FEW_DRAWS, HASTY_ATTEMPTS, MANY_DRAWS, retried
from quantcheck.harness.oracle.verdict import Verdict, of_identical_calls
from quantcheck.harness.spec.recipes import Recipe

Verdicts = dict[str, Verdict]
Draws = Sequence[Observation]  # of identical calls
Run = Callable[[Inputs], Observation]

_UNSTEADY_CALLS = 8  # in each retry, where identical calls have differed
_SEED_STRIDE = 100
_AMAXES = "amaxes"
_starts: weakref.WeakKeyDictionary[Observation, tuple[Picks, bool]] = weakref.WeakKeyDictionary()
_histories: weakref.WeakKeyDictionary[Observation, History] = weakref.WeakKeyDictionary()


class Judged(NamedTuple):
    draws: Draws
    verdicts: Verdicts


def call_repeatedly(run: Run, inputs: Inputs) -> Draws:
    """As often as the recipe's rounding needs."""
    count = 1
    if inputs.is_stochastic and not inputs.evaluate:
        # In a model, each call gives a layer other operands, so the calls have no common mean.
        many = inputs.family in (GAUSSIAN, UNLIKE_BLOCKS) and not inputs.op.model
        count = MANY_DRAWS if many else FEW_DRAWS
        # Modes that agree bit for bit then share their verdicts here too.
        torch.manual_seed(zlib.crc32(f"{inputs.label}/{inputs.seed}".encode()))
    return [run(inputs) for _ in range(count)]


def judge_calls(run: Run, inputs: Inputs, leave_out: Collection[str] = ()) -> Verdicts:
    return judged_calls(run, inputs, leave_out).verdicts


def judged_calls(run: Run, inputs: Inputs, leave_out: Collection[str] = ()) -> Judged:
    return next(judge_steps(lambda usual: [call_repeatedly(run, usual)], inputs, leave_out))


def judge_steps(
    record: Callable[[Inputs], Sequence[Draws]],
    inputs: Inputs,
    leave_out: Collection[str] = (),
    *,
    repeats: int = 0,
    retries: Retries | None = None,
) -> Iterator[Judged]:
    """Judge each step that `record` runs, and again in each of `repeats` identical runs.

    To confirm a tentative problem, all steps run again: on the same inputs, on fresh seeds, and on
    inputs near the first, which keep a fault that depends on the data and lose their bad luck.
    Tensors in `leave_out` are not judged. The caller may add to it between steps.
    """

    @functools.cache
    def steps(given: Inputs, repeat: int) -> Sequence[Draws]:
        return record(given)

    def unlike_calls(given: Inputs, index: int, count: int) -> list[Draws]:
        """Step `index` of `count` identical runs, without those that repeat another's bits."""
        first = steps(given, 0)[index]
        if count == 1 or len(first) > 1:  # stochastic rounding's draws are repeats already
            return [first]
        calls: dict[bytes, Draws] = {}
        for draws in (steps(given, repeat)[index] for repeat in range(count)):
            if _have_one_history(draws[0], first[0]):
                calls.setdefault(memo.digest(draws[0].results, draws[0].replicas), draws)
        return list(calls.values())

    def fresh(attempt: int) -> Inputs:
        return replace(inputs, seed=inputs.seed + _SEED_STRIDE * attempt)

    def nearby(attempt: int) -> Inputs:
        return replace(inputs, nudge=attempt)

    def on(others: Callable[[int], Inputs], index: int, count: int, attempt: int) -> Verdicts:
        calls = unlike_calls(others(attempt), index, count)
        return _judge_identical(calls, leave_out, hasty=attempt < HASTY_ATTEMPTS).verdicts

    for index in range(len(steps(inputs, 0))):
        calls = unlike_calls(inputs, index, 1 + repeats)
        draws, first = _judge_identical(calls, leave_out, hasty=True)
        if not repeats and any(verdict.tentative for verdict in first.values()):
            calls = unlike_calls(inputs, index, 2)
            draws, first = _judge_identical(calls, leave_out, hasty=True)
        if retries and retries.ended_by:
            first = {name: verdict for name, verdict in first.items() if not verdict.suspects}
        count = _UNSTEADY_CALLS if len(calls) > 1 else 1
        verdicts = retried(first, functools.partial(on, fresh, index, count))
        cleared = {name: first[name] for name, verdict in verdicts.items() if not verdict.problem}
        for name, verdict in retried(cleared, functools.partial(on, nearby, index, count)).items():
            if verdict.problem:
                where = "other seeds are right in that place, so the place depends on the data"
                problem = f"{verdict.problem}; {where}"
                verdicts[name] = replace(verdict, problem=problem)
        if retries and not retries.always and any(v.tentative for v in verdicts.values()):
            retries.ended_by = retries.ended_by or draws[0].inputs.label
        yield Judged(draws, verdicts)


def _judge_identical(calls: Sequence[Draws], leave_out: Collection[str], *, hasty: bool) -> Judged:
    """A diagnosis gets the call with the most problems."""
    each = [Judged(draws, judge(draws, leave_out, hasty=hasty)) for draws in calls]
    worst = max(each, key=lambda call: sum(bool(v.problem) for v in call.verdicts.values()))
    verdicts = {
        name: of_identical_calls([call.verdicts[name] for call in each if name in call.verdicts])
        for name in worst.verdicts
    }
    return Judged(worst.draws, verdicts)


def judge(draws: Draws, leave_out: Collection[str] = (), *, hasty: bool = False) -> Verdicts:
    names = [name for name in draws[0].results if name not in leave_out]

    def of(seen: Draws) -> Verdicts:
        _starts.setdefault(seen[0], (seen[0].fit.picks, hasty))
        with dispatch.unwatched():  # a simulation's mode would only slow the oracle
            return _look_up(seen, names)

    def of_every_rank() -> Verdicts:
        verdicts = of(draws)
        for rank in sorted({rank for draw in draws for rank in draw.replicas}):
            own = of([replace(d, results={**d.results, **d.replicas.get(rank, {})}) for d in draws])
            for name in {n for d in draws for n in d.replicas.get(rank, ())}.intersection(names):
                gravest = max(verdicts[name], own[name], key=_gravity)
                where = f"; the copies on ranks 0 and {rank} differ"
                if gravest.problem and "the copies on ranks" not in gravest.problem:
                    where += f", and this is rank {rank}'s" * (gravest is own[name])
                    verdicts[name] = replace(gravest, problem=gravest.problem + where)
        return verdicts

    return draws[0].ranks.on_the_first("the oracle", of_every_rank)


def _gravity(verdict: Verdict) -> tuple[bool, bool, bool]:
    return bool(verdict.problem), not verdict.tentative, not verdict.suspects


def expected_of(
    seen: Observation, suppose: Suppose = as_written, recipe: Recipe | None = None
) -> Expected:
    """Under another `recipe`, the values stay those that were drawn for the cell's own."""
    setting = seen.inputs.setting
    supposed = replace(setting, suppose=suppose, recipe=recipe or setting.recipe, drawn=setting)
    return _expected(seen, supposed, {} if recipe else seen.fit.picks)


def recorded_amaxes(step: Observation) -> History:
    """What delayed scaling may have recorded in that step."""
    amaxes: History = step.ranks.on_the_first(_AMAXES, lambda: _look_up([step], [_AMAXES])[_AMAXES])
    if not step.inputs.cached:
        return amaxes
    return {name: amaxes[name] for name in amaxes.keys() - step.inputs.signature.weights}


def problems(verdicts: Verdicts, label: str) -> list[str]:
    return [f"[{label}] {name}: {v.problem}" for name, v in verdicts.items() if v.problem]


def confirmed(verdicts: Verdicts) -> set[str]:
    """A chain's tensors that failed for good. Each further failure takes a long search."""
    return {name for name, verdict in verdicts.items() if verdict.problem and verdict.searched}


def _look_up(draws: Draws, names: Sequence[str]) -> dict[str, Any]:
    seen, inputs = draws[0], draws[0].inputs
    start, hasty = _starts.setdefault(seen, (seen.fit.picks, False))
    results = {name: [draw.results[name] for draw in draws] for name in seen.results}
    digests = {name: memo.digest(name, tensors) for name, tensors in results.items()}
    judged = list(results) if _AMAXES in names else names
    # With probes or caches, what is expected of one result depends on the others.
    context = memo.digest(
        inputs.op.identity,
        {name: value for name, value in vars(inputs.setting).items() if name != "suppose"},
        vars(inputs.sample),
        seen.fit.spelling,
        sorted(_in_force(seen).items()),
        [digests[name] for name in (*_probes(seen), *inputs.signature.caches)],
    )
    # A chain's search goes from one result to the next, so its verdicts share one entry.
    search = memo.digest(context, sorted(start.items()), hasty, [digests[name] for name in judged])
    keys = {name: memo.digest(context, digests[name]) for name in judged}
    chained: dict[str, Any]
    chained, picks = memo.recall(search) or ({}, start)
    found = {name: known for name in judged if (known := memo.recall(keys[name]))} | chained
    if not found.keys() >= set(names):
        expected = _expected(seen, inputs.setting, start)
        chained, picks = {}, start
        for name in judged:
            if isinstance(expectation := expected.tensors[name], ChainExpectation):
                expectation.chain.hasty = hasty
                chained[name] = expectation.judge(results[name])
                picks = expectation.chain.matched
            elif name not in found:
                found[name] = memo.remember(keys[name], expectation.judge(results[name]))
        if inputs.setting.recipe.stateful and len(judged) == len(results):
            chained[_AMAXES] = dict(expected.amaxes())
        if chained:
            memo.remember(search, (chained, picks))
        found |= chained
    if _AMAXES not in names:
        seen.fit.settle(picks)
    return {name: found[name] for name in names}


def _expected(seen: Observation, setting: Setting, start: Picks) -> Expected:
    inputs = seen.inputs
    written = {name: seen.results[name] for name in inputs.signature.caches}
    sample = replace(
        inputs.sample, probes=_probes(seen), written=written, spelling=seen.fit.spelling
    )
    expected = inputs.op.expect(setting, sample, _in_force(seen))
    for expectation in expected.tensors.values():
        if isinstance(expectation, ChainExpectation):
            expectation.chain.start_from(start)
    return expected


def _probes(seen: Observation) -> dict[str, Probed]:
    return {name: result for name, result in seen.results.items() if isinstance(result, Probed)}


def _have_one_history(a: Observation, b: Observation) -> bool:
    return a.ranks.on_the_first("histories", lambda: _in_force(a) == _in_force(b))


def _in_force(observation: Observation) -> History:
    """The amaxes behind a call's scales. A cached weight keeps the scale that it was cast with."""
    history = _largest_until(observation.previous)
    refreshed = observation
    while refreshed.inputs.cached and refreshed.previous:
        refreshed = refreshed.previous
    then, weights = _largest_until(refreshed.previous), observation.inputs.signature.weights
    kept = {name: amaxes for name, amaxes in history.items() if name not in weights}
    return kept | {name: then[name] for name in weights if name in then}


def _largest_until(step: Observation | None) -> History:
    if step is None:
        return {}
    if step not in _histories:
        history = {} if step.clears_history else dict(_largest_until(step.previous))
        for name, amaxes in recorded_amaxes(step).items():
            history[name] = tuple(map(max, amaxes, history.get(name, amaxes)))
        _histories[step] = history
    return _histories[step]
