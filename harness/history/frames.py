"""Results as a table."""

from __future__ import annotations

import os
import warnings
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from quantcheck.harness.history.sources import Source, sources_of
from quantcheck.harness.history.timelines import result_of
from quantcheck.harness.results.codec import as_record
from quantcheck.harness.results.records import Measurement, Row
from quantcheck.harness.results.snapshots import Unreadable, find_snapshots
from quantcheck.harness.results.store import load_rows
from quantcheck.harness.spec.axes import AXES
from quantcheck.harness.spec.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_MEASURED = tuple(field.name for field in fields(Measurement))
_OF_THE_RUN = ("run", "started", "kind", "generation", "device", "torch")
_OF_THE_ROW = ("id", *AXES, "outcome", "reason", "evidence", "path", "seconds", "compile_seconds")
_DERIVED = ("limit_share", "graphs", "forward_us", "backward_us")
_AUDITED = ("error", "saturated", "underflowed", "staleness", "distance")
COLUMNS = (*_OF_THE_RUN, *_OF_THE_ROW, *_DERIVED, *_MEASURED, *_AUDITED)


def load_results(*paths: str | os.PathLike[str]) -> pd.DataFrame:
    """Read runs into a pandas frame, with a row for each planned cell of each run, oldest first.

    It has the columns of the CSV export, and `checks` with each row's list of checks. A damaged
    line or run is a warning, unless no run can be read at all, which is a ValueError.

    Args:
        *paths: Runs' folders, or folders with runs anywhere below them.

    Examples:
        ```python
        frame = quantcheck.load_results("quantcheck-runs")
        print(frame.groupby(["subject", "outcome"]).size())
        ```
    """
    import pandas as pd

    try:
        snapshots = find_snapshots(paths, unreadable := list[Unreadable]())
    except UsageError as error:
        raise ValueError(str(error)) from None
    notices = [each.why for each in unreadable]
    notices += [f"{s}: shard {n} never reported" for s in snapshots for n in s.absent_shards]
    records = [
        flat(row, source)
        for source in sources_of(snapshots)
        for row in load_rows(source.part.folder, source.manifest, notices).values()
    ]
    frame = pd.DataFrame(records, columns=[*COLUMNS, "checks"])
    numbers = ["seconds", "compile_seconds", *_DERIVED, *(n for n in _MEASURED if n != "method")]
    frame = frame.astype(dict.fromkeys([*numbers, *_AUDITED], float))
    frame["started"] = pd.to_datetime(frame["started"], utc=True)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return frame


def flat(row: Row, source: Source) -> dict[str, Any]:
    machine, record, result = (
        source.manifest.environment,
        as_record(row),
        result_of(row, source, {}),
    )
    timing, bench = record["timing"] or {}, record["bench"] or {}
    return {
        "run": str(source.part.folder),
        "started": source.snapshot.started.isoformat(),
        "kind": source.manifest.kind,
        "generation": machine.generation,
        "device": machine.device_name,
        "torch": machine.versions.get("torch"),
        **{name: record[name] for name in (*_OF_THE_ROW, "checks")},
        "limit_share": result.error,
        "graphs": result.graphs,
        "forward_us": timing.get("forward_us"),
        "backward_us": timing.get("backward_us"),
        **{name: bench.get(name) for name in _MEASURED},
        **{name: getattr(row.audit, name, None) for name in _AUDITED},
    }
