"""The ways in which a grouped kernel is told its tokens and its experts."""

import pytest
import torch
import torch.nn.functional as F

from quantcheck.harness.audit.indices import Told, misrouted

T = torch.tensor
STACK = torch.ones(3, 2, 2)
CHOSEN = [[2, 0], [1, 2], [2, 1], [0, 2]]
IN_PLACE, PAIRED = [2, 0, 1, 2, 2, 1, 0, 2], [0, 0, 1, 1, 2, 2, 3, 3]
SORTED, ORDER = [0, 0, 1, 1, 2, 2, 2, 2], [1, 6, 2, 5, 0, 3, 4, 7]
GATHERED, OWN = [0, 3, 1, 2, 0, 1, 2, 3], list(range(8))
SOME = [2, 0, -1, 2, 2, -1, 0, 2]
SLOTS = [1, 6, 8, 8, 2, 5, 8, 8, 0, 3, 4, 7]

# Its indices, the rows of its input, and then the token and the expert of each row of its result.
WAYS = {
    "choices": ([CHOSEN], 4, PAIRED, IN_PLACE),
    "choices, by their ranks": ([CHOSEN], 4, [0, 1, 2, 3] * 2, [2, 1, 2, 0, 0, 2, 1, 2]),
    "choices that it sorts": ([CHOSEN], 4, GATHERED, SORTED),
    "a mask": ([CHOSEN, [1, 1, 0, 1, 1, 0, 1, 1]], 4, PAIRED, SOME),
    "a rank's table": ([[5, 1, 0, 5, 5, 3, 1, 5], [-1, 0, -1, -1, 1, 2]], 4, PAIRED, SOME),
    "the second rank": ([[5, 3, 0, 5, 5, 7, 3, 5]], 4, PAIRED, SOME),
    "counts": ([[2, 2, 4]], 8, OWN, SORTED),
    "ends": ([[2, 4, 8]], 8, OWN, SORTED),
    "starts": ([[0, 2, 4]], 8, OWN, SORTED),
    "bounds": ([[0, 2, 4, 7]], 8, OWN, [*SORTED[:-1], -1]),
    "aligned runs": ([[0, 4, 6], [3, 1, 2]], 8, OWN, [0, 0, 0, -1, 1, -1, 2, 2]),
    "filled places": ([[3, 1, 2]], 9, range(9), [0, 0, 0, 1, -1, -1, 2, 2, -1]),
    "it gathers": ([[3, 1, 4], GATHERED], 4, GATHERED, [0, 0, 0, 1, 2, 2, 2, 2]),
    "sizes": ([[0, 2, 4], [[2, 64, 128], [2, 64, 128], [3, 64, 128]]], 8, OWN, [*SORTED[:-1], -1]),
    "it scatters": ([[2, 2, 4], ORDER], 8, [4, 0, 2, 5, 6, 3, 1, 7], IN_PLACE),
    "tiles of slots": ([[*SLOTS, 8, 8], [0, 1, 2, -1]], 4, PAIRED, IN_PLACE),
}


@pytest.mark.parametrize(("indices", "inputs", "sources", "experts"), WAYS.values(), ids=WAYS)
def test_each_is_read_and_no_wrong_row_fits_another(indices, inputs, sources, experts):
    told = Told(list(map(T, indices)), torch.arange(inputs))

    def problems(sources, experts):
        return misrouted(told, sources.masked_fill(experts < 0, -1), experts, STACK)

    sources, experts = T(sources), T(experts)
    assert problems(sources, experts) == {}
    for row in (experts >= 0).nonzero()[:, 0]:
        for other in {-1, 0, 1, 2} - {int(experts[row])}:
            assert problems(sources, experts.index_fill(0, row, other)), (row, other)
        assert problems(sources.index_fill(0, row, (sources[row] + 1) % inputs), experts), row


def layouts(tokens, experts):
    """At sizes where a count, a size or a slot could be taken for something else."""
    chosen = (torch.rand(tokens, experts) * torch.linspace(1, 0.5, experts)).topk(2).indices
    chosen[-1] = T([0, experts - 1])  # or starts could be the ends of one expert fewer
    in_place, own = chosen.flatten(), torch.arange(2 * tokens)
    (by_expert, order), counts = in_place.sort(stable=True), in_place.bincount()
    ends, groups = counts.cumsum(0), order.split(counts.tolist())
    yield [chosen], tokens, own // 2, in_place
    sizes = torch.stack([counts, *torch.full((2, experts), 96)], dim=1)
    for indices in ([counts], [ends], [F.pad(ends, (1, 0))], [ends - counts, sizes]):
        yield indices, len(own), own, by_expert
    yield [counts, order // 2], tokens, order // 2, by_expert
    table = torch.stack([F.pad(each, (0, 32 - len(each)), value=len(own)) for each in groups])
    yield [table], tokens, own // 2, in_place
    tiles = [F.pad(each, (0, -len(each) % 16), value=len(own)) for each in groups]
    owners = torch.arange(experts).repeat_interleave(T([len(each) // 16 for each in tiles]))
    slots, room = torch.cat(tiles), len(own) + 15 * experts
    padded = F.pad(slots, (0, room - len(slots)), value=len(own))
    owners = F.pad(owners, (0, -(-room // 16) - len(owners)))
    yield [padded, owners, T([len(slots)])], tokens, own // 2, in_place


@pytest.mark.parametrize(("tokens", "count"), [(8, 3), (24, 3), (31, 3), (16, 4), (16, 8)])
def test_a_fault_in_many_rows_fits_no_other_reading(tokens, count):
    torch.manual_seed(0)
    for indices, inputs, sources, right in layouts(tokens, count):
        told, stack = Told(indices, torch.arange(inputs)), torch.ones(count, 2, 2)
        assert not misrouted(told, sources, right, stack), indices
        for wrong in (
            *(right * 0, right.clamp(max=count - 2), (right + 1) % count, right.roll(1)),
            *(right.masked_fill(right == idle, -1) for idle in (0, count - 1)),
        ):
            found = misrouted(told, sources.masked_fill(wrong < 0, -1), wrong, stack)
            assert found, (indices, wrong)


@pytest.mark.parametrize(
    ("indices", "experts", "is_right"),
    [
        ([0, 0, 0, -1, 2, -1, -1, -1], [0, 0, 0, 0, 2, 2, -1, -1], True),  # in whole tiles
        ([1, 0, 2], [0, 0, 0, -1, -1, -1, 2, 2, 2], True),
        ([1, 0, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2], True),
        ([2, 6, 9], [-1, -1, 0, 0, 0, 0, 1, 1, 1], False),  # ends, taken for starts
        ([2, 3, 4], [0, 0, 1, 2, -1, -1, -1, -1, -1], False),  # counts, taken for ends
        ([2, 3, 4], [0, 0, 0, 1, 1, 1, 2, 2, 2], False),  # or ignored
    ],
)
def test_it_may_compute_more_but_not_misread_its_indices(indices, experts, is_right):
    rows, experts = torch.arange(len(experts)), T(experts)
    found = misrouted(Told([T(indices)], rows), rows.masked_fill(experts < 0, -1), experts, STACK)
    assert (not found) == is_right


def test_slots_beyond_their_end_may_hold_anything():
    told = Told([T([*SLOTS, 1, 1]), T([0, 1, 2, 1]), T([len(SLOTS)])], torch.arange(4))
    assert misrouted(told, T(PAIRED), T(IN_PLACE), STACK) == {}


def test_the_message_names_a_row():
    told = Told([T(CHOSEN)], torch.arange(4))
    words = "its kernel departs from its indices in row 7: expected token 3 by expert 2, saw "
    found = misrouted(told, T(PAIRED), T([*IN_PLACE[:-1], 1]), STACK)
    assert found == {2: words + "token 3 by expert 1"}


def test_zeros_show_no_product():
    told, experts = Told([T(CHOSEN)], T([-1, 1, 2, 3])), T([-1, -1, -1, 2, 2, -1, 0, 2])
    stack = STACK.index_fill(0, T(1), 0)
    assert misrouted(told, T(PAIRED).masked_fill(experts < 0, -1), experts, stack) == {}
