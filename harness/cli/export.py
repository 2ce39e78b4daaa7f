"""`quantcheck export`."""

from pathlib import Path

import click

from quantcheck.harness.cli.common import PATH, RULINGS, warn
from quantcheck.harness.history.model import History
from quantcheck.harness.report.export import FORMATS
from quantcheck.harness.results.store import writing_to
from quantcheck.harness.spec.errors import UsageError


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--format", "name", required=True, type=click.Choice(list(FORMATS)))
@click.option("--out", type=PATH, metavar="FILE", help="The default is standard output.")
@RULINGS
def export(runs: tuple[Path, ...], name: str, out: Path | None, expect: tuple[Path, ...]) -> None:
    """Write each cell's latest result on each machine, in another format."""
    history = History.of(runs, expect)
    text = FORMATS[name](history)
    warn([*history.notices, *history.absent_shards])
    if out is None:
        click.echo(text.encode(), nl=False)
        return
    if any(out.resolve() == path.resolve() for s in history.sources for path in s.part.files):
        raise UsageError(f"{out} is part of the run: choose another --out")
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        if text:
            out.write_bytes(text.encode())
        elif out.is_file():  # an earlier export would be taken for this one
            out.unlink()
