"""`quantcheck compare`."""

import sys
from pathlib import Path

import click

from quantcheck.harness.cli.common import PATH, RULINGS
from quantcheck.harness.report.compare import compare as compare_runs


@click.command()
@click.argument("base", metavar="BASE...", nargs=-1, required=True, type=PATH)
@click.argument("new", type=PATH)
@click.option(
    "--window",
    type=click.IntRange(min=1),
    help="How many runs before a slowdown set the usual speed. By default, all at that level do.",
)
@RULINGS
def compare(
    base: tuple[Path, ...], new: Path, window: int | None, expect: tuple[Path, ...]
) -> None:
    """Say which regressions are open after NEW. BASE is a run, several, or a folder of them.

    Exits with 1 for a failure, a lost cell, a silent job, a new skip or xfail, weaker evidence or
    a slowdown.
    """
    sys.exit(int(compare_runs(base, new, window, expect, click.echo)))
