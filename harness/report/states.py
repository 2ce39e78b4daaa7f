"""How a result looks on a page. No state is told by its colour alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.results.records import EMULATED, Evidence, Outcome, Row


class Look(NamedTuple):
    words: str
    sign: str
    style: str


NOT_PLANNED = "."
# By letter, most urgent first. A box that stands for several cells looks like the first of them.
STATES = MappingProxyType(
    {
        "F": Look("failed", "✗", "bad"),
        "K": Look("crashed", "✗", "bad"),
        "T": Look("timeout", "✗", "bad"),
        "X": Look("xpassed", "✗", "bad"),
        "M": Look("missing", "?", "bad"),
        "x": Look("xfailed", "~", "xfailed"),
        "G": Look("GPU pass", "✓", "gpu"),
        "E": Look("emulated on GPU", "≈", "emulated"),
        "C": Look("CPU only", "○", "cpu"),
        "O": Look("offline only", "◌", "offline"),
        "s": Look("skipped", "\N{EN DASH}", "skipped"),
    }
)
_BY_OUTCOME = {look.words: letter for letter, look in STATES.items()}


def letter(outcome: Outcome, evidence: Evidence | None, emulated: bool) -> str:
    if outcome is not Outcome.PASSED:
        return _BY_OUTCOME[outcome]
    if evidence is Evidence.GPU:
        return "E" if emulated else "G"
    return "C" if evidence is Evidence.CPU else "O"


def letter_of(row: Row) -> str:
    return letter(row.outcome, row.evidence, row.path == EMULATED)


def tally(rows: Iterable[Row]) -> dict[str, int]:
    counts = Counter(map(letter_of, rows))
    return {each: counts[each] for each in STATES if counts[each]}


def by_op_and_recipe(
    columns: Iterable[tuple[str, Row]],
) -> Mapping[str, Mapping[str, Mapping[str, list[Row]]]]:
    """For a heat map: the rows by op, by recipe, and then by their column."""
    boxes: dict[str, dict[str, dict[str, list[Row]]]] = defaultdict(dict)
    for column, row in columns:
        boxes[row.cell.op].setdefault(row.cell.recipe, {}).setdefault(column, []).append(row)
    return boxes
