"""A failed cell as a folder for a bug report."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import CompilePolicy, Instances
from quantcheck.harness.judge.checks.base import CheckResult
from quantcheck.harness.judge.diagnosis.witnesses import Witness
from quantcheck.harness.judge.verdicts import judge
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.oracle.verdict import Showable
from quantcheck.harness.report.messages import explain, machine
from quantcheck.harness.results.records import CheckRecord, Manifest, Outcome, Row
from quantcheck.harness.runner.hosting.guest import Guest
from quantcheck.harness.runner.replay import as_saved, make_calls, prepare
from quantcheck.harness.spec.errors import UsageError

INPUTS, EXPECTED, SCRIPT = "inputs.pt", "expected.pt", "repro.py"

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

if $tensor in problems:
    got = results[$tensor]
    at = torch.unravel_index((got - expected).abs().nan_to_num(torch.inf).argmax(), got.shape)
    print(f"largest error at {[*map(int, at)]}: expected {expected[at]}, saw {got[at]}")
    raise SystemExit(problems[$tensor])
print("It passes now.")
"""
_WHOLE_CELL = """# This failure needs more than plain calls, so the whole cell runs.
_, problems = quantcheck.replay(SUBJECT, $cell, seed=$seed, target=$targets$shapes)
if failed := "\\n".join(filter(None, map(problems.get, $checks))):
    raise SystemExit(failed)
print("It passes now.")
"""


def write_repro(manifest: Manifest, row: Row, folder: Path) -> None:
    """The cell runs again, since a run keeps no tensors. One that crashed is not run."""
    source = manifest.sources[row.cell.subject]
    request = replace(manifest.request, axes={}, cells=[row.cell.id], tier=None, expect=())
    runs_again = row.outcome not in (Outcome.CRASHED, Outcome.TIMEOUT)
    was_simulated = runs_again and any(check.target for check in row.checks)
    simulations = Guest(source).simulations(request) if was_simulated else []
    config, run_whole = prepare(request, source)
    shown = [check for check in row.checks if check.outcome is row.outcome]
    results: Mapping[str, CheckResult] = {}
    if runs_again:
        again, results = run_whole(simulations)
        if again.outcome is not Outcome.FAILED:
            raise UsageError(
                f"{row.cell.id} {again.outcome} here, so there is nothing to reproduce. The run "
                f"was on {machine(manifest.environment)}"
            )
    wrong = _wrong(results, [check for check in shown if not check.target])
    lines = [row.cell.id, machine(manifest.environment), *"\n".join(explain(row)).splitlines()]
    values = {"comment": "\n".join(f"# {line}" for line in lines)}
    values |= {"subject": repr(source), "cell": repr(row.cell.id)}
    # Plain calls would be captured, which a failure of `capture` may have ruled out.
    policies = [result.policy for result in results.values() if result.policy]
    graphs = {Instances(config, policy).uses_cuda_graphs for policy in (CompilePolicy(), *policies)}
    if len(graphs) == 1 and (failure := _replayable(config, wrong)):
        calls, witness = failure
        expected = {witness.tensor: witness.nearest}
        values["tensor"] = repr(witness.tensor)
        script = _HEAD + _REPLAY
    else:
        calls, expected = _first_wrong(config, wrong)
        values |= {"seed": str(request.seed), "targets": repr(list(request.targets))}
        values["shapes"] = f", shape={[*request.own_shapes]}" * bool(request.own_shapes)
        values["shapes"] += f", ranks={request.ranks}" * bool(config.setting.variant.parallelism)
        values["checks"] = repr([check.title for check in shown]) if shown else "problems"
        script = _HEAD.replace("from pathlib import Path\n\nimport torch\n\n", "") + _WHOLE_CELL
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(list(map(as_saved, calls)), folder / INPUTS)
    torch.save(expected, folder / EXPECTED)
    (folder / SCRIPT).write_text(string.Template(script).substitute(values), encoding="utf-8")


def _wrong(results: Mapping[str, CheckResult], shown: Sequence[CheckRecord]) -> list[Witness]:
    """Those behind the checks that the run showed, and not behind what it excused."""

    def is_shown(check: str, witness: Witness) -> bool:
        labels = f"[{witness.label}]", f"[{witness.label}, cached weights]"
        return any(
            (each.name, each.tensor or witness.tensor) == (check, witness.tensor)
            and any(text.startswith(labels) for text in each.symptoms or [each.detail])
            for each in shown
        )

    return [
        witness
        for check, result in results.items()
        for draws, verdicts in result.calls
        for name, verdict in verdicts.items()
        if verdict.problem and is_shown(check, witness := Witness(draws, name))
    ]


def _replayable(
    config: CellConfig, wrong: Sequence[Witness]
) -> tuple[list[Inputs], Witness] | None:
    """The fewest calls to a fresh instance after which the first wrong tensor is wrong again."""
    first = next((witness for witness in wrong if witness.is_readable), None)
    if first is None:
        return None
    seen = first.draws[0]
    for earlier in dict.fromkeys([(), seen.earlier[-1:], seen.earlier[:1], seen.earlier]):
        calls = [*earlier, seen.inputs]
        draws = make_calls(config, calls)
        if judge(draws)[first.tensor].problem:
            return calls, Witness(draws, first.tensor)
    return None


def _first_wrong(
    config: CellConfig, wrong: Sequence[Witness]
) -> tuple[list[Inputs], dict[str, Tensor]]:
    """Or else the usual inputs, with all that the oracle has one value for."""
    inputs = next((witness.draws[0].inputs for witness in wrong), config.inputs)
    tensors = config.op.expect(config.setting, inputs.sample, {}).tensors
    return [inputs], {n: each.legal() for n, each in tensors.items() if isinstance(each, Showable)}
