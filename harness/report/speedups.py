"""How a benchmark's candidates stand to each other, and from which size they beat bfloat16."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from quantcheck.harness.results.records import Row
from quantcheck.harness.spec.axes import EAGER, Cell
from quantcheck.harness.spec.workloads import BASELINE, TORCH_SUBJECTS, UNFUSED, parse


class Comparison(NamedTuple):
    """A candidate is set against the fastest baseline of its op and shape that is like it."""

    plot: str
    over: str
    is_a_baseline: Callable[[Cell], bool]
    alike: tuple[str, ...]  # the axes that the two share


def _is_unfused(cell: Cell) -> bool:
    return cell.variant.endswith(UNFUSED)


OVER_BFLOAT16, *_ = COMPARISONS = (
    Comparison("speedup", "bfloat16", lambda cell: cell.recipe == BASELINE, ("mode",)),
    Comparison("over_torch", "torch", lambda c: c.subject in TORCH_SUBJECTS, ("recipe", "mode")),
    Comparison("over_eager", "eager", lambda cell: cell.mode == EAGER.name, ("subject", "recipe")),
    Comparison("over_unfused", "unfused", _is_unfused, ("subject", "recipe", "mode")),
)


def speedups(
    rows: Sequence[Row], comparison: Comparison = OVER_BFLOAT16, *, least: bool = False
) -> dict[Cell, float]:
    """For the cells that have a baseline, which those have themselves.

    The `least` are those that the medians' confidence intervals allow.
    """

    def key(cell: Cell) -> tuple[str, ...]:
        shared = (getattr(cell, axis) for axis in comparison.alike)
        return cell.op, cell.variant.removesuffix(UNFUSED), *shared

    timed = {row.cell: row.bench for row in rows if row.bench}
    baselines = defaultdict(list)
    for cell in filter(comparison.is_a_baseline, timed):
        baselines[key(cell)].append(timed[cell].low_us if least else timed[cell].median_us)
    return {
        cell: min(baselines[key(cell)]) / (bench.high_us if least else bench.median_us)
        for cell, bench in timed.items()
        if key(cell) in baselines
    }


def comparisons(rows: Sequence[Row]) -> dict[Comparison, dict[Cell, float]]:
    """Those that there are, without the baselines themselves."""
    found = {
        each: {c: ratio for c, ratio in speedups(rows, each).items() if not each.is_a_baseline(c)}
        for each in COMPARISONS
    }
    return {each: ratios for each, ratios in found.items() if ratios}


def mode_of(cell: Cell) -> str:
    return cell.mode + ", unfused" * _is_unfused(cell)


def crossovers(rows: Sequence[Row]) -> Iterator[str]:
    """For each layer and candidate that is faster at its largest size, and at which others."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for cell, speedup in speedups(rows, least=True).items():
        if cell.recipe != BASELINE:
            workload = parse(cell.variant)[0]
            words = [*map(str, workload.sizes[1:]), workload.passes, workload.variant]
            where = f"{cell.op} {workload.layer} ({', '.join(filter(None, words))})"
            name = f"{where}: {cell.subject} {cell.recipe}, {mode_of(cell)},"
            series[name][workload.tokens] = speedup
    for name, points in series.items():
        faster = takewhile(lambda point: point[1] > 1, sorted(points.items(), reverse=True))
        if won := [tokens for tokens, _ in faster]:
            fewest = ", the fewest that were timed" * (len(won) == len(points))
            yield f"{name} beats bfloat16 from {won[-1]:,} tokens{fewest}"
