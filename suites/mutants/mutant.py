"""What a mutant and a control are."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import quantcheck
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import NO_TARGET
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.suites.mutants.plain.linears import Builder


@dataclass(frozen=True)
class Control:
    """A correct implementation, and the cell in which it is tried on every seed."""

    name: str
    build: Builder
    op: str
    recipe: str | Recipe
    _: KW_ONLY
    mode: str = "eager"
    shapes: str = "static"
    variant: str = "base"
    fallback: str = "none"
    requires: tuple[str, ...] = ()
    weights: Literal["updated", "fixed"] = "updated"
    target: str = NO_TARGET

    @property
    def cell(self) -> Cell:
        recipe = self.recipe if isinstance(self.recipe, str) else self.recipe.name
        return Cell(self.name, self.op, recipe, self.mode, self.shapes, self.fallback, self.variant)


@dataclass(frozen=True)
class Mutant:
    """A fault planted `over` a control, which must pass in the same cell.

    `check` must fail with words that match `shows`. A diagnosis is true if it names `cause` in
    some of `operands`. A fault with no `cause` is outside the hypotheses, and must stay unknown.
    """

    name: str
    over: Control
    build: Builder
    shows: str
    _: KW_ONLY
    check: str = "numerics"
    cause: str | None = None
    operands: str = ""  # a pattern
    layer: str | None = None
    mode: str = "eager"
    shapes: str = "static"
    variant: str | None = None  # by default the control's
    target: str = NO_TARGET  # whose build or simulation shows it
    report: str = ""  # the public bug that it is modelled on

    @property
    def cell(self) -> Cell:
        changes = {"subject": self.name, "mode": self.mode, "shapes": self.shapes}
        return self.over.cell._replace(**changes, variant=self.variant or self.over.variant)

    @property
    def twin(self) -> Cell:
        return self.cell._replace(subject=self.over.name)


def only_on_a_gpu(build: Builder) -> Builder:
    """So that a simulation gives the cell's only verdict."""

    def guarded(case: quantcheck.Case) -> Any:
        if case.device.type != "cuda":
            raise quantcheck.Unsupported("it is judged on the simulated GPU")
        return build(case)

    return guarded


def as_subject(control: Control, build: Builder, cells: Iterable[Cell]) -> quantcheck.Subject:
    cells = list(cells)
    subject = quantcheck.Subject(cells[0].subject, requires=control.requires)
    subject.implements(
        control.op,
        recipes=[control.recipe],
        variants={cell.variant for cell in cells},
        fallbacks=[control.fallback],
        emulates=True,
        weights=control.weights,
    )(build)
    return subject
