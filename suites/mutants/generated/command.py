"""`quantcheck mutants --generated`."""

import datetime
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from quantcheck.harness.results.cache import check_room, use_own_caches
from quantcheck.harness.runner.set_up import prepare_to_judge
from quantcheck.harness.spec.errors import UsageError

_FAULTS, _SUMMARY = "faults.jsonl", "generated.json"
_STEPS = 20  # lines of progress


def run(
    count: int,
    seed: int,
    subjects: Sequence[str],
    ops: Sequence[str],
    share: str | None,
    target: str | None,
    out: Path | None,
    workers: int | None,
) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a wrong kernel could spoil a GPU for other work
    use_own_caches()
    check_room()
    prepare_to_judge(has_a_gpu=False, compile_threads=1)
    from quantcheck.harness.compat import compiler
    from quantcheck.harness.execution.simulation import tensor_cores
    from quantcheck.harness.report.messages import NO_GPU, machine
    from quantcheck.harness.runner.session import fresh_folder
    from quantcheck.harness.spec.generations import CPU
    from quantcheck.suites.mutants.generated import scores
    from quantcheck.suites.mutants.generated.campaign import Campaign, Fate
    from quantcheck.suites.mutants.generated.places import Hosts
    from quantcheck.suites.mutants.generated.trial import Trials

    compiler.import_compiler()
    planner = (hosts := Hosts.of(subjects, ops, target)).planner
    if planner.targets(CPU):
        tensor_cores.library()
    out = out or fresh_folder(datetime.datetime.now(datetime.UTC))
    if (out / _FAULTS).exists():
        raise UsageError(f"{out} holds generated faults already: choose another --out")
    with tempfile.TemporaryDirectory(prefix="quantcheck-") as scratch:
        campaign = Campaign(
            hosts, Trials(planner, Path(scratch)), workers or len(os.sched_getaffinity(0))
        )
        click.echo("Running the originals, to see which lines each cell reaches.")
        campaign.survey(hosts.places(quick=True) if subjects else [])
        drawn = campaign.draw(count, seed, lambda c: share in (None, scores.share_of(c)))
        left_out = {str(p): s.problem for p, s in campaign.surveys.items() if s.problem}
        for place, problem in left_out.items():
            if not problem.startswith("unsupported"):
                click.echo(f"Left out {place}: {problem}")
        if not drawn:
            raise UsageError("no cell that passes runs any line that a rule can change")
        every = ", which is all there are" * (len(drawn) < count)
        click.echo(f"{len(drawn)} faults{every}, into {out}")
        out.mkdir(parents=True, exist_ok=True)
        faults = []
        with (out / _FAULTS).open("w", encoding="utf-8") as file:
            for fault in campaign.fates(drawn):
                faults.append(fault)
                print(json.dumps(scores.record(fault)), file=file, flush=True)
                if len(faults) % max(len(drawn) // _STEPS, 10) == 0:
                    click.echo(f"{len(faults)}/{len(drawn)}")
    environment = planner.environment()
    summary = {"format": 1, "environment": asdict(environment), "seed": seed, "left_out": left_out}
    (out / _SUMMARY).write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
    for line in (
        *scores.lines(faults, has_shares=not subjects),
        *scores.unreached_lines(campaign.unreached() if subjects else []),
        *("", machine(environment), f"Details: {out / _FAULTS}", NO_GPU),
    ):
        click.echo(line)
    fates = {each.fate: each for each in faults}
    if void := fates.get(Fate.VOID):
        raise UsageError(
            f"{void.place} fails as it is, which hides its survivors: mend it, or add an xfail"
        )
    if not fates.keys() & {Fate.CAUGHT, Fate.SURVIVED}:
        raise UsageError("no fault had a witness, so nothing was measured: draw more")
    return int(Fate.SURVIVED in fates)
