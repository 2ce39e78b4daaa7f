"""The axes of the matrix, and the values of those that belong to no op or recipe."""

import re
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.spec.errors import UsageError

BASE = "base"
NO_FALLBACK = "none"
TIERS = ("smoke", "quick", "full")


class Cell(NamedTuple):
    """One pytest item and one result row."""

    subject: str
    op: str
    recipe: str
    mode: str
    shapes: str
    fallback: str
    variant: str

    @property
    def id(self) -> str:
        return "/".join(self)

    @classmethod
    def from_id(cls, cell_id: str) -> "Cell":
        if len(parts := cell_id.split("/")) != len(cls._fields):
            raise UsageError(f"a cell's id is {'/'.join(cls._fields)}, not {cell_id!r}")
        return cls(*parts)


AXES = Cell._fields


def check_name(axis: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(
            f"a {axis}'s name goes into cell ids, so {name!r} may hold only letters, digits, "
            "'_', '.', '+' and '-'"
        )


@dataclass(frozen=True)
class Mode:
    name: str
    compiled: bool = True
    autograd: bool = True  # AOTAutograd
    inductor: bool = True
    cuda_graphs: bool = False
    autotunes: bool = False
    traces: bool = False  # the subject traces a whole step, and Dynamo has no part
    whole: bool = False  # and hands all of it to Inductor
    # Runs what costs a graph each: variants, fallbacks and unusual layouts.
    thorough: bool = False


@dataclass(frozen=True)
class Shapes:
    name: str
    graph_budget: int
    varies: bool = True  # whether the token count changes from call to call
    marked: bool = False


_MODES = (
    Mode("eager", compiled=False, inductor=False, thorough=True),
    Mode("aot_eager", inductor=False),
    Mode("default", thorough=True),
    Mode("reduce-overhead", cuda_graphs=True),
    Mode("max-autotune", cuda_graphs=True, autotunes=True),
    Mode("regional", traces=True, thorough=True),
    Mode("full", traces=True, whole=True, thorough=True),
)
MODES = MappingProxyType({mode.name: mode for mode in _MODES})
EAGER, AOT_EAGER = MODES["eager"], MODES["aot_eager"]
DYNAMO_MODES = tuple(mode.name for mode in _MODES if not mode.traces)
TRACED_MODES = (EAGER.name, *(mode.name for mode in _MODES if mode.traces))

_SHAPES = (
    Shapes("static", graph_budget=1, varies=False),
    Shapes("dynamic", graph_budget=1, marked=True),
    Shapes("auto", graph_budget=2),
)
SHAPES = MappingProxyType({shapes.name: shapes for shapes in _SHAPES})
STATIC = SHAPES["static"]
