"""Runs that never happened, for the dashboard's benchmark and tests. They are no results."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantcheck.harness.results.codec import encode_manifest
from quantcheck.harness.results.records import (
    CheckRecord,
    Environment,
    Evidence,
    Manifest,
    Measurement,
    Outcome,
    Request,
    Row,
    Timing,
)
from quantcheck.harness.results.store import MANIFEST, ROWS
from quantcheck.harness.spec.axes import Cell

_FIRST_NIGHT = datetime.datetime(2030, 1, 1, 2, tzinfo=datetime.UTC)
_TENSORS = ("output", "grad_input", "grad_weight", "grad_bias")
_NOTE = "21 sets of inputs, at most 14% of their limit (gaussian)"


def row(cell: str, outcome: str = "passed", evidence: str = "gpu", **changes: Any) -> Row:
    """As long as a real one of a compiled module."""
    state, kind = Outcome(outcome), Evidence(evidence)
    if state in (Outcome.SKIPPED, Outcome.MISSING):
        return replace(Row(cell=Cell.from_id(cell), outcome=state, reason="made up"), **changes)
    passed = CheckRecord(name="numerics", outcome=Outcome.PASSED, evidence=kind, detail=_NOTE)
    checks = [replace(passed, tensor=tensor, value=0.02, limit=0.1) for tensor in _TENSORS]
    checks += [
        replace(passed, name=name, value=1, limit=1)
        for name in ("graph_breaks", "recompiles", "state", "contract")
    ]
    timing = None
    if state is Outcome.PASSED:
        timing = Timing(
            forward_us=90,
            backward_us=210,
            samples=50,
            sizes=[192, 128, 256],
            forward_flops=1,
            backward_flops=2,
            forward_bytes=1,
        )
    elif state in (Outcome.FAILED, Outcome.XFAILED):
        checks[0] = replace(checks[0], outcome=state, value=1.0, detail="expected 0.1, saw 1")
    reason = "" if state is Outcome.PASSED else "numerics (output): expected 0.1, saw 1"
    made = Row(
        cell=Cell.from_id(cell),
        outcome=state,
        reason=reason,
        evidence=kind,
        path="native",
        seconds=3.0,
        checks=tuple(checks),
        timing=timing,
        compile_seconds=2.5,
    )
    return replace(made, **changes)


def measurement(
    median: float, *, spread: float = 0.01, control: float = 50.0, **changes: Any
) -> Measurement:
    figures: dict[str, Any] = dict.fromkeys(Measurement.__dataclass_fields__, 1)
    figures |= {"median_us": median, "control_us": control, "rounds": 15, "method": "made up"}
    figures |= {f"{name}_us": median * (1 - spread) for name in ("p10", "low")}
    figures |= {f"{name}_us": median * (1 + spread) for name in ("p90", "high")}
    figures |= {"tflops": 5e4 / median, "relative_error": 0.04}
    return Measurement(**figures | changes)


def write_run(
    folder: Path,
    cells: Sequence[str],
    lines: Iterable[str],
    /,
    *,
    night: float = 0,
    generation: str = "sm90",
    device: str | None = None,
    versions: Mapping[str, str] | None = None,
    kind: str = "matrix",
    undeclared: Sequence[str] = (),
    **request: Any,
) -> Path:
    on_gpu = generation != "cpu"
    environment = Environment(
        device="cuda" if on_gpu else "cpu",
        device_name=device or f"made-up {generation}",
        generation=generation,
        gpus=int(on_gpu),
        python="3.12",
        platform="none",
        versions={"torch": "2.13.0", **(versions or {})},
    )
    manifest = Manifest(
        kind=kind,
        started=(_FIRST_NIGHT + datetime.timedelta(days=night)).isoformat(),
        environment=environment,
        request=Request(**{"tier": "full", **request}),
        workers=1,
        sources={"mine": "mine.py"},
        cells=cells,
        undeclared_cells=undeclared,
    )
    folder.mkdir(parents=True)
    (folder / MANIFEST).write_text(encode_manifest(manifest))
    with (folder / ROWS).open("w") as file:
        file.writelines(lines)
    return folder
