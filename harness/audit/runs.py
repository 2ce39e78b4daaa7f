"""An audit's rows as a run, which the commands that read runs take like any other."""

import datetime
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePath

import torch

from quantcheck.harness.results.records import (
    AUDIT,
    WHOLE_MODEL,
    AuditedModel,
    CheckRecord,
    Manifest,
    Outcome,
    Request,
    Row,
)
from quantcheck.harness.results.store import Run
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.spec.axes import BASE, NO_FALLBACK, STATIC, Cell

# It is given what is being done, how many steps of that are done, and of how many.
Progress = Callable[[str, int, int], None]
# Those whose versions a run records if they are in use, by the name that is imported.
_LIBRARIES = {
    **{name: name for name in ("transformers", "torchao", "transformer_engine", "bitsandbytes")},
    "compressed_tensors": "compressed-tensors",
    "modelopt": "nvidia-modelopt",
    "optimum.quanto": "optimum-quanto",
}


def subject_name(source: str) -> str:
    name = PurePath(os.path.abspath(source)).name  # noqa: PTH100  (a link keeps its own name)
    return re.sub(r"[^\w.+-]+", "_", name).lstrip(".+-") or WHOLE_MODEL


def model_row(subject: str, mode: str, checks: Sequence[CheckRecord]) -> Row:
    failed = next((check for check in checks if check.outcome is Outcome.FAILED), None)
    return Row(
        cell=Cell(subject, WHOLE_MODEL, "all", mode, STATIC.name, NO_FALLBACK, BASE),
        outcome=Outcome.FAILED if failed else Outcome.PASSED,
        reason=f"{failed.name}: {failed.detail}" if failed else "",
        evidence=checks[0].evidence,
        checks=tuple(checks),
    )


def new_run(
    subject: str, mode: str, rows: Sequence[Row], model: AuditedModel, device: torch.device
) -> Run:
    used = [name for module, name in _LIBRARIES.items() if module in sys.modules]
    manifest = Manifest(
        kind=AUDIT,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        environment=detect(used, on=device),
        request=Request(axes={"subject": [subject], "mode": [mode]}, bench=False),
        workers=1,
        sources={subject: subject},
        home=os.path.expanduser("~"),  # noqa: PTH111  (`Path.home` raises for a user with none)
        cells=[row.cell.id for row in rows],
    )
    return with_model(Run(manifest, rows), model)


def with_model(run: Run, model: AuditedModel) -> Run:
    """JSON has no place for a figure that is not finite."""
    figures = {name: value for name, value in model.figures.items() if math.isfinite(value)}
    lost = [f"Its {n.replace('_', ' ')} is not finite." for n in model.figures if n not in figures]
    model = replace(model, figures=figures, notes=[*model.notes, *lost])
    return replace(run, manifest=replace(run.manifest, audit=model))
