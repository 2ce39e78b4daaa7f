"""`quantcheck export`. Whatever a result says stays text, in every format."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import Any, NamedTuple
from xml.etree import ElementTree

from quantcheck.harness.history.changes import Verdict, microseconds
from quantcheck.harness.history.frames import COLUMNS, flat
from quantcheck.harness.history.model import History
from quantcheck.harness.history.sources import Source
from quantcheck.harness.history.timelines import Timeline
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.report import messages
from quantcheck.harness.report.causes import Group, by_cause
from quantcheck.harness.report.commands import rerun_command
from quantcheck.harness.report.public import Homes
from quantcheck.harness.results.records import BENCH, Evidence, Outcome

_NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_JUNIT_TAGS = {
    Outcome.FAILED: "failure",
    Outcome.XPASSED: "failure",
    Outcome.SKIPPED: "skipped",
    Outcome.XFAILED: "skipped",
}
_JUNIT_COUNTS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}
_ROWS_SHOWN = 50  # a job summary may hold 1 MiB
_TEXT_SHOWN = 300
# With their units, since that database has no field for one.
_V3_METRICS = {
    "median_us": "latency (us)",
    "tflops": "throughput (TFLOP/s)",
    "gb_per_second": "bandwidth (GB/s)",
    "tokens_per_second": "throughput (tokens/s)",
    "cold_compile_seconds": "cold compile time (s)",
    "warm_compile_seconds": "warm compile time (s)",
    "peak_bytes": "peak memory (bytes)",
}


class _Suite(NamedTuple):
    """The latest results of one kind of run on one machine."""

    track: Track
    source: Source  # the newest that holds any
    timelines: Sequence[Timeline]

    @property
    def title(self) -> str:
        return f"{self.track.name}, {self.source.manifest.kind}"


def junit(history: History) -> str:
    root, homes = ElementTree.Element("testsuites", name="quantcheck"), Homes.of(history)
    regressions = {each.timeline: each.change for each in history.regressions}

    def add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> Any:
        texts = {name: homes.hidden(_text(value)) for name, value in attributes.items()}
        element = ElementTree.SubElement(parent, tag, texts)
        element.text = homes.hidden(_text(text)) or None
        return element

    for each in _suites(history):
        started = f"{each.source.started:%Y-%m-%dT%H:%M:%S}"
        suite = add(root, "testsuite", name=each.title, timestamp=started)
        properties, machine = add(suite, "properties"), each.source.manifest.environment
        for name, value in {"device": machine.device_name, **machine.versions}.items():
            add(properties, "property", name=name, value=value)
        for timeline in each.timelines:
            row, change = timeline.row, regressions.get(timeline)
            classname, seconds = ".".join(row.cell[:2]), f"{max(row.seconds, 0):.3f}"
            case = add(suite, "testcase", classname=classname, name=timeline.cell, time=seconds)
            since = [change.since] if change else []
            if change and row.outcome.expected:
                add(case, "failure", change.since, type=change.verdict, message=change.detail)
            elif row.outcome is not Outcome.PASSED:
                tag, text = _JUNIT_TAGS.get(row.outcome, "error"), [*messages.explain(row), *since]
                add(case, tag, "\n".join(text), type=row.outcome, message=row.reason)
            add(case, "system-out", f"evidence: {row.evidence}\n{row.log or ''}")
    if of_jobs := [each for each in history.regressions if each.timeline is None]:
        suite = add(root, "testsuite", name="jobs")
        for change, track, *_ in of_jobs:
            name = change.detail.removesuffix(" never reported")
            case = add(suite, "testcase", classname=track.name if track else "runs", name=name)
            add(case, "error", change.since, type=change.verdict, message=change.detail)
    for element in (*root, root):
        tags = Counter(child.tag for child in element.iter())
        element.attrib.update({name: str(tags[tag]) for name, tag in _JUNIT_COUNTS.items()})
        total = sum(float(case.get("time", 0)) for case in element.iter("testcase"))
        element.set("time", f"{total:.3f}")
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def markdown(history: History) -> str:
    homes, count = Homes.of(history), len(history.regressions)

    def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
        return _table(header, homes.hidden([[*map(str, row)] for row in rows]))

    lines = [f"# quantcheck: {messages.counted(count, 'regression') if count else 'no regression'}"]
    groups = by_cause(
        each
        for each in history.findings
        if each.change.verdict.is_regression or each.change.verdict is Verdict.NEVER_PASSED
    )
    lines += ["", *table(("Verdict", "Cause", "Cells", "Where", "Since"), [*map(_line, groups)])]
    for each in _suites(history):
        rows = [timeline.row for timeline in each.timelines]
        lines += [f"## {_inline(each.title)}: {messages.tally(rows)}", ""]
        lines += [
            f"{_inline(messages.machine(each.source.manifest.environment))}; {each.source}",
            "",
        ]
        if not any(row.evidence is Evidence.GPU for row in rows):
            lines += ["**Nothing was verified on a GPU.**", ""]
        for shard in each.track.job_of(each.source).absent_shards:
            lines += [f"**Shard {shard} never reported.**", ""]
        unexpected = [each for each in each.timelines if not each.row.outcome.expected]
        unexpected.sort(key=lambda timeline: not timeline.last.state.is_failure)
        lines += table(
            ("Cell", "Outcome", "Reason"),
            [(t.cell, t.row.outcome, t.row.reason) for t in unexpected],
        )
        for first in unexpected[:1]:
            command = rerun_command(first.row, first.last.source.manifest, quote=homes.quoted)
            code = " ".join(_text(command).splitlines())
            lines += ["To run the first of them again:", "", f"    {code}", ""]
        waivers = Outcome.XFAILED, Outcome.SKIPPED
        waived = Counter((row.outcome, row.reason) for row in rows if row.outcome in waivers)
        lines += table(("Cells", "Outcome", "Reason"), [(n, *k) for k, n in waived.most_common()])
        timed = [
            (r.cell.id, microseconds(r.bench.median_us), r.path or "") for r in rows if r.bench
        ]
        lines += table(("Benchmark", "Median (µs)", "GEMM"), timed)
    warnings = (f"- Warning: {_inline(homes.hidden(notice))}" for notice in history.notices)
    return "\n".join([*lines, *warnings, ""])


def as_csv(history: History) -> str:
    homes = Homes.of(history)

    def inert(value: object) -> object:
        """A spreadsheet would take such a text for a formula."""
        if not isinstance(value, str):
            return value
        text = homes.hidden(_text(value))
        return "'" * bool(re.match(r"[\t\r]|\s*[=+\-@]", text)) + text

    writer = csv.writer(output := io.StringIO())
    writer.writerow(COLUMNS)
    records = (flat(t.row, t.last.source) for suite in _suites(history) for t in suite.timelines)
    writer.writerows([inert(record[name]) for name in COLUMNS] for record in records)
    return output.getvalue()


def pytorch_v3(history: History) -> str:
    records = []
    for _, timeline, figures in _timed(history):
        row, source = timeline.row, timeline.last.source
        machine, cell = source.manifest.environment, row.cell
        about = {"device": machine.device, "arch": machine.device_name, "timing": figures["method"]}
        about |= {"path": row.path or "", "evidence": row.evidence or ""}
        # Without it, the upload takes the uploading machine for the one that was timed.
        runner: dict[str, object] = {"name": machine.device, "type": machine.device_name}
        runner |= (
            {"gpu_info": machine.device_name, "gpu_count": machine.gpus} if machine.gpus else {}
        )
        records += [
            {
                "timestamp": int(source.started.timestamp()),
                "schema_version": "v3",
                "runners": [runner],
                "benchmark": {
                    "name": "quantcheck",
                    "mode": "inference" if figures["inference"] else "training",
                    "dtype": cell.recipe,
                    "extra_info": about | dict(machine.versions),
                },
                "model": {
                    "name": cell.id,
                    "type": "micro-benchmark",
                    "backend": cell.mode,
                    "origins": [cell.subject],
                    "extra_info": cell._asdict(),
                },
                "metric": {"name": name, "benchmark_values": [figures[key]], "extra_info": {}},
            }
            for key, name in _V3_METRICS.items()
            if figures.get(key) is not None
        ]
    return json.dumps(records, indent=1) + "\n"


def github_benchmark(history: History) -> str:
    """Latencies alone, since a file has one direction: `customSmallerIsBetter`."""
    points = []
    for track, timeline, figures in _timed(history):
        machine = messages.machine(timeline.last.source.manifest.environment)
        point = {"name": f"{track.name}: {timeline.cell}", "unit": "us"}
        point |= {"value": figures["median_us"], "extra": f"{machine}\n{figures['method']}"}
        if bench := timeline.row.bench:
            point["range"] = f"± {(bench.high_us - bench.low_us) / 2:.3g}"
        points.append(point)
    return (
        json.dumps(points, indent=1) + "\n" if points else ""
    )  # that action refuses an empty list


FORMATS: MappingProxyType[str, Callable[[History], str]] = MappingProxyType(
    {
        "junit": junit,
        "markdown": markdown,
        "csv": as_csv,
        "pytorch-v3": pytorch_v3,
        "github-benchmark": github_benchmark,
    }
)


def _suites(history: History) -> Iterator[_Suite]:
    for track in history.tracks:
        by_kind = defaultdict(list)
        for timeline in track.timelines.values():
            by_kind[timeline.last.source.manifest.kind].append(timeline)
        for timelines in by_kind.values():
            newest = max((each.last.source for each in timelines), key=lambda s: s.started)
            yield _Suite(track, newest, timelines)


def _timed(history: History) -> Iterator[tuple[Track, Timeline, dict[str, Any]]]:
    """The matrix's noisy times stand in only where there is no benchmark."""
    count, suites = 0, list(_suites(history))
    for suite in [each for each in suites if each.source.manifest.kind == BENCH] or suites:
        for timeline in suite.timelines:
            row = timeline.row
            if row.outcome is not Outcome.PASSED:
                continue
            if row.bench:
                figures = {**asdict(row.bench), "inference": row.bench.saved_bytes is None}
            elif row.timing:
                figures = {"median_us": timeline.last.microseconds, "method": "at the judged size"}
                figures["inference"] = row.timing.backward_flops == 0
            else:
                continue
            count += 1
            yield suite.track, timeline, figures
    if not count:
        history.notices.append("no cell was timed, so the export is empty")


def _line(group: Group) -> tuple[object, ...]:
    cells = [each.timeline.cell for each in group.findings if each.timeline]
    named = f"{cells[0]} and {len(cells) - 1:,} more" if cells[1:] else "".join(cells)
    change = group.change
    return (
        change.verdict,
        group.cause or change.detail,
        named,
        "; ".join(group.machines),
        change.since,
    )


def _text(value: object) -> str:
    return _NOT_TEXT.sub("\ufffd", str(value))


def _inline(value: object) -> str:
    """As character references, which no Markdown dialect reads as markup or as a link."""
    line = " ".join(_text(value).split())
    line = line if len(line) <= _TEXT_SHOWN else line[:_TEXT_SHOWN] + "…"
    risky = r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(risky, lambda found: f"&#{ord(found[0])};", line)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    if not rows:
        return []
    lines = [header, ["---"] * len(header), *([*map(_inline, row)] for row in rows[:_ROWS_SHOWN])]
    more = [f"And {len(rows) - _ROWS_SHOWN} more.", ""] if len(rows) > _ROWS_SHOWN else []
    return [*(f"| {' | '.join(line)} |" for line in lines), "", *more]
