"""`report`, `compare` and `export`. A RUN is a run's folder, or any folder above some."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from harness.cli.common import PATH, count
from harness.errors import UsageError
from harness.history import comparing
from harness.history.changes import WINDOW
from harness.history.exports import FORMATS
from harness.history.snapshots import current, find_snapshots


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, metavar="DIR", help="Where index.html goes.")
def report(runs: tuple[Path, ...], out: Path) -> None:
    """Build a static site from runs, or from folders of them.

    A damaged run is a warning. Exits with 2 if none can be read.
    """
    build_site(runs, out)


def build_site(runs: Sequence[Path], out: Path) -> None:
    from harness.dashboard.site import INDEX, write_site

    board = write_site(runs, out)
    snapshots = [update.snapshot for view in board.columns for update in view.updates]
    _warn(
        [
            *board.notices,
            *(f"{s.column}: shard {n} never reported" for s in snapshots for n in s.absent_shards),
        ]
    )
    click.echo(f"Dashboard: {out / INDEX}")


@click.command()
@click.argument("base", metavar="BASE...", nargs=-1, required=True, type=PATH)
@click.argument("new", type=PATH)
@count("--window", WINDOW, 1, "How many of the last runs in BASE set the usual speed.")
def compare(base: tuple[Path, ...], new: Path, window: int) -> None:
    """Say what changed in NEW. BASE is a run, several, or a folder of them.

    Exits 1 for a new failure, a lost cell, a new skip or xfail, weaker evidence or a slowdown.
    """
    sys.exit(int(comparing.compare(base, new, window, click.echo)))


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--format", "name", required=True, type=click.Choice(list(FORMATS)))
@click.option("--out", type=PATH, metavar="FILE", help="The default is standard output.")
def export(runs: tuple[Path, ...], name: str, out: Path | None) -> None:
    """Write each environment's latest run, with all its shards, in another format."""
    notices: list[str] = []
    latest = current(find_snapshots(runs, notices))
    text = FORMATS[name](latest, notices).encode()
    _warn(notices)
    if out is None:
        click.echo(text, nl=False)
        return
    if any(
        out.resolve() == path.resolve() for s in latest for part in s.parts for path in part.files
    ):
        raise UsageError(f"{out} is part of the run: choose another --out")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(text)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None


def _warn(notices: Sequence[str]) -> None:
    for notice in dict.fromkeys(notices):
        click.echo(f"Warning: {notice}", err=True)


COMMANDS = (report, compare, export)
