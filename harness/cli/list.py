"""`quantcheck list`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from quantcheck.harness.cli.common import with_flags
from quantcheck.harness.runner.options import SELECTION, request_from
from quantcheck.harness.spec.generations import GENERATIONS, Generation, find_generation

if TYPE_CHECKING:
    from quantcheck.harness.runner.plan.planner import PlannedCell, Planner


@click.command("list")
@with_flags(SELECTION)
@click.option(
    "--generation", metavar="NAME", help=f"{', '.join(GENERATIONS)}. The default is this machine's."
)
def list_cells(generation: str | None, **values: Any) -> None:
    """Show what would run, skip and xfail on a GPU generation, and what each subject lacks.

    Works on any machine.
    """
    target = find_generation(generation) if generation else None

    from quantcheck.harness.runner.machine import detect
    from quantcheck.harness.runner.plan.planner import Planner

    planner = Planner(request_from(values), imports=False)
    for line in listing(planner, target or GENERATIONS[detect().generation]):
        click.echo(line)


def listing(planner: "Planner", generation: Generation) -> Iterator[str]:
    cells = planner.cells(generation)
    lines = [(cell.id, *_forecast(planner.plan(cell, generation))) for cell in cells]
    counts = Counter(verb for _, verb, _ in lines)
    yield (
        f"{len(cells)} cells in the {planner.tier} tier on {generation.name}: "
        + ", ".join(f"{counts[verb]} {verb}" for verb in ("run", "xfail", "skip"))
    )
    if generation.is_gpu:
        yield f"Hardware GEMMs: {', '.join(generation.recipes)}"
    for peak in generation.peaks:
        rates = {"bf16": peak.bf16_teraflops, "FP8": peak.fp8_teraflops, "FP4": peak.fp4_teraflops}
        yield (
            f"Data-sheet peaks ({peak.card}): {peak.terabytes_per_second:g} TB/s, "
            + ", ".join(f"{name} {rate:g} TFLOP/s" for name, rate in rates.items() if rate)
        )
    width = max((len(cell.id) for cell in cells), default=0)
    for cell_id, verb, reason in sorted(lines):
        yield f"{verb:5}  {cell_id:{width}}  {reason}".rstrip()
    yield from _coverage(planner)
    for message in planner.unmatched_entries(cells):
        yield f"Warning: {message}"


def _coverage(planner: "Planner") -> Iterator[str]:
    from quantcheck.harness.ops import ops_of
    from quantcheck.harness.runner.plan.coverage import lacking

    listed = {cell_id.split("/")[1] for cell_id in planner.request.cells}
    for name, loaded in planner.subjects.items():
        named = planner.named.get("op", ops_of(loaded.subject))
        ops = [op for op in named if op in listed or not listed]
        lacks = {op: lacking(loaded.subject, planner.op(name, op)) for op in ops}
        absent = [op for op, values in lacks.items() if values is None]
        yield f"Coverage of {name}: {len(ops) - len(absent)} of {len(ops)} op(s)"
        if absent:
            yield f"  lacks op(s): {', '.join(absent)}"
        for op, by_axis in lacks.items():
            for axis, values in (by_axis or {}).items():
                if values:
                    yield f"  {op} lacks {axis}(s): {', '.join(values)}"


def _forecast(planned: "PlannedCell") -> tuple[str, str]:
    if planned.skip:
        return "skip", planned.skip
    if reasons := [entry.reason for entry in planned.entries if entry.kind == "xfail"]:
        return "xfail", "; ".join(reasons)
    return "run", "emulated" if planned.emulated else ""
