"""`quantcheck mutants --generated`, and `--rewrites`."""

import contextlib
import datetime
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from quantcheck.harness.results.cache import check_room, use_own_caches
from quantcheck.harness.results.limits import read_json
from quantcheck.harness.runner.set_up import prepare_to_judge
from quantcheck.harness.spec.errors import UsageError

if TYPE_CHECKING:
    from quantcheck.suites.mutants.generated.campaign import Campaign

_T = TypeVar("_T")
_FAULTS, _REWRITES, _SUMMARY = "faults.jsonl", "rewrites.jsonl", "generated.json"
_SURVEYING = "Running the originals, to see which lines each cell reaches."
_STEPS = 20  # lines of progress


def faults(
    count: int,
    seed: int,
    subjects: Sequence[str],
    ops: Sequence[str],
    share: str | None,
    target: str | None,
    out: Path | None,
    resume: bool,
    workers: int | None,
) -> int:
    with _campaign(subjects, ops, target, workers, seeks_witnesses=True) as campaign:
        from quantcheck.suites.mutants.generated import scores
        from quantcheck.suites.mutants.generated.campaign import Fate

        file = _stopped_file(out, campaign, seed) if resume else _new_file(out, _FAULTS)
        click.echo(_SURVEYING)
        campaign.survey(campaign.hosts.places(quick=True) if subjects else [])
        drawn = campaign.draw(count, seed, lambda c: share in (None, scores.share_of(c)))
        found = scores.read(file, drawn, campaign.hosts.places(quick=False)) if resume else []
        _begin(campaign, len(drawn), count, seed, file)
        for each in found:
            del drawn[each.change]
        try:
            found.extend(_stored(campaign.fates(drawn), len(drawn), scores.record, file))
        finally:
            unreached = scores.unreached_lines(campaign.unreached() if subjects else [])
            _report(campaign, [*scores.lines(found, has_shares=not subjects), *unreached], file)
    fates = {each.fate: each for each in found}
    if void := fates.get(Fate.VOID):
        raise UsageError(
            f"{void.place} fails as it is, which hides its survivors: mend it, or add an xfail"
        )
    if not fates.keys() & {Fate.CAUGHT, Fate.SURVIVED}:
        raise UsageError("no fault had a witness, so nothing was measured: draw more")
    return int(Fate.SURVIVED in fates)


def rewrites(
    rewrites: int,
    seed: int,
    ops: Sequence[str],
    target: str | None,
    out: Path | None,
    workers: int | None,
) -> int:
    with _campaign((), ops, target, workers, seeks_witnesses=False) as campaign:
        from quantcheck.suites.mutants.generated import alarms

        file = _new_file(out, _REWRITES)
        click.echo(_SURVEYING)
        drawn = alarms.draw(campaign, rewrites, seed)
        _begin(campaign, len(drawn), rewrites, seed, file)
        found: list[alarms.Judged] = []
        try:
            judged = alarms.judged(campaign, drawn)
            found.extend(_stored(judged, len(drawn), alarms.Judged.record, file))
        finally:
            _report(campaign, alarms.lines(found), file)
    if all(each.verdict is alarms.Verdict.SAME_BITS for each in found):
        raise UsageError("no rewrite moved a bit, so nothing was measured: draw more")
    return int(any(each.failure for each in found))


@contextlib.contextmanager
def _campaign(
    subjects: Sequence[str],
    ops: Sequence[str],
    target: str | None,
    workers: int | None,
    *,
    seeks_witnesses: bool,
) -> Iterator["Campaign"]:
    """torch is imported only after its caches have been chosen."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a wrong kernel could spoil a GPU for other work
    use_own_caches()
    check_room()
    prepare_to_judge(has_a_gpu=False, compile_threads=1)
    from quantcheck.harness.compat import compiler
    from quantcheck.harness.execution.simulation import tensor_cores
    from quantcheck.harness.spec.generations import CPU
    from quantcheck.suites.mutants.generated.campaign import Campaign
    from quantcheck.suites.mutants.generated.places import Hosts
    from quantcheck.suites.mutants.generated.trial import Trials

    compiler.import_compiler()
    hosts = Hosts.of(subjects, ops, target)
    if hosts.planner.targets(CPU):
        tensor_cores.library()
    with tempfile.TemporaryDirectory(prefix="quantcheck-") as scratch:
        trials = Trials(hosts.planner, Path(scratch), seeks_witnesses)
        yield Campaign(hosts, trials, workers or len(os.sched_getaffinity(0)))


def _new_file(out: Path | None, name: str) -> Path:
    from quantcheck.harness.runner.session import fresh_folder

    out = out or fresh_folder(datetime.datetime.now(datetime.UTC))
    if any((out / each).exists() for each in (_SUMMARY, name)):
        raise UsageError(f"{out} holds generated changes already: choose another --out")
    return out / name


def _stopped_file(out: Path | None, campaign: "Campaign", seed: int) -> Path:
    if out is None or not all((out / name).exists() for name in (_SUMMARY, _FAULTS)):
        raise UsageError(f"--resume needs --out, with a folder that holds {_FAULTS}")
    summary = read_json(out / _SUMMARY)
    if summary["seed"] != seed:
        raise UsageError(f"{out} was drawn with --seed {summary['seed']}")
    if summary["environment"]["versions"] != campaign.hosts.planner.environment().versions:
        raise UsageError(f"{out} ran with other versions: {summary['environment']['versions']}")
    return out / _FAULTS


def _begin(campaign: "Campaign", drawn: int, wanted: int, seed: int, file: Path) -> None:
    left_out = {str(p): s.problem for p, s in campaign.surveys.items() if s.problem}
    for place, problem in left_out.items():
        if not problem.startswith("unsupported"):
            click.echo(f"Left out {place}: {problem}")
    if not drawn:
        raise UsageError("no cell that passes runs any line that a rule can change")
    click.echo(f"{drawn} {file.stem}{', which is all there are' * (drawn < wanted)}, into {file}")
    environment = asdict(campaign.hosts.planner.environment())
    summary = {"format": 1, "environment": environment, "seed": seed, "drawn": drawn}
    file.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(summary | {"left_out": left_out}, indent=1)
    file.with_name(_SUMMARY).write_text(text + "\n", encoding="utf-8")


def _stored(
    results: Iterable[_T], count: int, record: Callable[[_T], object], file: Path
) -> Iterator[_T]:
    with file.open("a", encoding="utf-8") as stream:
        for done, each in enumerate(results, 1):
            print(json.dumps(record(each)), file=stream, flush=True)
            yield each
            if done % max(count // _STEPS, 10) == 0:
                click.echo(f"{done}/{count}")


def _report(campaign: "Campaign", lines: Iterable[str], file: Path) -> None:
    """Also of a run that is stopped, whose first draws are as fair a sample as all are."""
    from quantcheck.harness.report.messages import NO_GPU, machine

    for line in (*lines, "", machine(campaign.hosts.planner.environment())):
        click.echo(line)
    click.echo(f"Details: {file}\n{NO_GPU}")
