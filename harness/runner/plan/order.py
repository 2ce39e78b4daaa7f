"""The order in which workers are given a run's cells."""

import itertools
from collections.abc import Sequence

from quantcheck.harness.spec.axes import MODES, Cell

_LEAD = 8  # cells for each worker; a longer one would outlast their memory of the oracle's verdicts


def slow_ones_first(cells: Sequence[str]) -> list[str]:
    """Autotuning takes minutes on a GPU, so it starts early, on as many workers as possible.

    A worker holds two cells at a time, so each slow cell is paired with an ordinary one. That goes
    first, so that a verdict comes soon.
    """
    slow = [cell for cell in reversed(cells) if MODES[Cell.from_id(cell).mode].autotunes]
    ordinary = [cell for cell in cells if not MODES[Cell.from_id(cell).mode].autotunes]
    return [cell for pair in itertools.zip_longest(ordinary, slow) for cell in pair if cell]


def simulations_ahead(cells: Sequence[str], workers: int) -> list[str]:
    """The first cell that needs a simulation leads the others, which would only wait for it."""
    first, places = dict[tuple[str, ...], int](), dict[str, int]()
    for place, name in enumerate(cells):
        cell = Cell.from_id(name)
        leader = first.setdefault((cell.subject, cell.op, cell.recipe, cell.variant), place)
        places[name] = place if place == leader else max(place, leader + _LEAD * workers)
    return sorted(cells, key=places.__getitem__)
