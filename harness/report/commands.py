"""The commands and the entries that a reader can paste."""

import shlex
from collections.abc import Callable, Iterator, Sequence

from quantcheck.harness.history.changes import ACCEPTED_AS
from quantcheck.harness.history.model import Finding
from quantcheck.harness.history.tracks import Job, Track
from quantcheck.harness.results.records import (
    ACCEPT,
    AUDIT,
    BENCH,
    RETIRE,
    Manifest,
    Outcome,
    Request,
    Row,
)
from quantcheck.harness.results.xfail_writer import as_toml, merged
from quantcheck.harness.spec.axes import AXES

Quote = Callable[[str], str]


def rerun_command(
    row: Row, manifest: Manifest, command: str | None = None, quote: Quote = shlex.quote
) -> str:
    if manifest.kind == AUDIT:
        return audit_command(manifest, quote)
    source = manifest.sources.get(row.cell.subject, row.cell.subject)
    values = row.cell._asdict() | {"subject": source}
    if manifest.kind == BENCH:
        values = {axis: values[axis] for axis in AXES[:4]} | {"shape": row.cell.variant}
    flags = [*values.items(), *_conditions(manifest)]
    if row.outcome is Outcome.TIMEOUT:
        flags.append(("timeout", f"{manifest.request.timeout:g}"))
    return _spelt(command, manifest, flags, quote)


def job_command(manifest: Manifest, shard: str | None, quote: Quote) -> str:
    """The whole selection again, or one shard of it."""
    if manifest.kind == AUDIT:
        return audit_command(manifest, quote)
    request, names = manifest.request, {"variant": "shape"} if manifest.kind == BENCH else {}
    flags = [(names.get(axis, axis), v) for axis, values in request.axes.items() for v in values]
    flags += [("subject", v) for v in manifest.sources.values() if "subject" not in request.axes]
    flags += [("cell", cell) for cell in request.cells]
    rest = {"tier": not request.cells and request.tier, "shard": shard}
    rest["batch"] = shard and request.batch
    flags += [(name, value) for name, value in rest.items() if value]
    return _spelt(None, manifest, [*flags, *_conditions(manifest)], quote)


def audit_command(manifest: Manifest, quote: Quote) -> str:
    if manifest.audit and manifest.audit.arguments:
        return " ".join(["quantcheck audit", *map(quote, manifest.audit.arguments)])
    return "# Run the program that called quantcheck.audit again."


def acceptance(findings: Sequence[Finding]) -> str:
    """For regressions of one kind: entries that name their cells, and no others."""
    cells = [(track, timeline) for _, track, timeline, _ in findings if track and timeline]
    keys = (*AXES, "generation", "card", "torch", "target", "seed")
    boxes = [
        (
            *((value,) for value in timeline.row.cell),
            *(tuple(filter(None, facts[key])) for key in keys[len(AXES) :]),
        )
        for track, timeline in cells
        for facts in [track.facts(timeline.last.source)]
    ]
    date = max(timeline.last.source.started for _, timeline in cells).date()
    common = {"regression": ACCEPTED_AS[findings[0].change.verdict], "date": date, "reason": ""}
    tables = ({k: v for k, v in zip(keys, box, strict=True) if v} for box in merged(boxes))
    return as_toml([table | common for table in tables], ACCEPT)


def retirement(track: Track, job: Job) -> str:
    keys = {key: v for key, v in track.facts(job.last).items() if any(v) and v != ("0",)}
    return as_toml([keys | {"date": job.last.started.date(), "reason": ""}], RETIRE)


def _conditions(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """With others, a rerun would be on another timeline, or quietly on a CPU."""
    request, machine = manifest.request, manifest.environment
    yield from (("expect", path) for path in request.expect)
    yield from (("target", target) for target in request.targets)
    yield from (("shape", shape) for shape in request.own_shapes)
    if request.ranks != Request.ranks:
        yield "ranks", str(request.ranks)
    if request.seed:
        yield "seed", str(request.seed)
    if machine.gpus:
        yield "require-device", machine.undeclared or machine.generation


def _spelt(
    command: str | None, manifest: Manifest, flags: Sequence[tuple[str, str]], quote: Quote
) -> str:
    command = command or f"quantcheck {'bench' if manifest.kind == BENCH else 'run'}"
    return " ".join([command, *(f"{quote(f'--{name}')} {quote(value)}" for name, value in flags)])
