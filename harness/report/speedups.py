"""How a benchmark's candidates stand to bfloat16, and from which size they beat it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from quantcheck.harness.results.records import Row
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.workloads import BASELINE, parse


def speedups(rows: Sequence[Row], *, least: bool = False) -> dict[Cell, float]:
    """Over the fastest bfloat16 candidate of the same op, shape and mode, where there is one.

    The `least` are those that the medians' confidence intervals allow.
    """
    timed = {row.cell: row.bench for row in rows if row.bench}
    baselines = defaultdict(list)
    for cell, bench in timed.items():
        if cell.recipe == BASELINE:
            time = bench.low_us if least else bench.median_us
            baselines[cell.op, cell.variant, cell.mode].append(time)
    return {
        cell: min(baselines[key]) / (bench.high_us if least else bench.median_us)
        for cell, bench in timed.items()
        if (key := (cell.op, cell.variant, cell.mode)) in baselines
    }


def crossovers(rows: Sequence[Row]) -> Iterator[str]:
    """For each layer and candidate that is faster at its largest size, and at which others."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for cell, speedup in speedups(rows, least=True).items():
        if cell.recipe != BASELINE:
            layer, _, (tokens, *sizes), passes = parse(cell.variant)[0]
            where = f"{cell.op} {layer} ({', '.join([*map(str, sizes), passes])})"
            series[f"{where}: {cell.subject} {cell.recipe}, {cell.mode},"][tokens] = speedup
    for name, points in series.items():
        faster = takewhile(lambda point: point[1] > 1, sorted(points.items(), reverse=True))
        if won := [tokens for tokens, _ in faster]:
            fewest = ", the fewest that were timed" * (len(won) == len(points))
            yield f"{name} beats bfloat16 from {won[-1]:,} tokens{fewest}"
