"""What a grouped kernel's integer arguments tell it: each row's token, and each row's expert.

Nothing says what an argument means, so each is read in every way that kernels are known to have.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.audit.layers import bits_of
from quantcheck.harness.compat import pytree

_MOST_EXPERTS = 2**12  # of all ranks
_COLUMNS = 3  # of a table with each expert's sizes
_TILES = tuple(2**each for each in range(10))


class Told(NamedTuple):
    indices: Sequence[Tensor]
    inputs: Tensor  # the token in each row that the kernel is given, or -1


def misrouted(told: Told, sources: Tensor, experts: Tensor, stack: Tensor) -> dict[int, str]:
    """For each expert, how its rows depart from the nearest reading. -1 stands for no product."""
    (indices, inputs), is_written = told, experts >= 0
    readings = (_among(each, inputs) for each in _sources(indices, len(sources), len(inputs)))
    tokens = _nearest(readings, sources, is_written)
    # No experiment shows an expert of zeros.
    held = max(pytree.inner_tensors(stack).values(), key=Tensor.numel)
    is_empty = torch.stack([~bits_of(each).any() for each in held]).cpu()
    known = torch.arange(len(stack)).masked_fill(is_empty, -1)
    readings = (_among(each, known) for each in _experts(indices, experts, len(stack)))
    readings = (each.masked_fill((tokens < 0) & ~is_written, -1) for each in readings)
    wanted = _nearest(readings, experts, 1 + is_written * len(experts))
    is_wrong = (wanted != experts) | ((tokens != sources) & is_written)
    owners, problems = wanted.where(wanted >= 0, experts), {}
    for expert in owners[is_wrong].unique().tolist():
        row, *others = (is_wrong & (owners == expert)).nonzero()[:, 0].tolist()
        expected, saw = (
            f"token {token} by expert {by}" if by >= 0 else "no product"
            for token, by in ((tokens[row], wanted[row]), (sources[row], experts[row]))
        )
        problems[expert] = (
            f"its kernel departs from its indices in row {row}: expected {expected}, saw {saw}"
            + f", and {len(others)} more rows are wrong" * bool(others)
        )
    return problems


def _among(places: Tensor, values: Tensor) -> Tensor:
    is_inside = (places >= 0) & (places < len(values))
    return values[places * is_inside].masked_fill(~is_inside, -1)


def _nearest(readings: Iterable[Tensor], found: Tensor, costs: Tensor) -> Tensor:
    best, least = torch.full_like(found, -1), torch.inf
    for each in readings:
        if (cost := float(costs[each != found].sum())) < least:
            best, least = each, cost
        if not least:
            break
    return best


def _sources(indices: Sequence[Tensor], rows: int, inputs: int) -> Iterator[Tensor]:
    """For each row of the result, one of the input. Any number outside that stands for none."""
    own = torch.arange(rows)
    lists = [each.flatten() for each in indices if each.numel() == rows]
    for order in (own, *lists, *(each.argsort(stable=True) for each in lists)):
        for copies in {1, max(rows // inputs, 1), max(-(-int(order.max()) // inputs), 1)}:
            yield order // copies
        yield order % inputs


def _experts(indices: Sequence[Tensor], found: Tensor, experts: int) -> Iterator[Tensor]:
    """For each row of the result. Any number outside the stack stands for none."""
    lists = [each.flatten() for each in indices]
    # Two experts' numbers are no mask of themselves.
    masks = [t for t in lists if lists[1:] and len(t) == len(found) and ((t == 0) | (t == 1)).all()]
    maps = [t for t in lists if experts <= len(t) and t.max() < experts and _are_unique(t[t >= 0])]
    tables = [each.t() for each in indices if each.dim() == 2]
    columns = [each for table in tables if table.shape == (_COLUMNS, experts) for each in table]
    turned = [t.flatten() for t in tables if t.numel() == len(found) or len(t) == experts]
    for told in _placed([*lists, *turned, *columns], found, experts):
        # A rank may hold some of the experts, from a multiple of their number or by a table.
        last = int(told.max())
        for local in (
            *(told - first for first in range(0, min(last, _MOST_EXPERTS) + 1, experts)),
            *(t[told.clamp(min=0)].masked_fill(told < 0, -1) for t in maps if len(t) > last),
        ):
            yield local
            yield from (local.masked_fill(mask == 0, -1) for mask in masks)


def _placed(lists: Sequence[Tensor], found: Tensor, experts: int) -> Iterator[Tensor]:
    """A list has an expert for each row or each tile of rows, or for those that slots name."""
    rows, ends = len(found), [int(each) for each in lists if len(each) == 1]
    even, has_runs = torch.arange(experts), any(len(each) - experts in (0, 1) for each in lists)
    named = [t for t in lists if len(t) == rows or len(t) not in (1, experts, experts + 1)]
    # One size for all experts would look like a later rank's first expert.
    listed = [t for t in lists if len(t) not in (1, experts) or not t.min() == t.max() >= experts]
    for owners in (
        *(listed or (t for t in lists if len(t) == 1)),
        even,
        *_runs(lists, rows, experts),
    ):
        for each in () if owners is even and has_runs else _spread(owners, rows):
            yield _with_padding(each, found)
            if not has_runs:  # it may sort them itself
                yield torch.cat([each[each >= 0].sort().values, each[each < 0]])
        if owners is even and any(1 < len(each) < rows for each in lists):
            continue  # those say whose the slots are
        for slots in (each for each in named if each is not owners):
            for each, end in itertools.product(_spread(owners, len(slots)), (len(slots), *ends)):
                places, theirs = slots[:end], each[:end]
                is_a_row = (places >= 0) & (places < rows) & (theirs >= 0)
                if _are_unique(places := places[is_a_row]):
                    yield torch.full((rows,), -1).index_put((places,), theirs[is_a_row])


def _with_padding(told: Tensor, found: Tensor) -> Tensor:
    """A kernel may compute whole tiles, and so go on beyond an expert's last row."""
    _, runs, lengths = found.unique_consecutive(return_inverse=True, return_counts=True)
    firsts = (lengths.cumsum(0) - lengths)[runs]
    return told.where((told >= 0) | (found < 0), told[firsts])


def _are_unique(values: Tensor) -> bool:
    return len(values.unique()) == len(values)


def _spread(owners: Tensor, length: int) -> Iterator[Tensor]:
    for tile in {*_TILES, length // len(owners)} - {0}:
        if -(-length // tile) == len(owners):
            yield owners.repeat_interleave(tile)[:length]


def _runs(lists: Sequence[Tensor], rows: int, experts: int) -> Iterator[Tensor]:
    """Each expert has one run of places, by counts, starts or ends."""
    short = [each for each in lists if len(each) == experts]
    for length in {rows, *(len(each) for each in lists if len(each) > experts + 1)}:
        bounds = [(each[:-1], each[1:]) for each in lists if len(each) == experts + 1]
        for each in short:
            bounds += _bounds(each, short, length)
        for starts, ends in bounds:
            edges = F.pad(torch.stack([starts, ends], dim=1).flatten(), (0, 1), value=length)
            if not edges[0] and (edges.diff() >= 0).all():
                owners = torch.full((length,), -1)
                for expert, run in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                    owners[slice(*run)] = expert
                yield owners


def _bounds(told: Tensor, others: Sequence[Tensor], length: int) -> list[tuple[Tensor, Tensor]]:
    """Counts that fill all places are not taken for anything else."""
    ends, even = told.cumsum(0), torch.arange(len(told)) * (length // len(told))
    found = [(ends - told, ends), (told, F.pad(told[1:], (0, 1), value=length))]
    if ends[-1] == length and told[0]:
        return found
    found.append((F.pad(told[:-1], (1, 0)), told))
    if told.max() <= length // len(told):  # a kernel may also compute the places beyond them
        found.append((even, even + length // len(told)))
    return found + [(starts, starts + told) for starts in (even, *others)]
