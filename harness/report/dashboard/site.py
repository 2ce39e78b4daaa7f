"""Writing the site."""

import functools
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from quantcheck.harness.history.changes import Verdict
from quantcheck.harness.history.model import STALE, History, uncollected
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.report import commands
from quantcheck.harness.report.bench_plots import PLOTS, save_plots
from quantcheck.harness.report.causes import by_cause
from quantcheck.harness.report.dashboard import overview
from quantcheck.harness.report.dashboard.data import Scripts
from quantcheck.harness.report.html import PAGES, render
from quantcheck.harness.report.public import Homes
from quantcheck.harness.results.store import writing_to
from quantcheck.harness.spec.errors import UsageError

INDEX = "index.html"
_HERE = Path(__file__).parent
_ASSETS = (PAGES / "quantcheck.css", *sorted(_HERE.glob("*.js")), *sorted(_HERE.glob("uplot/*")))
_OWN_FILES = "quantcheck-files"
_OURS = (INDEX, "data.js", "cells", "plots", _OWN_FILES)
_SIGNATURE = '<meta name="generator" content="quantcheck">'


class Plot(NamedTuple):
    title: str
    path: str
    size: Sequence[str]  # so that the page has its height before the image has loaded


@uncollected()
def write_site(runs: Sequence[Path], out: Path, expect: Sequence[Path] = ()) -> History:
    """An earlier site there is replaced only once the new one is whole."""
    with writing_to(out):
        _require_ours(out)
    history = History.of(runs, expect)
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as partial:
            _write(history, Path(partial))
            for name in reversed(_OURS):
                shutil.rmtree(out / name, ignore_errors=True)
                if (new := Path(partial) / name).exists():
                    new.replace(out / name)
    return history


def _require_ours(out: Path) -> None:
    index, present = out / INDEX, [name for name in _OURS if (out / name).exists()]
    if present and not (index.is_file() and _SIGNATURE in index.read_text(errors="replace")):
        raise UsageError(
            f"{out / present[0]} is not from a report, and would be replaced: choose another --out"
        )


def _write(history: History, folder: Path) -> None:
    for name in ("cells", _OWN_FILES):
        (folder / name).mkdir()
    for path in _ASSETS:
        shutil.copyfile(path, folder / _OWN_FILES / path.name)
    homes, board = Homes.of(history), overview.Overview(history)
    groups, gaps = by_cause(history.findings), board.gaps()
    for name, text in Scripts(board, groups, gaps, homes):
        (folder / name).write_text(text, encoding="ascii")
    page = render(
        "index",
        homes,
        history=history,
        board=board,
        groups=groups,
        gaps=gaps,
        plots=[_plots(history, track, folder, n) for n, track in enumerate(history.tracks)],
        overview=overview,
        commands=commands,
        Verdict=Verdict,
        quote=homes.quoted,
        hidden=homes.hidden,
        signature=_SIGNATURE,
        stale_seconds=STALE.total_seconds(),
        by_op=lambda cells: Counter(tuple(cell.split("/")[:2]) for cell in cells).most_common(),
        link=lambda **state: "#" + urlencode(state, errors="replace"),
        rerun=functools.partial(commands.rerun_command, quote=homes.quoted),
    )
    (folder / INDEX).write_text(page, encoding="utf-8", errors="replace")


def _plots(history: History, track: Track, site: Path, number: int) -> list[Plot]:
    timed = [timeline for timeline in track.timelines.values() if timeline.row.bench]
    if not timed:
        return []
    source, rows = timed[0].last.source, [timeline.row for timeline in timed]
    try:
        paths = save_plots(rows, source.manifest.environment, site / "plots" / str(number))
    except (ValueError, ArithmeticError, UsageError) as error:  # an impossible shape or figure
        history.notices.append(f"cannot plot {source.part.folder}: {type(error).__name__}: {error}")
        return []
    return [
        Plot(PLOTS[path.stem], path.relative_to(site).as_posix(), _size(path)) for path in paths
    ]


def _size(svg: Path) -> Sequence[str]:
    return re.findall(r'(?:width|height)="(\d+)', svg.read_text(encoding="utf-8"))[:2]
