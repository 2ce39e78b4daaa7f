"""Putting a subject's results before the oracle."""

import collections
import functools
import hashlib
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from harness import compat
from harness.execution.instance import Observation, raw_bytes
from harness.ops.base import Expected, History, Probed
from harness.ops.families import GAUSSIAN, UNLIKE_BLOCKS
from harness.ops.inputs import Inputs
from harness.oracle.operand import Suppose, as_written
from harness.oracle.verdict import Verdict

Verdicts = dict[str, Verdict]
Draws = Sequence[Observation]  # of identical calls
Run = Callable[[Inputs], Observation]

# Many draws make the limits of stochastic rounding tight. Two still show a gross fault.
_MANY_DRAWS, _FEW_DRAWS = 24, 2
# Each of a tensor's hundreds of rows can be unlucky, so they get more chances than the whole.
_FRESH_SEEDS, _FRESH_SEEDS_FOR_LINES = 2, 4
_SEED_STRIDE = 100
_AMAXES = "amaxes"
_REMEMBERED = 50_000
# Most modes give the same bits, so a verdict is looked up by the results that earned it.
_remembered: collections.OrderedDict[object, Any] = collections.OrderedDict()
_histories: weakref.WeakKeyDictionary[Observation, History] = weakref.WeakKeyDictionary()


class Judged(NamedTuple):
    draws: Draws
    verdicts: Verdicts


def call_repeatedly(run: Run, inputs: Inputs) -> Draws:
    """As often as the recipe's rounding needs."""
    count = 1
    if inputs.op.is_stochastic(inputs.setting) and not inputs.evaluate:
        count = _MANY_DRAWS if inputs.family in (GAUSSIAN, UNLIKE_BLOCKS) else _FEW_DRAWS
        # Modes that agree bit for bit then share their verdicts here too.
        torch.manual_seed(zlib.crc32(f"{inputs.label}/{inputs.seed}".encode()))
    return [run(inputs) for _ in range(count)]


def judge_calls(run: Run, inputs: Inputs, leave_out: Collection[str] = ()) -> Verdicts:
    return judged_calls(run, inputs, leave_out).verdicts


def judged_calls(run: Run, inputs: Inputs, leave_out: Collection[str] = ()) -> Judged:
    return next(judge_steps(lambda usual: [call_repeatedly(run, usual)], inputs, leave_out))


def judge_steps(
    record: Callable[[Inputs], Sequence[Draws]], inputs: Inputs, leave_out: Collection[str] = ()
) -> Iterator[Judged]:
    """Judge each step that `record` runs. To confirm a problem, all run again on fresh seeds.

    Tensors in `leave_out` are not judged. The caller may add to it between steps.
    """

    @functools.cache
    def steps(attempt: int) -> Sequence[Draws]:
        return record(replace(inputs, seed=inputs.seed + _SEED_STRIDE * attempt))

    for index, draws in enumerate(steps(0)):
        verdicts = judge(draws, leave_out)
        for attempt in range(1, _FRESH_SEEDS_FOR_LINES + 1):
            doubtful = {
                name: verdict
                for name, verdict in verdicts.items()
                if verdict.tentative and (verdict.suspects or attempt <= _FRESH_SEEDS)
            }
            if doubtful:
                fresh = judge(steps(attempt)[index], leave_out)
                verdicts |= {name: found.retried(fresh[name]) for name, found in doubtful.items()}
        yield Judged(draws, verdicts)


def judge(draws: Draws, leave_out: Collection[str] = ()) -> Verdicts:
    names = [name for name in draws[0].results if name not in leave_out]
    return _look_up(draws, names)


def expected_of(seen: Observation, suppose: Suppose = as_written) -> Expected:
    inputs = seen.inputs
    sample = replace(inputs.sample, probes=_probes(seen))
    return inputs.op.expect(replace(inputs.setting, suppose=suppose), sample, _in_force(seen))


def recorded_amaxes(step: Observation) -> History:
    """What delayed scaling may have recorded in that step."""
    amaxes: History = _look_up([step], [_AMAXES])[_AMAXES]
    if not step.inputs.cached:
        return amaxes
    return {name: amaxes[name] for name in amaxes.keys() - step.inputs.op.weights(amaxes)}


def problems(verdicts: Verdicts, label: str) -> list[str]:
    return [f"[{label}] {name}: {v.problem}" for name, v in verdicts.items() if v.problem]


def confirmed(verdicts: Verdicts) -> set[str]:
    """A chain's tensors that failed on every seed. Each further failure takes a long search."""
    return {name for name, verdict in verdicts.items() if verdict.tentative}


def _look_up(draws: Draws, names: Sequence[str]) -> dict[str, Any]:
    inputs, history = draws[0].inputs, _in_force(draws[0])
    results = {name: [draw.results[name] for draw in draws] for name in draws[0].results}
    digests = {name: _digest(tensors) for name, tensors in results.items()}
    digests[_AMAXES] = b"".join(digests.values())
    # With probes, what is expected of one result depends on the others.
    context = inputs, tuple(sorted(history.items())), *(digests[name] for name in _probes(draws[0]))
    keys = {name: (context, name, digest) for name, digest in digests.items()}
    found = {name: _remembered[keys[name]] for name in names if keys[name] in _remembered}
    if len(found) < len(names):
        expected = expected_of(draws[0])
        # A chain's amaxes depend on the legal results that its search finds.
        for name in results if _AMAXES in names else [n for n in names if n not in found]:
            found[name] = expected.tensors[name].judge(results[name])
        if inputs.setting.recipe.stateful and results.keys() <= found.keys():
            found[_AMAXES] = expected.amaxes()
        _remembered.update({keys[name]: value for name, value in found.items()})
        while len(_remembered) > _REMEMBERED:
            _remembered.popitem(last=False)
    return {name: found[name] for name in names}


def _probes(seen: Observation) -> dict[str, Probed]:
    return {name: result for name, result in seen.results.items() if isinstance(result, Probed)}


def _in_force(observation: Observation) -> History:
    """The amaxes behind a call's scales. A cached weight keeps the scale that it was cast with."""
    history = _largest_until(observation.previous)
    refreshed = observation
    while refreshed.inputs.cached and refreshed.previous:
        refreshed = refreshed.previous
    then, weights = _largest_until(refreshed.previous), observation.inputs.op.weights(history)
    kept = {name: amaxes for name, amaxes in history.items() if name not in weights}
    return kept | {name: then[name] for name in weights if name in then}


def _largest_until(step: Observation | None) -> History:
    if step is None:
        return {}
    if step not in _histories:
        history = dict(_largest_until(step.previous))
        for name, amaxes in recorded_amaxes(step).items():
            history[name] = tuple(map(max, amaxes, history.get(name, amaxes)))
        _histories[step] = history
    return _histories[step]


def _digest(results: Sequence[object]) -> bytes:
    digest = hashlib.sha256(str([type(result) for result in results]).encode())
    for tensor in compat.tensors_in(results):
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(raw_bytes(tensor).numpy().data)
    return digest.digest()
