"""An op's dimensions, and the calls that take each in turn past the thresholds of real use.

A float64 oracle is too slow for such a call. So the oracle judges a short problem of ten blocks,
and the subject gets that problem stretched, by repeating the filler blocks F:

    judged:  L F F L F F L F F L
    called:  L F F F .. F L F F F .. F L F F F .. F L

The live blocks L land at the start, a quarter, the middle and the end. In every sum along the
dimension one operand's fillers are zero, so both problems have the same sums.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantcheck.harness.ops.inputs.families import REAL_SIZES, Family
from quantcheck.harness.ops.signature import Sizes
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.shapes import Shape

MANY_FEATURES = 16_384
FILLERS = (1, 4, 7)  # each is followed by its twin, and then by a live block
_WHOLE_BLOCKS = 9  # before the last one, which may be shorter
_SMALLEST_BLOCK = 64
_STEP = 4  # between the sizes that are tried where the largest cannot be
_FEWEST = 16
_PAST_INT32 = 2**19, 2**12  # tokens and features

zero = torch.zeros_like


def faint(values: Tensor) -> Tensor:
    """So that the live blocks hold about half of a norm's variance."""
    return values / 8


def block_of(recipe: Recipe) -> int:
    edges = [edge for cast in recipe.casts.values() for edge in cast.block if edge > 0]
    return math.lcm(_SMALLEST_BLOCK, recipe.alignment, *edges)


@dataclass(frozen=True)
class Dimension:
    """It is `tail` longer than the `threshold`. One without a `block` is judged whole."""

    name: str  # in reports
    key: str  # in signatures. If the op has an option of that name, the option is its usual size
    threshold: int
    tail: int = 1
    block: int = 0
    usual: int = 0  # or else this is, in the recipe's blocks, which it then has at real sizes too

    @property
    def size(self) -> int:
        return (self._blocks * self.block or self.threshold) + self.tail

    @property
    def judged(self) -> int:
        return _WHOLE_BLOCKS * self.block + self.tail if self.block else self.size

    @property
    def starts(self) -> list[int]:
        """Where each judged block first comes in the call, in blocks. A twin is its run's last."""
        quarter, half = max(3, self._blocks // 4), max(6, self._blocks // 2)
        runs = zip((0, quarter, half), (quarter, half, self._blocks), strict=True)
        return [*(at for live, end in runs for at in (live, live + 1, end - 1)), self._blocks]

    @property
    def copies(self) -> Tensor:
        """How often each judged block comes in the call."""
        return torch.tensor([*self.starts, self._blocks + 1]).diff()

    @property
    def repeats(self) -> Tensor:
        """The same, for each position."""
        return self.copies.repeat_interleave(self.block)[: self.judged].double()

    @property
    def live(self) -> Tensor:
        """The positions in the live blocks."""
        positions = torch.arange(self.judged)
        return positions[~(positions // self.block % 3).bool()]

    @property
    def groups(self) -> Tensor:
        """The lengths of four groups, each of which ends with a live block."""
        return torch.tensor([1, 3, 3, 2]) * self.block + torch.tensor([0, 0, 0, self.tail])

    def in_call(self, positions: Tensor) -> Tensor:
        """Where the judged problem's positions, or the ends of its live blocks, lie."""
        blocks = (positions // self.block).clamp(max=_WHOLE_BLOCKS).long()
        moved = positions + (torch.tensor(self.starts)[blocks] - blocks) * self.block
        return moved.to(positions.dtype)

    def shortened(self) -> "Dimension | None":
        shorter = replace(self, threshold=self.threshold // _STEP)
        is_aligned = shorter.threshold >= max(_FEWEST, self.tail)
        return shorter if shorter.size < self.size and is_aligned else None

    def whole(self) -> "Dimension":
        return replace(self, threshold=self.size - self.tail, block=0)

    @property
    def _blocks(self) -> int:
        return max(_WHOLE_BLOCKS, -(-self.threshold // (self.block or 1)))


# No two usual sizes alike, and each at least two blocks, so that no mix-up of axes goes unseen.
TOKENS = Dimension("tokens", "tokens", 65_536, usual=3)
FEATURES = Dimension("features", "inner", MANY_FEATURES, usual=2)
INPUT_FEATURES = replace(FEATURES, name="input features")
OUTPUT_FEATURES = Dimension("output features", "outer", MANY_FEATURES, usual=4)
EXPERTS = Dimension("experts", "num_gemms", 256)


@dataclass(frozen=True)
class RealSize:
    """One call: its large dimensions, and the small sizes and options of the others."""

    dimensions: tuple[Dimension, ...]
    others: Sizes = field(hash=False)
    options: tuple[tuple[str, object], ...] = ()
    family: Family = REAL_SIZES
    compiled: bool = True  # or eagerly alone, where compiling would cost too much
    dense: bool = False  # its fillers stay as they were drawn, so they count in every sum
    shape: Shape | None = None  # if a user asked for it
    timed: bool = False  # all calls of its benchmark must have tensors of one shape

    @property
    def label(self) -> str:
        return " × ".join(f"{each.size:,} {each.name}" for each in self.dimensions)

    def sizes(self, *, call: bool) -> Sizes:
        """Those of the call, or else those of the judged problem."""
        own = {each.key: each.size if call else each.judged for each in self.dimensions}
        return {**self.others, **own}

    def changed(self, options: Mapping[str, object], *, call: bool) -> dict[str, object]:
        sizes = self.sizes(call=call)
        own = {each.key: sizes[each.key] for each in self.dimensions if each.key in options}
        return {**options, **dict(self.options), **own}

    def whole(self, *keys: str) -> "RealSize":
        """With no fillers along these dimensions, or else along any."""
        each = (d.whole() if d.key in keys or not keys else d for d in self.dimensions)
        return replace(self, dimensions=tuple(each))

    def ladder(self) -> list["RealSize"]:
        """From the smallest that is worth a call, up to this one."""
        first, *others = self.dimensions
        if others or (shorter := first.shortened()) is None:
            return [self]
        return [*replace(self, dimensions=(shorter,)).ladder(), self]


def each_in_turn(recipe: Recipe, dims: Sequence[Dimension], *, ragged: bool) -> list[RealSize]:
    """Gives each the recipe's block, and a last one that is as short as the variant allows."""
    block = block_of(recipe)
    tail = recipe.alignment if ragged else block
    # One block of tokens is a variant of its own.
    others = {each.key: block for each in dims if each.usual} | {TOKENS.key: 2 * block}
    calls = [RealSize((replace(d, block=block, tail=tail),), others) for d in dims if d.usual]
    for experts in (each for each in dims if each.name == EXPERTS.name):
        # Every 32nd gets rows, the first and the last among them.
        sizes = others | {TOKENS.key: (experts.threshold // 32 + 1) * block}
        family = replace(REAL_SIZES, experts=(0, None, 32))
        calls.append(RealSize((experts,), sizes, family=family, compiled=False))
    return calls


def exactly(recipe: Recipe, dims: Sequence[Dimension], sizes: Sequence[int]) -> RealSize:
    """One call with these sizes for the first dimensions. Short ones are judged whole."""

    def sized(dimension: Dimension, size: int) -> Dimension:
        block = dimension.block or block_of(recipe) * bool(dimension.usual)
        if not block or size <= (_WHOLE_BLOCKS + 1) * block:
            return replace(dimension, threshold=size, tail=0, block=0)
        tail = size % block or block
        return replace(dimension, threshold=size - tail, tail=tail, block=block)

    return RealSize(tuple(map(sized, dims, sizes)), {})


def past_int32(calls: list[RealSize]) -> list[RealSize]:
    """The tokens together with each other dimension, so that their matrix has 2³¹ elements."""
    tokens, *others = (call for call in calls if call.dimensions[0].block)
    rows = replace(tokens.dimensions[0], threshold=_PAST_INT32[0])
    return [
        replace(tokens, dimensions=(rows, replace(other.dimensions[0], threshold=_PAST_INT32[1])))
        for other in others
    ]
