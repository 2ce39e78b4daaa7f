"""`quantcheck submit`."""

import sys
from pathlib import Path
from typing import Any

import click

from quantcheck.harness.cli.common import PATH, as_typed, count, with_flags
from quantcheck.harness.cli.report import build_site
from quantcheck.harness.results.records import MOST_SHARDS
from quantcheck.harness.runner.options import EXECUTION, SELECTION, request_from
from quantcheck.harness.runner.signals import terminate_like_ctrl_c
from quantcheck.harness.spec.errors import UsageError

_FORWARDED = (
    *(flag for flag in SELECTION if flag.name != "shard"),
    *(
        flag
        for flag in EXECUTION
        if flag.name in ("target", "seed", "shape", "timeout", "no-bench")
    ),
)


@click.command()
@click.option(
    "--partition", multiple=True, metavar="GENERATION=NAME", help="Such as sm90=h100. Repeatable."
)
@click.option(
    "--constraint",
    multiple=True,
    metavar="GENERATION=FEATURE",
    help="Instead of a partition, or with one.",
)
@click.option(
    "--out", required=True, type=PATH, metavar="DIR", help="A new folder that the nodes share."
)
@click.option(
    "--shards",
    default=4,
    type=click.IntRange(1, MOST_SHARDS),
    show_default=True,
    help="Jobs for each generation.",
)
@count("--minutes", 120, 1, "A job's time limit, at which it is requeued and resumes.")
@count("--cpus", 8, 1, "For each job.")
@click.option(
    "--sbatch", multiple=True, metavar="OPTION=VALUE", help="Such as account=mine. Repeatable."
)
@click.option("--no-wait", is_flag=True, help="Return once the jobs are queued.")
@with_flags(_FORWARDED)
def submit(
    partition: tuple[str, ...],
    constraint: tuple[str, ...],
    out: Path,
    sbatch: tuple[str, ...],
    no_wait: bool,
    **values: Any,
) -> None:
    """Run the matrix on Slurm, as a job array for each generation, and build the site.

    Exits with 1 if a cell was not as expected or a shard never reported. Ctrl-C cancels the jobs.
    """
    from quantcheck.harness.runner import slurm
    from quantcheck.harness.runner.plan.planner import Planner

    places, sizes = (
        slurm.destinations(partition, constraint),
        {n: values.pop(n) for n in ("shards", "minutes", "cpus")},
    )
    if wrong := [text for text in sbatch if "=" not in text or not text.isprintable()]:
        raise UsageError(f"--sbatch must be OPTION=VALUE, such as account=mine, not {wrong[0]!r}")
    # Bad input stops here, and not after an hour in the queue.
    Planner(request_from(values), imports=False)
    arguments = []
    for flag in _FORWARDED:
        given = values[flag.key] if flag.repeats else filter(None, [values[flag.key]])
        arguments += [
            f"--{flag.name}={value}" if flag.metavar else f"--{flag.name}" for value in given
        ]
    extra = dict(text.lstrip("-").split("=", 1) for text in sbatch)
    jobs = slurm.submit(places, arguments, out, **sizes, sbatch=extra, say=click.echo)
    if no_wait:
        click.echo(f"Once they end: {as_typed('report', out, '--out', out / 'dashboard')}")
        return
    try:
        with terminate_like_ctrl_c():
            slurm.wait(jobs)
    except KeyboardInterrupt:
        slurm.cancel(jobs)
        raise
    for problem in (problems := list(slurm.problems(jobs))):
        click.echo(problem)
    if any(shard.folder.exists() for _, shard in jobs):
        build_site([out], out / "dashboard")
    sys.exit(int(bool(problems)))
