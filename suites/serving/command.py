"""Running the comparison, and showing it as a table and a plot."""

import datetime
import json
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from quantcheck.harness.cli.common import check_writable
from quantcheck.harness.report import style
from quantcheck.harness.spec.errors import UsageError

_RECORD = "llama.json"


def run(out: Path | None, **values: Any) -> int:
    out = out or Path(f"quantcheck-llama-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    if (out / _RECORD).exists():
        raise UsageError(f"{out / _RECORD} exists already: choose another --out")
    check_writable(out)
    from quantcheck.suites.serving.comparison import Request, compare

    record = compare(Request(**values), lambda step: click.echo(step, err=True))
    out.mkdir(parents=True, exist_ok=True)
    (out / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
    style.save(plot(record), out / "llama")
    show(record)
    click.echo(f"Wrote {_RECORD}, llama.png and llama.svg to {out}")
    return int(bool(record["problems"]))


def show(record: dict[str, Any]) -> None:
    table = Table("", *record["forms"], box=None)
    rows = {
        "Perplexity": "{perplexity:.3f}",
        "Same next token as bfloat16": "{same_next_token:.1%}",
        "Same continuation as bfloat16": "{same_continuation:.1%}",
        "Time to first token (ms)": "{first_token_ms[median]:.4g}",
        "Inter-token latency (ms)": "{inter_token_ms[median]:.4g}",
        "Graphs compiled": "{graphs}",
        "Layers fused": "{fused_layers}",
    }
    rows |= {"Right answers": "{accuracy:.1%}"} if record.get("questions") else {}
    for title, cell in rows.items():
        table.add_row(title, *(cell.format(**form) for form in record["forms"].values()))
    click.echo(_heading(record))
    Console().print(table)
    click.echo(f"Fusion changes {'no token' if record['fusion_changes_no_token'] else 'tokens'}.")
    click.echo(f"In float32, the logits are within {record['logit_error']:.1e} of transformers'.")
    for problem in record["problems"]:
        click.echo(f"Problem: {problem}")


def plot(record: dict[str, Any]) -> Figure:
    panels = {
        "perplexity": ("perplexity", 1),
        "same_next_token": ("same next token as bfloat16 (%)", 100),
        "first_token_ms": ("time to first token (ms)", 1),
        "inter_token_ms": ("inter-token latency (ms)", 1),
    }
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for panel, (key, (title, factor)) in zip(axes, panels.items(), strict=True):
        for colour, (name, form) in zip(style.COLOURS, record["forms"].items(), strict=False):
            spread = form[key] if isinstance(form[key], dict) else {"median": form[key] * factor}
            value = spread["median"]
            low, high = spread.get("p10", value), spread.get("p90", value)
            panel.barh(name, value, color=colour, height=0.6)
            if high > low:
                panel.errorbar(
                    value, name, xerr=[[value - low], [high - value]], c="grey", capsize=4
                )
            panel.annotate(
                f"{value:.4g}", (high, name), (5, 0), textcoords="offset points", va="center"
            )
        panel.set_xlabel(title)
        panel.margins(x=0.3)
        if factor == 100:
            panel.set_xticks(range(0, 101, 25))
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle(
        f"{_heading(record)} Times are medians, with p10 to p90.", size=10, parse_math=False
    )
    return figure


def _heading(record: dict[str, Any]) -> str:
    environment = record["environment"]
    where = environment["device_name"] + " (CPU)" * (environment["device"] == "cpu")
    emulated = "\nFP8 is emulated here, so its times say nothing of FP8 hardware."
    heading = f"{record['model']} on {where}, torch {environment['versions']['torch']}."
    return heading + emulated if record["path"] == "emulated" else heading
