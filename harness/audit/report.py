"""What `quantcheck.audit` returns."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from quantcheck.harness.report import audit
from quantcheck.harness.results.store import REPORT, Run, RunWriter

if TYPE_CHECKING:
    import pandas as pd

_NUMBERS = ("value", "limit", "error", "saturated", "underflowed", "staleness", "distance")


class AuditReport:
    """The result of `quantcheck.audit`. Printing it gives a summary.

    Args:
        run: The audit's rows. Only `audit` makes one.

    Examples:
        ```python
        report = quantcheck.audit(model, (x,), original=original)
        assert report.ok, report
        report.save("audit")
        ```
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def ok(self) -> bool:
        """Whether some layer was judged and nothing failed."""
        return audit.is_ok(self._run)

    @functools.cached_property
    def layers(self) -> pd.DataFrame:
        """A row for each GEMM of each layer, with the
        [columns](../how-to/audit-a-model.md#read-the-report) that the manual lists.
        """
        import pandas as pd

        frame = pd.DataFrame(map(audit.flat, audit.layer_rows(self._run)))
        return frame.astype(dict.fromkeys(_NUMBERS, float))

    @property
    def flops(self) -> dict[str, float]:
        """The share of the layers' FLOPs in each recipe, the largest first."""
        return {share.recipe: share.flops for share in audit.shares(self._run)}

    @property
    def figures(self) -> dict[str, float]:
        """With an original: `output_error`, and for logits `kl_divergence`, `same_top_choice`."""
        return dict(audit.model_of(self._run).figures)

    @property
    def checks(self) -> pd.DataFrame:
        """In a compiled mode, a row for each check of the whole model, with its `outcome`."""
        import pandas as pd

        checks = audit.model_checks(self._run)
        rows = [(c.name, str(c.outcome), c.value, c.limit, c.detail) for c in checks]
        return pd.DataFrame(rows, columns=["check", "outcome", "value", "limit", "detail"])

    @property
    def first_wrong(self) -> str | None:
        """The first layer that is right in eager mode, and wrong when it is compiled."""
        return audit.first_wrong(self._run)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write it as a run, and return the path of its page. An earlier run there is set aside.

        Args:
            folder: The run's folder.
        """
        from quantcheck.harness.report.html import render_audit

        writer = RunWriter(Path(folder))
        try:
            writer.set_aside_earlier_run()
            writer.write_manifest(self._run.manifest)
            writer.append(*self._run.rows)
            writer.write_atomically(REPORT, render_audit(self._run))
        finally:
            writer.close()
        return writer.folder / REPORT

    def __repr__(self) -> str:
        return "\n".join(audit.summary(self._run))
