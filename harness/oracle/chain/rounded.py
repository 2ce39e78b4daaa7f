"""A value that may be rounded, as a node of a chain."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from quantcheck.harness.oracle.chain.graph import Node, Reading, Step
from quantcheck.harness.oracle.rounding import round_nearest
from quantcheck.harness.spec.formats import FLOAT32, Format


class Rounded(Step):
    """Has a form for each format. None leaves the value as float32 arithmetic does."""

    def __init__(self, node: Node, *formats: Format | None) -> None:
        distinct = dict.fromkeys(None if fmt is FLOAT32 else fmt for fmt in formats)
        super().__init__(maybe_round, node, options=list(distinct))

    def _affected_by(self, reading: Reading) -> Hashable:
        return reading.unquantised

    def _compute(self, reading: Reading, option: tuple[Any, ...], values: list[Any]) -> Any:
        return values[0] if reading.unquantised else super()._compute(reading, option, values)


def maybe_round(fmt: Format | None, values: Tensor) -> Tensor:
    return values if fmt is None else round_nearest(values, fmt)
