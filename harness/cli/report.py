"""`quantcheck report`."""

from collections.abc import Sequence
from pathlib import Path

import click

from quantcheck.harness.cli.common import PATH, RULINGS, warn


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", required=True, type=PATH, metavar="DIR", help="Where index.html goes.")
@RULINGS
def report(runs: tuple[Path, ...], out: Path, expect: tuple[Path, ...]) -> None:
    """Build a static site from runs, or from folders of them.

    A damaged run is a warning. Exits with 2 if none can be read.
    """
    build_site(runs, out, expect)


def build_site(runs: Sequence[Path], out: Path, expect: Sequence[Path] = ()) -> None:
    from quantcheck.harness.report.dashboard.site import INDEX, write_site

    history = write_site(runs, out, expect)
    warn([*history.notices, *history.absent_shards])
    click.echo(f"Dashboard: {out / INDEX}")
