"""The order of a run with a budget: what tells most comes first."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from quantcheck.harness.results.records import MATRIX, Environment, Evidence, Outcome
from quantcheck.harness.results.snapshots import Unreadable, find_snapshots
from quantcheck.harness.results.store import load_rows
from quantcheck.harness.spec.axes import MODES, Cell

_Features = Callable[[Cell], set[object]]


def _singles(cell: Cell) -> set[object]:
    return {(axis, getattr(cell, axis)) for axis in ("subject", "op", "recipe", "mode")}


def _pairs(cell: Cell) -> set[object]:
    others = ("subject", cell.subject), ("recipe", cell.recipe), ("mode", cell.mode)
    return {(cell.op, other) for other in others} | {cell.shapes, cell.fallback, cell.variant}


def _triples(cell: Cell) -> set[object]:
    return {(cell.subject, cell.op, each) for each in (cell.recipe, cell.variant, cell.fallback)}


def shown_before(runs: Sequence[str], machine: Environment, notices: list[str]) -> set[Cell]:
    """The cells whose latest result on this generation was as expected, and really ran there."""
    unreadable, shown = list[Unreadable](), dict[Cell, bool]()
    real = Evidence.GPU if machine.gpus else Evidence.CPU
    for snapshot in find_snapshots(list(map(Path, runs)), unreadable) if runs else ():
        for part in snapshot.parts:
            manifest = part.manifest
            if (manifest.kind, manifest.environment.generation) == (MATRIX, machine.generation):
                for row in load_rows(part.folder, manifest, notices).values():
                    if row.outcome not in (Outcome.SKIPPED, Outcome.MISSING):
                        shown[row.cell] = row.outcome.expected and row.evidence is real
    notices += [each.why for each in unreadable]
    return {cell for cell, is_shown in shown.items() if is_shown}


def by_novelty(cells: Iterable[Cell], shown: Collection[Cell]) -> list[Cell]:
    """Each subject, op, recipe and mode comes once before any is repeated for its own sake. Then
    each pair of those with an op does. What was `shown` counts as covered, and comes last.
    """
    cells = list(cells)
    waiting = [cell for cell in cells if cell not in shown]
    random.Random(0).shuffle(waiting)  # so that what is left is a fair sample too
    order = _covering(waiting, shown)
    taken = set(order)
    # Autotuning takes minutes on a GPU, so one such cell is all that comes early.
    quick = [c for c in waiting if c not in taken and not MODES[c.mode].autotunes]
    for features in (_pairs, _triples):
        order += _each_with_news(quick, [*shown, *order], features)
    return list(dict.fromkeys([*order, *quick, *waiting, *cells]))


def _covering(waiting: Sequence[Cell], shown: Iterable[Cell]) -> list[Cell]:
    """A few cells that have every single value between them."""
    seen, order = set[object]().union(*map(_singles, shown)), list[Cell]()
    kinds = {frozenset(_singles(cell)): cell for cell in reversed(waiting)}

    def worth(features: frozenset[object]) -> tuple[bool, int]:
        mode = kinds[features].mode
        return ("mode", mode) not in seen or not MODES[mode].autotunes, len(features - seen)

    while new := [features for features in kinds if not features <= seen]:
        order.append(kinds[best := max(new, key=worth)])
        seen.update(best)
    return order


def _each_with_news(
    cells: Sequence[Cell], before: Iterable[Cell], features: _Features
) -> list[Cell]:
    seen, found = set[object]().union(*map(features, before)), []
    for cell in cells:
        if not (own := features(cell)) <= seen:
            seen |= own
            found.append(cell)
    return found
