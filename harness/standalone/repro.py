"""A failed cell as a folder for a bug report, and replaying the calls that are saved there."""

import os
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness import compat
from harness.cache import source_fingerprint
from harness.diagnosis.witnesses import Witness
from harness.environment import detect
from harness.errors import UsageError
from harness.execution.cell import isolated, run_cell
from harness.execution.judging import Draws, call_repeatedly, judge
from harness.execution.launches import keep_kernels_compilable
from harness.execution.trial import Trial
from harness.ops.base import Sample
from harness.ops.inputs import Inputs
from harness.oracle.verdict import Showable
from harness.plan import Planner
from harness.report.wording import explain, machine
from harness.results.records import Manifest, Outcome, Request, Row
from harness.spec.axes import AXES, Cell
from harness.spec.generations import GENERATIONS
from harness.subject import Subject

INPUTS, EXPECTED, SCRIPT = "inputs.pt", "expected.pt", "repro.py"
Saved = Mapping[str, Any]

_HEAD = """$comment

from pathlib import Path

import torch

import quantcheck

SUBJECT = $subject
"""
_REPLAY = """here = Path(__file__).parent
calls = torch.load(here / "inputs.pt")  # the last one fails
expected = torch.load(here / "expected.pt")[$tensor]

results, problems = quantcheck.replay(SUBJECT, $cell, calls)

got = results[$tensor]
worst = torch.unravel_index((got - expected).abs().nan_to_num(torch.inf).argmax(), got.shape)
print(f"largest error at {[*map(int, worst)]}: expected {expected[worst]}, saw {got[worst]}")
raise SystemExit(problems.get($tensor))
"""
_WHOLE_CELL = """# This failure needs more than plain calls, so the whole cell runs.
quantcheck.assert_conforms(
    SUBJECT,
$arguments)
"""


@dataclass(frozen=True)
class _SavedInputs(Inputs):
    saved: Sample = field(default=Sample((), {}), compare=False)
    identity: object = None  # so that no verdict is shared with other values

    @property
    def sample(self) -> Sample:
        return self.saved


def replay(
    subject: Subject | str | os.PathLike[str], cell: str, calls: Sequence[Saved]
) -> tuple[dict[str, Any], dict[str, str]]:
    source = subject if isinstance(subject, Subject) else os.fspath(subject)
    trial = _trial(Planner(Request(cells=[cell]), [source]), Cell.from_id(cell))
    draws = _make_calls(trial, [_loaded(trial, call) for call in calls])
    readable = {name: Witness(draws, name) for name in draws[0].results}
    results = {n: w.got if w.is_readable else draws[0].results[n] for n, w in readable.items()}
    return results, {name: v.problem for name, v in judge(draws).items() if v.problem}


def write_repro(manifest: Manifest, row: Row, folder: Path) -> None:
    """The cell runs again, since a run keeps no tensors. One that crashed is not run."""
    source = manifest.sources[row.cell.subject]
    request = replace(manifest.request, axes={}, cells=[row.cell.id], tier=None, expect=())
    planner = Planner(request, [source])
    trial, failure = _trial(planner, row.cell), None
    if row.outcome not in (Outcome.CRASHED, Outcome.TIMEOUT):
        if (again := run_cell(trial)).outcome is not Outcome.FAILED:
            raise UsageError(
                f"{row.cell.id} {again.outcome} here, so there is nothing to reproduce. The run "
                f"was on {machine(manifest.environment)}"
            )
        failure = _replayable(trial)
    lines = [row.cell.id, machine(manifest.environment), *"\n".join(explain(row)).splitlines()]
    values = {"comment": "\n".join(f"# {line}" for line in lines), "subject": repr(source)}
    if failure:
        calls, witness = failure
        expected = {witness.tensor: witness.nearest}
        values |= {"tensor": repr(witness.tensor), "cell": repr(row.cell.id)}
        script = _HEAD + _REPLAY
    else:
        calls, expected = _first_wrong(trial)
        chosen = {axis: getattr(row.cell, axis) for axis in AXES[1:]}
        chosen |= {"target": list(request.targets), "seed": request.seed}
        values["arguments"] = "".join(f"    {key}={value!r},\n" for key, value in chosen.items())
        script = _HEAD.replace("from pathlib import Path\n\nimport torch\n\n", "") + _WHOLE_CELL
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(list(map(_saved, calls)), folder / INPUTS)
    torch.save(expected, folder / EXPECTED)
    (folder / SCRIPT).write_text(string.Template(script).substitute(values), encoding="utf-8")


def _trial(planner: Planner, cell: Cell) -> Trial:
    keep_kernels_compilable()
    environment = detect()
    generation = GENERATIONS[environment.generation]
    planned = planner.plan(cell, generation)
    if not planner.is_declared(cell) or planner.subjects[cell.subject].absent:
        raise UsageError(f"{cell.id} cannot run: {planned.skip}")
    return planner.trial(cell, torch.device(environment.device), generation)


def _wrong(trial: Trial) -> list[Witness]:
    return [
        Witness(draws, name)
        for calls in trial.judged.values()
        for draws, verdicts in calls
        for name, verdict in verdicts.items()
        if verdict.problem
    ]


def _replayable(trial: Trial) -> tuple[list[Inputs], Witness] | None:
    """The fewest calls to a fresh instance after which the first wrong tensor is wrong again."""
    first = next((witness for witness in _wrong(trial) if witness.is_readable), None)
    if first is None:
        return None
    seen = first.draws[0]
    for earlier in dict.fromkeys([(), seen.earlier[-1:], seen.earlier[:1], seen.earlier]):
        calls = [*earlier, seen.inputs]
        draws = _make_calls(trial, calls)
        if judge(draws)[first.tensor].problem:
            return calls, Witness(draws, first.tensor)
    return None


def _first_wrong(trial: Trial) -> tuple[list[Inputs], dict[str, Tensor]]:
    """Or else the usual inputs, with all that the oracle has one value for."""
    inputs = next((witness.draws[0].inputs for witness in _wrong(trial)), trial.inputs)
    tensors = trial.op.expect(trial.setting, inputs.sample, {}).tensors
    return [inputs], {n: each.legal() for n, each in tensors.items() if isinstance(each, Showable)}


def _make_calls(trial: Trial, calls: Sequence[Inputs]) -> Draws:
    trial.compile_with(fullgraph=False)
    with isolated(trial), trial.interpreting(), compat.cache_keyed_by(source_fingerprint()):
        instance = trial.build(calls[-1])
        for inputs in calls[:-1]:
            instance.run(inputs)
        return call_repeatedly(instance.run, calls[-1])


def _saved(inputs: Inputs) -> Saved:
    sample = inputs.sample
    return {
        "name": inputs.label,
        "args": list(sample.args),
        "params": dict(sample.params),
        "grad_outputs": dict(sample.grads),
        "evaluate": inputs.evaluate,
        "cached_weights": inputs.cached,
    }


def _loaded(trial: Trial, call: Saved) -> Inputs:
    return _SavedInputs(
        trial.op,
        trial.setting,
        trial.inputs.family,
        evaluate=call["evaluate"],
        cached=call["cached_weights"],
        saved=Sample(tuple(call["args"]), call["params"], call["grad_outputs"]),
        identity=object(),
    )
