"""The checks, in the order in which they run. A new one is a `Check`, listed here."""

from quantcheck.harness.judge.checks.build import BUILD
from quantcheck.harness.judge.checks.capture import CAPTURE
from quantcheck.harness.judge.checks.collectives import COLLECTIVES
from quantcheck.harness.judge.checks.contract import CONTRACT
from quantcheck.harness.judge.checks.fallback import FALLBACK
from quantcheck.harness.judge.checks.graph_breaks import GRAPH_BREAKS
from quantcheck.harness.judge.checks.numerics import NUMERICS
from quantcheck.harness.judge.checks.recompiles import RECOMPILES
from quantcheck.harness.judge.checks.state import STATE
from quantcheck.harness.judge.checks.structure import STRUCTURE

CHECKS = (
    GRAPH_BREAKS,
    FALLBACK,
    CAPTURE,
    NUMERICS,
    RECOMPILES,
    STRUCTURE,
    COLLECTIVES,
    STATE,
    CONTRACT,
    BUILD,
)
CHECK_NAMES = tuple(check.name for check in CHECKS)
