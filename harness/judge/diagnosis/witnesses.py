"""The judged calls on which a diagnosis rests."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.judge.verdicts import Draws, Judged, expected_of
from quantcheck.harness.oracle.operand import Operand, Suppose, as_written
from quantcheck.harness.oracle.verdict import Decoding, MalformedError, Result, Showable, average
from quantcheck.harness.spec.recipes import Recipe

_MOST_WRONG, _MOST_RIGHT = 6, 3


@dataclass(frozen=True, eq=False)
class Witness:
    """One tensor of one call."""

    draws: Draws
    tensor: str

    @property
    def label(self) -> str:
        return self.draws[0].inputs.label

    @property
    def results(self) -> list[Result]:
        return [draw.results[self.tensor] for draw in self.draws]

    def expectation(self, suppose: Suppose = as_written, recipe: Recipe | None = None) -> Showable:
        expectation = expected_of(self.draws[0], suppose, recipe).tensors[self.tensor]
        if not isinstance(expectation, Showable):
            raise MalformedError("its oracle has limits, and no one result")
        return expectation

    @functools.cached_property
    def got(self) -> Tensor:
        expectation, values = self.expectation(), []
        for result in self.results:
            if isinstance(expectation, Decoding):
                result = expectation.decoded(result)
            if not isinstance(result, Tensor) or result.shape != self.written.shape:
                raise MalformedError("it is no tensor of the right shape")
            values.append(result)
        return average(values)

    @functools.cached_property
    def written(self) -> Tensor:
        return self.expectation().legal()

    @functools.cached_property
    def nearest(self) -> Tensor:
        return self.expectation().legal(self.results)

    @property
    def is_readable(self) -> bool:
        try:
            return bool(self.got.numel())
        except MalformedError:
            return False


def witnesses(calls: Sequence[Judged], tensor: str) -> tuple[list[Witness], list[Witness]]:
    """Some on which it was wrong, and some on which it was right."""
    wrong, right = list[Witness](), list[Witness]()
    for draws, verdicts in calls:
        if tensor in verdicts:
            kept, most = (wrong, _MOST_WRONG) if verdicts[tensor].problem else (right, _MOST_RIGHT)
            if len(kept) < most and (witness := Witness(draws, tensor)).is_readable:
                kept.append(witness)
    # Libraries differ on NaN, and one that appears may be a second fault, so those say least.
    finite = [w for w in wrong if (w.written.isfinite() & w.got.isfinite()).all()]
    return finite or wrong, right


def copies_in(seen: Observation, tensor: str) -> dict[str, Operand]:
    """Those that a tensor depends on, which are the ones that its oracle quantises."""
    made: list[tuple[str, Operand]] = []

    def noting(name: str, operand: Operand) -> Operand:
        made.append((name, operand))
        return operand

    expectation = expected_of(seen, noting).tensors.get(tensor)
    if isinstance(expectation, Showable):
        expectation.legal()
    return {name: operand for name, operand in made if operand.is_used}
