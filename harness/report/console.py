"""The terminal: the cell count, a progress bar, the failures and a summary grid."""

import shlex
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from quantcheck.harness.report import messages
from quantcheck.harness.report.commands import rerun_command
from quantcheck.harness.report.speedups import OVER_BFLOAT16, comparisons, crossovers, mode_of
from quantcheck.harness.results.records import Manifest, Outcome, Row
from quantcheck.harness.results.store import REPORT, Run
from quantcheck.harness.spec.workloads import CPU_DIVISOR, SCALED_DOWN, UNFUSED, parse

_STYLES = MappingProxyType(
    {Outcome.PASSED: "green", Outcome.XFAILED: "yellow", Outcome.SKIPPED: "dim"}
)
_LOG_WIDTH = 160
_LOG_UPDATES = 10


class ConsoleReport:
    def __init__(self, command: str) -> None:
        self.command = command
        width = None if sys.stdout.isatty() else _LOG_WIDTH
        self._console = Console(width=width, markup=False, highlight=False)
        self._progress: Progress | None = None
        self._warned: set[str] = set()

    def opening(self, manifest: Manifest, pending: int, earlier: Path | None) -> None:
        total = len(manifest.cells)
        count = f"{total} cell{'s' * (total != 1)}" + (f", {pending} to go" * (pending < total))
        if manifest.environment.gpus:
            self._say(f"{count}.")
        else:
            self._say(f"{count}. {messages.NO_GPU}", "bold yellow")
        self._say(f"{messages.machine(manifest.environment)}; {manifest.request.tier} tier")
        if earlier:
            self._say(f"The folder's earlier run was moved to {earlier}")

    def start_progress(self, total: int) -> None:
        self._progress = Progress(
            *Progress.get_default_columns()[:2],
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._progress.add_task("cells", total=total)
        self._progress.start()

    def advance(self, row: Row) -> None:
        if self._progress is None:
            return
        task = self._progress.tasks[0]
        self._progress.advance(task.id)
        done, total = int(task.completed), int(task.total or 1)
        if not row.outcome.expected:
            self._say(f"{row.outcome}: {row.cell.id}", "red")
        if self._progress.disable and done % -(-total // _LOG_UPDATES) == 0:
            self._say(f"{done}/{total} cells after {task.elapsed or 0:.0f} s")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._say(f"Warning: {message}", "yellow")

    def stop_progress(self) -> None:
        if self._progress is not None:
            self._progress.stop()

    def closing_bench(self, run: Run, plots: Sequence[Path]) -> None:
        self._failures(run)
        timed = defaultdict(list)
        for row in (row for row in run.rows if row.bench):
            timed[row.cell.op, row.cell.variant.removesuffix(UNFUSED)].append(row)
        for (op, shape), rows in timed.items():
            self._say(f"{op}: {shape}")
            self._console.print(_times(rows))
        lines = list(crossovers(run.rows))
        if not lines and OVER_BFLOAT16 in comparisons(run.rows):
            lines = ["No recipe clearly beats bfloat16 at the largest size of any layer."]
        for line in lines:
            self._say(line)
        self._waivers(run)
        if any(parse(shape)[0].is_scaled_down for _, shape in timed):
            self._say(f"The layers named {SCALED_DOWN} have 1/{CPU_DIVISOR} of their width.")
        if plots:
            self._say(f"\nPlots: {plots[0].parent}")
        self._last_lines(run)

    def closing(self, run: Run, folder: Path) -> None:
        self._failures(run)
        self._grid(run)
        self._largest(run)
        self._waivers(run)
        for reason, count in messages.skipped_checks(run.rows):
            self._say(f"{count:4} skipped {reason}", _STYLES[Outcome.SKIPPED])
        for line in messages.offline(run.rows):
            self._say(line)
        for message in (*run.manifest.unmatched_expectations, *run.notices):
            self.warn(message)
        if Outcome.FAILED in run.counts:
            self._say(
                "A name in [brackets] is a set of inputs (docs/reference/inputs.md) or a step."
            )
            self._say("`quantcheck repro` writes a bug report. `quantcheck expect` drafts xfails.")
        for index, line in enumerate(messages.survey(run.manifest.hardware)):
            self._say("  " * bool(index) + line, "yellow" if index else None)
        if unreached := messages.unreached(run):
            self._say(unreached)
        if Outcome.MISSING in run.counts or unreached:
            self._say(self.to_finish(folder))
        for line in messages.unjudged(run):
            self._say(f"Error: {line}", "bold red")
        self._say(f"\nReport: {folder / REPORT}")
        self._last_lines(run)

    def to_finish(self, folder: Path) -> str:
        return f"To finish: {self.command} --resume --out {shlex.quote(str(folder))}"

    def _failures(self, run: Run) -> None:
        for row in run.unexpected:
            if row.outcome is not Outcome.MISSING:
                self._say(f"\n{row.outcome.upper()} {row.cell.id}", "bold red")
                for line in messages.explain(row):
                    self._say(textwrap.indent(line, "    ")[2:])
                self._say(f"  Rerun: {rerun_command(row, run.manifest, self.command)}")

    def _waivers(self, run: Run) -> None:
        for outcome in (Outcome.XFAILED, Outcome.SKIPPED):
            for reason, rows in messages.by_reason(run.rows, outcome):
                self._say(f"{len(rows):4} {outcome}: {reason}", _STYLES[outcome])

    def _last_lines(self, run: Run) -> None:
        self._say(messages.tally(run.rows), "bold red" if run.unexpected else "bold")
        if not run.manifest.environment.gpus:
            self._say(messages.NO_GPU, "bold yellow")

    def _grid(self, run: Run) -> None:
        modes, lines = messages.grid(run)
        if not lines:
            return
        table = _table("subject", "op", "recipe", "GEMM", *modes)
        for key, by_mode in lines.items():
            tallies = [
                Text(messages.tally(rows), _STYLES.get(messages.worst(rows), "red")) if rows else ""
                for rows in (by_mode.get(mode) for mode in modes)
            ]
            table.add_row(*key, messages.gemm_path(by_mode), *tallies)
        self._console.print(table)

    def _largest(self, run: Run) -> None:
        if lines := messages.largest(run.rows):
            table = _table("op", "subject", "modes", "largest sizes judged, each in some cell")
            for line in lines:
                table.add_row(*line)
            self._console.print(table)

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True, emoji=False)


def _times(rows: Sequence[Row]) -> Table:
    """Of one workload's candidates."""
    ratios, timed = comparisons(rows), [(row, row.bench) for row in rows if row.bench]
    unit, over = "TFLOP/s" if timed[0][1].flops else "GB/s", (f"over {c.over}" for c in ratios)
    table = _table("subject", "recipe", "mode", "GEMM", "µs", "p10 to p90", unit, *over)
    for row, bench in timed:
        cell, spread = row.cell, f"{bench.p10_us:.0f} to {bench.p90_us:.0f}"
        figures = [f"{bench.median_us:.1f}", spread, f"{bench.tflops or bench.gb_per_second:.4g}"]
        figures += [f"{each[cell]:.2f}" if cell in each else "" for each in ratios.values()]
        table.add_row(cell.subject, cell.recipe, mode_of(cell), row.path, *figures)
    return table


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
