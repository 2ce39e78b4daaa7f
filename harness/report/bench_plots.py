"""A benchmark's plots. Colour is the recipe, the marker the subject, and the line the mode."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from quantcheck.harness.report import style
from quantcheck.harness.report.speedups import COMPARISONS, comparisons, mode_of, speedups
from quantcheck.harness.results.records import EMULATED, Environment, Row
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.harness.spec.workloads import BASELINE, CPU_DIVISOR, SCALED_DOWN, UNFUSED, parse

PLOTS = MappingProxyType(
    {
        **{each.plot: f"Speed-up over {each.over}" for each in COMPARISONS},
        "latency": "Latency",
        "throughput": "Throughput",
        "roofline": "Roofline",
        "error": "Error against speed",
    }
)
_SERIES = ["subject", "recipe", "mode"]
_ACROSS = 3
_PASSES = {"infer": "forward", "train": "forward and backward", "decode": "decoding"}


def measurements(rows: Sequence[Row]) -> pd.DataFrame:
    """With each row's `speedup` over the fastest bfloat16 layer of its shape and mode."""
    over_bfloat16, ratios = speedups(rows), comparisons(rows)
    records = [
        {**row.cell._asdict(), **asdict(row.bench), "emulated": row.path == EMULATED}
        | parse(row.cell.variant, row.cell.op)[0]._asdict()
        | {"speedup": over_bfloat16.get(row.cell, math.nan), "mode": mode_of(row.cell)}
        | {each.over: ratios.get(each, {}).get(row.cell, math.nan) for each in COMPARISONS}
        | {"shape": row.cell.variant.removesuffix(UNFUSED).partition("@")[2]}
        for row in rows
        if row.bench
    ]
    frame = pd.DataFrame(records)
    if records:
        frame["tokens"] = frame["sizes"].map(lambda sizes: sizes[0])
        sizes = frame["sizes"].map(lambda sizes: "×".join(map(str, sizes[1:])))
        frame["title"] = frame["op"] + ": " + frame["layer"]
        frame["panel"] = frame["title"] + "\n" + sizes + ", " + frame["passes"].map(_PASSES)
        frame["panel"] += frame["variant"].map(lambda name: name and f", {name}")
        frame["rate"] = frame["tflops"].where(frame["flops"] > 0, frame["gb_per_second"])
    return frame


def save_plots(rows: Sequence[Row], machine: Environment, folder: Path) -> list[Path]:
    frame = measurements(rows)
    if frame.empty:
        return []
    notes = [
        f"{machine.device_name}, torch {machine.versions.get('torch')}; {frame['method'].iloc[0]}."
    ]
    if not machine.gpus:
        scaled = any(layer.endswith(SCALED_DOWN) for layer in frame["layer"])
        notes.append("A CPU emulates FP8, so this says nothing about a GPU.")
        notes += [f"Layers are scaled down to 1/{CPU_DIVISOR} of their width."] * scaled
    look = _Look(frame)
    with mpl.rc_context({"text.parse_math": False, "font.size": 9, "axes.titlesize": 9.5}):
        figures = {
            **{each.plot: _speedups(frame, each.over) for each in COMPARISONS},
            "latency": _against_size(frame, look, "median_us", "latency (µs), p10 to p90"),
            "throughput": _against_size(frame, look, "rate", "throughput ({unit})"),
            "roofline": _roofline(frame, look, measured=not machine.gpus),
            "error": _error(frame, look),
        }
        drawn = {name: figure for name, figure in figures.items() if figure is not None}
        for name, figure in drawn.items():
            figure.suptitle(f"{PLOTS[name]}: {notes[0]}\n{' '.join(notes[1:])}".strip())
        return [style.save(figure, folder / name) for name, figure in drawn.items()]


class _Look:
    def __init__(self, frame: pd.DataFrame) -> None:
        values = {axis: list(dict.fromkeys(frame[axis])) for axis in _SERIES}
        known = list(RECIPES)
        values["recipe"].sort(key=lambda name: known.index(name) if name in known else len(known))
        choices = {
            "recipe": ("color", style.COLOURS),
            "subject": ("marker", style.MARKERS),
            "mode": ("linestyle", style.LINES),
        }
        self._styles: dict[tuple[str, str], dict[str, Any]] = {
            (axis, value): {key: options[index % len(options)]}
            for axis, (key, options) in choices.items()
            # The first colour is bfloat16's.
            for index, value in enumerate(
                values[axis], axis == "recipe" and BASELINE not in values[axis]
            )
        }
        # Points have no line, so there the first mode is hollow and the others are filled.
        self.first_mode = values["mode"][0]

    def of(self, series: Sequence[Any]) -> dict[str, Any]:
        parts = (self._styles[pair] for pair in zip(_SERIES, series, strict=True))
        fill = "none" if series[2] == self.first_mode else "full"
        return {key: value for part in parts for key, value in part.items()} | {"fillstyle": fill}

    def add_legend(self, figure: Figure) -> None:
        handles = []
        for (axis, value), own in self._styles.items():
            look: dict[str, Any] = {"color": "#555555", "linewidth": 5 if axis == "recipe" else 1.2}
            look["linestyle"] = "none" if axis == "subject" else "-"
            if axis == "mode":
                look |= {"marker": "o", "fillstyle": "none" if value == self.first_mode else "full"}
            handles.append(Line2D([], [], label=f"{axis}: {value}", **look | own))
        figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)


def _finish(panel: Axes, x: str, y: str) -> None:
    panel.set(xscale="log", yscale="log", xlabel=x, ylabel=y)
    panel.margins(0.08)
    style.tidy(panel)
    for axis in (panel.xaxis, panel.yaxis):
        style.label_logarithmically(axis)


def _against_size(frame: pd.DataFrame, look: _Look, column: str, label: str) -> Figure:
    layers = list(frame.groupby("panel", sort=False))
    across = min(_ACROSS, len(layers))
    down = math.ceil(len(layers) / across)
    figure = Figure(figsize=(11, 1.4 + 3 * down), layout="constrained")
    for index, (title, timed) in enumerate(layers, start=1):
        panel = figure.add_subplot(down, across, index, title=str(title))
        for series, points in timed.sort_values("tokens").groupby(_SERIES, sort=False):
            own = look.of(series)
            panel.plot(points["tokens"], points[column], linewidth=1.2, **own)
            if column == "median_us":
                panel.vlines(points["tokens"], points["p10_us"], points["p90_us"], own["color"])
        has_flops, roofs = timed["flops"].any(), timed["roof_gb_per_second"].dropna()
        if column == "rate" and not has_flops and len(roofs):  # the roofline has no place for it
            panel.axhline(roofs.max(), color="#555555", linewidth=1)
            where = panel.get_yaxis_transform()
            panel.text(0.02, roofs.max(), "the memory's roof", transform=where, va="bottom")
        _finish(panel, "tokens", label.format(unit="TFLOP/s" if has_flops else "GB/s"))
        panel.set_xticks(sorted(set(timed["tokens"])))
    look.add_legend(figure)
    return figure


def _speedups(frame: pd.DataFrame, over: str) -> Figure | None:
    if (frame := frame.dropna(subset=over)).empty:
        return None
    names = frame["subject"] + " " + frame["recipe"] + ", " + frame["mode"]
    shapes = frame["title"] + " " + frame["shape"]
    table = frame.assign(series=names + np.where(frame["emulated"], " (emulated)", ""), row=shapes)
    grid = table.pivot_table(over, "row", "series", sort=False)
    size = max(11, 5 + 0.55 * grid.shape[1]), 3.4 + 0.3 * len(grid)
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.add_subplot()
    image = panel.imshow(grid, cmap="PuOr", norm=LogNorm(1 / 4, 4), aspect="auto")
    for (row, column), value in np.ndenumerate(grid.to_numpy()):
        if math.isnan(value):
            panel.text(column, row, "not timed", ha="center", va="center", color="#555555", size=7)
        else:
            colour, text = (
                "black" if 0.45 < value < 2 else "white",
                "▼" * int(value < 1) + f"{value:.2f}",
            )
            panel.text(column, row, text, ha="center", va="center", color=colour)
    panel.set_xticks(range(grid.shape[1]), grid.columns, rotation=30, ha="right")
    panel.set_yticks(range(len(grid)), grid.index)
    panel.set_ylabel("op, layer, tokens × other sizes, pass")
    bar = figure.colorbar(image, extend="both", label="times as fast (▼ slower)")
    style.label_logarithmically(bar.ax.yaxis)
    return figure


def _scatter(frame: pd.DataFrame, look: _Look, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(11, 5), layout="constrained")
    panel = figure.add_subplot()
    for series, points in frame.groupby(_SERIES, sort=False):
        panel.plot(points[x], points[y], **look.of(series))[0].set_linestyle("none")
    look.add_legend(figure)
    return figure, panel


def _roofline(frame: pd.DataFrame, look: _Look, *, measured: bool) -> Figure | None:
    if (frame := frame[frame["flops"] > 0]).empty:
        return None
    frame = frame.assign(intensity=frame["flops"] / frame["bytes_moved"])
    figure, panel = _scatter(frame, look, "intensity", "tflops")
    roofs = frame[["roof_tflops", "roof_gb_per_second"]].dropna().drop_duplicates()
    for tflops, gb_per_second in roofs.itertuples(index=False):
        ridge = tflops * 1e3 / gb_per_second
        span = np.array(
            [
                min(frame["intensity"].min(), ridge) / 2,
                ridge,
                max(frame["intensity"].max(), ridge) * 2,
            ]
        )
        panel.plot(span, np.minimum(tflops, span * gb_per_second / 1e3), color="#555555")
        source = "measured" if measured else "peak"
        text = f"{source}: {tflops:.3g} TFLOP/s, {gb_per_second:.4g} GB/s"
        panel.annotate(text, (span[-1], tflops), (0, 4), textcoords="offset points", ha="right")
    _finish(panel, "arithmetic intensity (FLOP/byte)", "throughput (TFLOP/s)")
    return figure


def _error(frame: pd.DataFrame, look: _Look) -> Figure | None:
    if (frame := frame.dropna(subset=["speedup", "relative_error"])).empty:
        return None
    frame = frame.assign(percent=(100 * frame["relative_error"].astype(float)).clip(lower=1e-3))
    figure, panel = _scatter(frame, look, "speedup", "percent")
    panel.axvline(1, color="#555555", linewidth=1)
    panel.plot([0.5, 2], [1, 1], alpha=0)  # keeps both sides of that line in view
    _finish(
        panel,
        "speed-up over bfloat16 (times as fast)",
        "error of the output (% of the unquantised one)",
    )
    return figure
