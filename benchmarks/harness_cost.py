"""What the harness itself costs.

    python -m benchmarks.harness_cost [workers] [shares] [memory] [waits]

`workers` runs the same custom-op cells in one worker and in a run each. `shares` splits the
time of a cold run. `memory` follows one worker's resident size over 2,000 cells. `waits`
times what a newcomer waits for: the smoke tier's first verdict, and a subject of one op.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

_ROOT = Path(__file__).parents[1]
_PARTS = ("workers", "shares", "memory", "waits")
_CUSTOM_OP_CELLS = [
    f"reference/{op}/{recipe}/{mode}/{shapes}/none/base"
    for op in ("quantize", "linear")
    for recipe in ("fp8_current", "fp8_rowwise", "mxfp8", "fp8_static")
    for mode in ("eager", "aot_eager", "default", "reduce-overhead")
    for shapes in ("static", "dynamic", "auto")
]
_APART_EVERY = 7  # a sample that meets every value of every axis
_WARM_CELLS = 200


def _run(
    folder: Path, subjects: Sequence[str], flags: Sequence[str], workers: int = 1
) -> tuple[float, int]:
    """Its seconds, and how many cells were judged."""
    command = [sys.executable, "-m", "quantcheck", "run", f"-n{workers}", "--no-bench", *flags]
    command += [f"--out={folder / 'out'}", *(f"--subject={name}" for name in subjects)]
    environment = {"PYTHONPATH": str(_ROOT), "QUANTCHECK_CACHE_DIR": str(folder / "cache")}
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | environment, cwd=folder, capture_output=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise click.ClickException(
            f"the run failed:\n{(done.stdout + done.stderr).decode()[-2000:]}"
        )
    rows = map(json.loads, (folder / "out/cells.jsonl").read_text().splitlines())
    return seconds, sum(row["outcome"] != "skipped" for row in rows)


def _cells(ids: Sequence[str]) -> list[str]:
    return [f"--cell={each}" for each in ids]


def workers(folder: Path) -> None:
    """Both sides find the disk cache warm, as on a second night."""
    _run(folder, ["reference"], _cells(_CUSTOM_OP_CELLS))
    together, count = _run(folder, ["reference"], _cells(_CUSTOM_OP_CELLS))
    sample = _CUSTOM_OP_CELLS[::_APART_EVERY]
    apart = sum(_run(folder, ["reference"], _cells([cell]))[0] for cell in sample)
    rates = 60 * count / together, 60 * len(sample) / apart
    click.echo(f"One worker: {rates[0]:.1f} cells a minute, over {count} cells")
    click.echo(f"A run for each: {rates[1]:.1f}, over {len(sample)} of them")
    click.echo(f"Ratio: {rates[0] / rates[1]:.1f}")


def shares(folder: Path) -> None:
    subjects = [f"benchmarks.stopwatch:{name}" for name in ("reference", "torchao", "pytorch")]
    cores = len(os.sched_getaffinity(0))
    waited, count = _run(folder, subjects, ["--tier=smoke"], cores)
    total = waited * cores
    cells = list(map(json.loads, (folder / "stopwatch.jsonl").read_text().splitlines()))
    names = dict.fromkeys(name for cell in cells for name in cell)
    spent = {name: sum(cell.get(name, 0.0) for cell in cells) for name in names}
    spent["start-up, imports, planning and reports"] = total - sum(spent.values())
    click.echo(f"A cold smoke tier, on {cores} cores: {count} cells in {waited:.0f} s")
    for name, seconds in spent.items():
        click.echo(f"  {name:45}{seconds:6.0f} s{seconds / total:6.0%}")
    own = total - sum(seconds for name, seconds in spent.items() if name.startswith("the subject"))
    click.echo(f"The oracle and the rest of the harness: {own / total:.0%}")


def memory(folder: Path) -> None:
    """Each name has its own recipe, so that no cell finds its verdicts remembered."""
    from benchmarks.many_subjects import CELLS, NAMES

    subjects = [f"benchmarks.many_subjects:SUBJECTS.{name}" for name in NAMES]
    _, count = _run(folder, subjects, _cells(CELLS))
    sizes = list(map(float, (folder / "resident.txt").read_text().split()))
    for done in (*range(_WARM_CELLS, count, _WARM_CELLS), count):
        click.echo(f"  after {done:5} cells: {sizes[done - 1]:5.0f} MB")
    click.echo(f"Last over the {_WARM_CELLS}th: {sizes[-1] / sizes[_WARM_CELLS - 1]:.2f}")


def waits(folder: Path) -> None:
    """With the default number of workers."""

    def start(cache: str, *flags: str) -> subprocess.Popen[bytes]:
        environment = {"PYTHONPATH": str(_ROOT), "QUANTCHECK_CACHE_DIR": str(folder / cache)}
        command = [sys.executable, "-m", "quantcheck", "run", *flags]
        return subprocess.Popen(
            command, env=os.environ | environment, cwd=folder, stdout=subprocess.DEVNULL
        )

    started, rows = time.perf_counter(), folder / "smoke/cells.jsonl"
    with start("empty", "--tier=smoke", "--out=smoke") as run:
        while run.poll() is None and not (rows.exists() and b'"passed"' in rows.read_bytes()):
            time.sleep(0.1)
        if run.returncode is not None:
            raise click.ClickException("the run ended before any cell passed")
        click.echo(f"The smoke tier's first verdict, cold: {time.perf_counter() - started:.0f} s")
        run.send_signal(signal.SIGINT)
    for cache in ("cold", "warm"):
        started = time.perf_counter()
        if start("cache", f"--subject={_ROOT / 'examples/my_subject.py'}").wait():
            raise click.ClickException("the example's run failed")
        click.echo(f"A subject of one op, {cache}: {time.perf_counter() - started:.0f} s")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for the runs.")
def main(parts: Sequence[str], keep: Path | None) -> None:
    for part in (workers, shares, memory, waits):
        if part.__name__ in (parts or _PARTS):
            with tempfile.TemporaryDirectory() as own:
                folder = keep.absolute() / part.__name__ if keep else Path(own)
                folder.mkdir(parents=True, exist_ok=not keep)
                part(folder)


if __name__ == "__main__":
    main()
