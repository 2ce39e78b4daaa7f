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
    readings = (_among(each, known) for each in _experts(indices, len(experts), len(stack)))
    readings = (each.masked_fill((tokens < 0) & ~is_written, -1) for each in readings)
    # A kernel may compute whole tiles, and so go on beyond an expert's last row.
    _, runs, lengths = experts.unique_consecutive(return_inverse=True, return_counts=True)
    firsts = (lengths.cumsum(0) - lengths)[runs]
    readings = (t.where((t >= 0) | (t[firsts] != experts), experts) for t in readings)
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


def _experts(indices: Sequence[Tensor], rows: int, experts: int) -> Iterator[Tensor]:
    """For each row of the result. Any number outside the stack stands for none."""
    lists = [each.flatten() for each in indices]
    masks = [each for each in lists if len(each) == rows and ((each == 0) | (each == 1)).all()]
    tables = [each.t() for each in indices if each.dim() == 2]
    columns = [each for table in tables if table.shape[1] == experts for each in table[:_COLUMNS]]
    for told in _placed([*lists, *map(torch.flatten, tables), *columns], rows, experts):
        # A rank may hold some of the experts, from a multiple of their number or by a table.
        last = int(told.max())
        maps = (each for each in lists if experts <= len(each) > last and each.max() < experts)
        for local in (
            *(told - first for first in range(0, min(last, _MOST_EXPERTS) + 1, experts)),
            *(table[told.clamp(min=0)].masked_fill(told < 0, -1) for table in maps),
        ):
            yield local
            yield from (local.masked_fill(mask == 0, -1) for mask in masks)


def _placed(lists: Sequence[Tensor], rows: int, experts: int) -> Iterator[Tensor]:
    """A list has an expert for each row or each tile of rows, or for those that slots name."""
    ends = [int(each) for each in lists if len(each) == 1]
    even, has_runs = torch.arange(experts), any(len(each) - experts in (0, 1) for each in lists)
    named = [t for t in lists if len(t) == rows or len(t) not in (1, experts, experts + 1)]
    for owners in (*lists, even, *_runs(lists, rows, experts)):
        for each in () if owners is even and has_runs else _spread(owners, rows):
            yield each
            if not has_runs:  # it may sort them itself
                yield torch.cat([each[each >= 0].sort().values, each[each < 0]])
        for slots in (each for each in named if each is not owners):
            for each, end in itertools.product(_spread(owners, len(slots)), (len(slots), *ends)):
                places, theirs = slots[:end], each[:end]
                is_a_row = (places >= 0) & (places < rows)
                yield torch.full((rows,), -1).index_put((places[is_a_row],), theirs[is_a_row])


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
            if not starts[0] and (starts <= ends).all() and (ends[:-1] <= starts[1:]).all():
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
