"""A month of four generations that never happened, with the troubles that a team meets.

python -m benchmarks.made_up_month runs && quantcheck report runs --out site
"""

import itertools
import math
import random
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.made_up_runs import measurement, row, write_run
from quantcheck.harness.results.codec import encode_row
from quantcheck.harness.results.records import Diagnosis, Row
from quantcheck.harness.spec.axes import Cell

NIGHTS, UPGRADE, RELEASE = 30, 26, 18
_RECIPES = ("bf16", "fp8_current", "fp8_rowwise", "fp8_block", "mxfp8", "nvfp4")
_OPS = ("quantize", "linear", "layernorm_linear", "layernorm_mlp", "grouped_linear", "gemm")
_MODES = ("eager", "default")
_SPEEDS = {"sm89": 2.4, "sm90": 1.0, "sm100": 0.5, "gfx942": 1.2}


def _judged(cell: Cell, generation: str, night: int, rng: random.Random) -> Row:
    is_microscaled = cell.recipe in ("mxfp8", "nvfp4")
    if cell.op == "gemm" and is_microscaled and generation != "sm100":
        return row(cell.id, "skipped", reason=f"{generation} has no {cell.recipe} GEMM")
    if cell.op == "grouped_linear" and cell.recipe == "fp8_block" and generation == "gfx942":
        return row(cell.id, "xfailed", reason="empty experts get stale gradients on ROCm")
    breaks = cell.recipe == "fp8_rowwise" and cell.mode == "default" and "layernorm" in cell.op
    if breaks and night >= UPGRADE and generation in ("sm90", "sm100"):
        failed = row(cell.id, "failed")
        cause = Diagnosis(cause="scale_precision", detail="input has its scale held in bfloat16")
        return replace(
            failed, checks=(replace(failed.checks[0], diagnosis=cause), *failed.checks[1:])
        )
    if (cell.op, cell.recipe, generation, night) == ("linear", "nvfp4", "sm100", NIGHTS - 1):
        return row(cell.id, "crashed", reason="the process died: CUDA error: misaligned address")
    emulated = is_microscaled and generation != "sm100" and cell.op != "quantize"
    seconds = rng.uniform(2, 3) * (1.3 if night >= UPGRADE else 1)
    return row(cell.id, path="emulated" if emulated else "native", compile_seconds=seconds)


def _timed(cell: Cell, tokens: int, generation: str, night: int, rng: random.Random) -> Row:
    time = _SPEEDS[generation] * (20 + tokens / 8) * (1.6 if cell.recipe == "bf16" else 1)
    time *= (1.2 if cell.mode == "eager" else 1) * math.exp(rng.gauss(0, 0.02))
    if (cell.recipe, cell.mode, generation) == ("fp8_current", "default", "sm90"):
        time *= 1.45 if night >= RELEASE else 1
    if (cell.recipe, tokens, generation) == ("fp8_block", 8192, "gfx942"):
        time *= 1.015 ** max(night - 8, 0)
    flops = 6 * tokens * 4096**2
    figures = measurement(
        time, flops=flops, bytes_moved=4096 * (tokens + 4096) * 4, tflops=flops / time / 1e6
    )
    return row(
        cell.id, bench=replace(figures, roof_tflops=1979, roof_gb_per_second=3350), timing=None
    )


def write_month(folder: Path) -> Path:
    rng = random.Random(0)
    for night, generation in itertools.product(range(NIGHTS), _SPEEDS):
        if generation == "sm89" and night >= NIGHTS - 4:
            continue
        versions = {"torch": "2.14.0" if night >= UPGRADE else "2.13.0"}
        versions["mylib"] = "1.1" if night >= RELEASE else "1.0"
        axes = itertools.product(_OPS, _RECIPES, _MODES, ("static", "dynamic"))
        matrix = [_judged(Cell("mine", *a, "none", "base"), generation, night, rng) for a in axes]
        bench = [
            _timed(
                Cell("mine", "linear", recipe, mode, "static", "none", shape),
                tokens,
                generation,
                night,
                rng,
            )
            for recipe, mode, tokens in itertools.product(_RECIPES[:4], _MODES, (512, 8192))
            for shape in [f"custom@{tokens}x4096x4096.train"]
        ]
        for kind, rows in (("matrix", matrix), ("bench", bench)):
            cells, lines = [each.cell.id for each in rows], map(encode_row, rows)
            where = folder / str(night) / generation / kind
            write_run(
                where,
                cells,
                lines,
                night=night,
                generation=generation,
                versions=versions,
                kind=kind,
            )
    return folder


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
def main(folder: Path) -> None:
    write_month(folder)


if __name__ == "__main__":
    main()
