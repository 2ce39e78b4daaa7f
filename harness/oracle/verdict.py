"""What the oracle expects of one tensor, and its verdict on what it was given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from quantcheck.harness.spec.subject import Quantized, Stored

Encoded = Quantized | Stored
Result = Tensor | Encoded | None
_LARGEST_REPORTED = 1e30
_SUSPECTS_SHOWN = 4


class MalformedError(Exception):
    """A result whose values cannot be read."""


@dataclass(frozen=True)
class Verdict:
    """`value` and `limit` are in units of the recipe's noise, unless `problem` names another."""

    value: float | None
    limit: float | None
    problem: str | None = None
    # In a chain, one code that flips by chance moves a whole row, and one amax moves them all.
    # So such a problem stands only if it comes back on other inputs.
    tentative: bool = False
    suspects: frozenset[str] = frozenset()  # the rows and columns, where the rest is right
    searched: bool = False  # it is the outcome of a chain's search

    @property
    def share(self) -> float:
        """How much of its limit it uses."""
        return (self.value or 0.0) / (self.limit or 1.0)

    def with_suspects(self, lines: frozenset[str]) -> "Verdict":
        if not lines:
            return Verdict(self.value, self.limit)
        shown = sorted(lines, key=lambda line: (len(line), line))[:_SUSPECTS_SHOWN]
        problem = (
            f"{len(lines)} rows or columns are too far from the nearest legal result in every "
            f"retry, such as {', '.join(shown)}"
        )
        return replace(self, problem=problem, tentative=True, suspects=lines)

    def retried(self, fresh: "Verdict") -> "Verdict":
        """What is left of a tentative problem, given the verdict on fresh inputs."""
        if not fresh.tentative or (fresh.suspects and not self.suspects):
            return fresh
        if self.suspects and fresh.suspects:
            return self.with_suspects(self.suspects & fresh.suspects)
        return self


def of_identical_calls(verdicts: Sequence[Verdict]) -> Verdict:
    """The gravest. What one call gets right and another wrong is not the inputs' bad luck."""
    wrong = [verdict for verdict in verdicts if verdict.problem]
    if not wrong:
        return verdicts[0]
    gravest = min(wrong, key=lambda verdict: (verdict.tentative, bool(verdict.suspects)))
    if gravest.suspects:  # a sum in another order may flip a code, which moves a line
        return gravest.with_suspects(frozenset().union(*(verdict.suspects for verdict in wrong)))
    if all(verdict.problem and not verdict.suspects for verdict in verdicts):
        return gravest
    problem = f"{gravest.problem}; an identical call was within its limit"
    return replace(gravest, problem=problem, tentative=False)


class Expectation(Protocol):
    def judge(self, draws: Sequence[Result]) -> Verdict:
        """`draws` are the results of identical calls: several where rounding is stochastic."""


@runtime_checkable
class Showable(Expectation, Protocol):
    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        """In the result's shape: the nearest legal one, or else the recipe as written."""


@runtime_checkable
class Decoding(Protocol):
    def decoded(self, draw: Result) -> Result:
        """Its values, where it came as codes and scales."""


def average(draws: Sequence[Result]) -> Tensor:
    return torch.stack([draw.double() for draw in draws if isinstance(draw, Tensor)]).mean(dim=0)


def ratio(distance: float, unit: float) -> float:
    return min(distance / unit, _LARGEST_REPORTED) if unit > 0 else float(distance > 0)


def norm(values: Tensor) -> float:
    """Over the finite entries."""
    whole = float(values.norm())
    return whole if math.isfinite(whole) else float(values.nan_to_num(0.0, 0.0, 0.0).norm())


def first_index(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[0].tolist())


def shape_problem(got: Result, shape: torch.Size) -> str | None:
    if not isinstance(got, Tensor):
        return f"expected a tensor, saw {'None' if got is None else type(got).__name__}"
    if got.shape != shape:
        return f"expected shape {tuple(shape)}, saw {tuple(got.shape)}"
    return None


def mismatch(wrong: Tensor, got: Tensor, expected: Tensor, what: str = "elements") -> str:
    index = first_index(wrong)
    return (
        f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong; at {list(index)} "
        f"expected {float(expected[index]):.7g}, saw {float(got[index]):.7g}"
    )


def too_far(value: float, limit: float) -> str:
    return (
        f"expected at most {limit:.3g} of the recipe's noise from the nearest legal result, "
        f"saw {value:.3g}"
    )


def fallback_hint(got: Tensor, legal: Tensor, unquantised: Tensor) -> str:
    closer = norm(got - unquantised) < norm(got - legal) / 2
    return " (it is closer to the unquantised result)" * closer
