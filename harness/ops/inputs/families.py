"""The families of inputs. They are new values for a graph that is already compiled, so cheap."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from quantcheck.harness.ops.inputs import patterns
from quantcheck.harness.ops.inputs.patterns import Canvas, Pattern
from quantcheck.harness.spec.formats import Format


@dataclass(frozen=True)
class Fill:
    pattern: Pattern
    gain: float

    def __call__(self, canvas: Canvas) -> Tensor:
        return self.pattern(canvas) * self.gain_in(canvas.dtype)

    def gain_in(self, dtype: Format) -> float:
        return self.gain if dtype.has_wide_range else min(max(self.gain, 2.0**-10), 2.0**4)


# The usual magnitudes are far from 1 and unlike, so that a lost or swapped scale shows.
_INPUT, _WEIGHT, _GRADIENT = 1.7, 0.04, 0.003


@dataclass(frozen=True)
class Family:
    name: str
    input: Fill = Fill(patterns.gaussian, _INPUT)
    weight: Fill = Fill(patterns.gaussian, _WEIGHT)
    grad_output: Fill = Fill(patterns.gaussian, _GRADIENT)
    bias: bool = True  # off where it would drown the small values that the family is about
    norm_weight: Fill = Fill(patterns.around_one, _INPUT)
    preactivation_shift: float = 0.0
    experts: tuple[int | None, ...] = (None,)  # those that get rows, as the arguments of a slice
    empty_caches: bool = False  # some of attention's queries see no key
    nonfinite: str | None = None  # the fill that holds a NaN or an infinity
    leaves_gaps: bool = False  # a kernel may skip part of a result, and leave what memory held
    needs_a_clamp: bool = False  # in the activation. Other curves are lost in rounding there
    needs_range: bool = False  # its results would overflow in float16

    @property
    def is_extreme(self) -> bool:
        """Floors and epsilons act on its values, and on none of the usual size."""
        fills = self.input, self.weight, self.grad_output
        return any(not 2.0**-20 < abs(fill.gain) < 2.0**20 for fill in fills)


def _all(name: str, pattern: Pattern) -> Family:
    return Family(name, Fill(pattern, _INPUT), Fill(pattern, _WEIGHT), Fill(pattern, _GRADIENT))


def _gains(name: str, *exponents: float) -> Family:
    x, weight, grad_output = (Fill(patterns.gaussian, 2.0**exponent) for exponent in exponents)
    return Family(name, x, weight, grad_output, norm_weight=Fill(patterns.around_one, x.gain))


def _poisoned(name: str, role: str, value: float, position: int) -> Family:
    fill = Fill(patterns.peak(value, position), getattr(GAUSSIAN, role).gain)
    return replace(GAUSSIAN, name=name, nonfinite=role, **{role: fill})  # type: ignore[arg-type]


def _revealing(name: str, pattern: Pattern, through: str = "weight") -> Family:
    """Between them, an identity in each of the three roles shows all six quantised copies."""
    fills = {
        role: Fill(patterns.identity if role == through else pattern, gain)
        for role, gain in (("input", 2.0), ("weight", 2.0**-4), ("grad_output", 2.0**-6))
    }
    return Family(name, fills["input"], fills["weight"], fills["grad_output"], bias=False)


def _at_the_bottom(name: str, role: str) -> Family:
    """The others are large, so that results and the products of two scales are normal numbers."""
    fills = {
        each: Fill(patterns.gaussian, 2.0**30.3) for each in ("input", "weight", "grad_output")
    }
    fills[role] = Fill(patterns.bottom, patterns.BOTTOM)
    return Family(name, fills["input"], fills["weight"], fills["grad_output"], bias=False)


GAUSSIAN = Family("gaussian")
UNLIKE_BLOCKS = _all("unlike_blocks", patterns.unlike_blocks)
_ZEROS = Fill(patterns.zeros, 1.0)
_PEAKS = (
    _all("negative_peak_first", patterns.peak(-23.0, 0)),
    _all("negative_peak_last", patterns.peak(-37.0, -1)),
    _all("positive_peak_last", patterns.peak(41.0, -1)),
)
_HOLES = _all("holes", patterns.holes)
_ZERO_INPUT = Family("zero_input", input=_ZEROS)
ZERO_WEIGHT = Family("zero_weight_and_gradient", weight=_ZEROS, grad_output=_ZEROS)
_SAME_SIGN = _all("same_sign", patterns.positive)
_FAR_APART = _revealing("far_apart_blocks", patterns.far_apart_blocks)
IDENTITY_GRADIENT = _revealing("identity_gradient", patterns.far_apart_blocks, "grad_output")
_SUBNORMALS = _revealing("subnormals", patterns.subnormals)
_TINY, _HUGE = _gains("tiny", -30.3, -8.6, -28.1), _gains("huge", 40.3, 12.6, 30.1)
_TINY_WEIGHT = _gains("tiny_weight", 3.3, -30.3, 4.1)
_NAN, _NAN_WEIGHT = (
    _poisoned("nan", "input", math.nan, 37),
    _poisoned("nan_weight", "weight", math.nan, 1005),
)
_NAN_GRADIENT = _poisoned("nan_gradient", "grad_output", math.nan, -701)
_BOTTOM, _BOTTOM_WEIGHT = (
    _at_the_bottom("bottom", "input"),
    _at_the_bottom("bottom_weight", "weight"),
)
_TOP = _gains("top", 100.3, 8.6, 4.1)
_PATCHY = functools.partial(patterns.patchwork, octaves=1)
# Another block's scale shows, and so does an amax that misses the first or the last tile.
REAL_SIZES = Family(
    "real_sizes",
    Fill(patterns.peak(-23.0, -1, _PATCHY), _INPUT),
    Fill(patterns.peak(19.0, 0, _PATCHY), _WEIGHT),
    Fill(patterns.peak(29.0, -1, _PATCHY), _GRADIENT),
)

_UNDER_THE_FLOOR = Fill(patterns.under_the_floor, 1.0)
FLOORS = Family("floors", _UNDER_THE_FLOOR, _UNDER_THE_FLOOR, _UNDER_THE_FLOOR, bias=False)

COMMON = (
    GAUSSIAN,
    UNLIKE_BLOCKS,
    _FAR_APART,
    _revealing("ties", patterns.ties),
    _SUBNORMALS,
    *_PEAKS,
    _HOLES,
    _ZERO_INPUT,
    _TINY,
    _HUGE,
    _gains("vanishing", -44.4, 3.3, -6.2),  # below torchao's floor
    _NAN,
)
FOR_GEMMS = (
    _NAN_WEIGHT,
    _NAN_GRADIENT,
    ZERO_WEIGHT,
    _TINY_WEIGHT,
    _SAME_SIGN,
    _revealing("identity_input", patterns.far_apart_blocks, through="input"),
    IDENTITY_GRADIENT,
    _BOTTOM,
    _BOTTOM_WEIGHT,
    _at_the_bottom("bottom_gradient", "grad_output"),
    _TOP,
)
# For operands that are quantised already: `input` fills the first, and `weight` the second.
FOR_KERNELS = (
    GAUSSIAN,
    UNLIKE_BLOCKS,
    _FAR_APART,
    _SUBNORMALS,
    _HOLES,
    _TINY,
    _HUGE,
    _NAN,
    _NAN_WEIGHT,
    _SAME_SIGN,
    _BOTTOM,
    _BOTTOM_WEIGHT,
    _TOP,
)
FOR_QUANTISERS = (
    _poisoned("infinity", "input", -math.inf, 37),
    _BOTTOM,
    Family("top", Fill(patterns.bounded, 2.0**126.5)),
)
FOR_EXPERTS = (
    Family("even_experts_empty", experts=(1, None, 2), leaves_gaps=True),
    Family("odd_experts_empty", experts=(0, None, 2), leaves_gaps=True),
    Family("last_expert_takes_all", experts=(-1, None)),
)

# The faint rows and columns are the same on every seed, so that a fault in them is confirmed.
_FAINT = Family(
    "faint_blocks",
    input=Fill(patterns.faint_rows, 2.0),
    weight=Fill(patterns.wrapped_identity, 2.0**-2),
    grad_output=Fill(patterns.faint_blocks, 2.0**-4),
    bias=False,
    norm_weight=Fill(patterns.faint_blocks, 2.0),
)
_EVEN, _DIM, _ALONE = (1.0, 1.0), (2.0**-20, 1.0), (1.0, 0.0)
# Between them, they show each copy that `faint_blocks` does not, in every layer.
_FAINT_ALONG_SUMS = (
    Family(
        "faint_weight_columns",
        input=Fill(patterns.banded(_ALONE, _EVEN), _INPUT),
        weight=Fill(patterns.banded(_ALONE, _DIM), 2.0**-2.3),
        grad_output=Fill(patterns.banded(_DIM, _EVEN), 2.0**-4.3),
        bias=False,
        norm_weight=Fill(patterns.banded(_EVEN, _ALONE, of=patterns.around_one), _INPUT),
    ),
    Family(
        "faint_weight_rows",
        input=Fill(patterns.banded((2.0**-28, 1.0), _EVEN), _INPUT),
        weight=Fill(patterns.banded(_DIM, _ALONE), 2.0**-4.3),
        grad_output=Fill(patterns.banded(_ALONE, _ALONE), 2.0**-4.3),
        bias=False,
    ),
)
_NEAR_EPS = Family("variance_near_eps", input=Fill(patterns.gaussian, 2.0**-8.4))
FOR_CHAINS = (
    GAUSSIAN,
    UNLIKE_BLOCKS,
    _FAINT,
    replace(_FAINT, name="identity_gradient", grad_output=Fill(patterns.identity, 2.0**-4)),
    _PEAKS[0],
    _PEAKS[-1],
    _HOLES,
    _ZERO_INPUT,
    ZERO_WEIGHT,
    _SAME_SIGN,
    _NEAR_EPS,
    replace(_gains("tiny", -9.3, -8.6, -18.1), input=GAUSSIAN.input),
    _gains("huge", 3.3, -1.6, 30.1),
    # The cube that a gated square makes of these is still a normal number.
    replace(
        _gains("vanishing", -44.4, 3.3, 4.1), input=GAUSSIAN.input, bias=False, needs_range=True
    ),
    Family("vanishing_gradient", grad_output=Fill(patterns.gaussian, 2.0**-47.2)),
    _NAN,
    _NAN_GRADIENT,
    *_FAINT_ALONG_SUMS,
)
# The forms of GELU differ by a tenth in the first. The second lies below a clamp's limit.
_TAILS = {
    -3.0: Family("negative_tail", bias=False),
    -10.0: Family("far_negative_tail", bias=False, needs_a_clamp=True),
}
FOR_ACTIVATIONS = (
    Family("saturating", weight=Fill(patterns.gaussian, 0.25)),
    *(
        replace(family, weight=Fill(patterns.gaussian, 0.015), preactivation_shift=centre)
        for centre, family in _TAILS.items()
    ),
    Family("huge_weight", weight=Fill(patterns.gaussian, 2.0**13.3), needs_range=True),
)


def _tails_without_a_bias(gain: float) -> list[Family]:
    weight = Fill(patterns.wrapped_identity, gain)
    return [
        replace(family, input=Fill(patterns.near_one, centre), weight=weight)
        for centre, family in _TAILS.items()
    ]


FOR_MIXTURES = (
    GAUSSIAN,
    UNLIKE_BLOCKS,
    _FAINT,
    _PEAKS[0],
    _PEAKS[-1],
    _HOLES,
    _ZERO_INPUT,
    _SAME_SIGN,
    _gains("tiny", -9.3, -4.6, 0),
    _gains("vanishing", -18.4, -4.6, 0),  # after the activation, below torchao's floor
    _gains("large_weight", -9.3, 5.4, 0),  # whose E8M0 scales have their top bit set
    _NAN,
    FOR_ACTIVATIONS[0],
    *_tails_without_a_bias(1.6),  # the first expert's weights are smaller by that much
    *FOR_EXPERTS,
)
# For a declared op, which leaves out those that take its maths out of range.
FOR_ANY_MATHS = (
    *COMMON,
    _FAINT,
    _SAME_SIGN,
    _NEAR_EPS,
    Family("saturating", input=Fill(patterns.gaussian, 7.3)),
    *_tails_without_a_bias(1.0),
    _TINY_WEIGHT,
)


def _attending(name: str, query: Fill, key: Pattern = patterns.gaussian, **rest: Any) -> Family:
    """`input` fills the queries, `weight` the keys and `grad_output` the values."""
    value = Fill(rest.pop("value", patterns.gaussian), _WEIGHT)
    return Family(name, query, Fill(key, 1.3), value, **rest)


def _beyond_float16(name: str, exponent: float) -> Family:
    """The keys and values lie on one side of its range, and the queries on the other."""
    far = Fill(patterns.gaussian, 2.0**exponent)
    return Family(name, Fill(patterns.gaussian, _INPUT / far.gain), far, far)


_QUERY = Fill(patterns.gaussian, _INPUT)
FOR_ATTENTION = (
    _attending("gaussian", _QUERY),
    _attending("unlike_blocks", _QUERY, value=patterns.unlike_blocks),
    # Their exponentials overflow, or all vanish, unless the largest score is taken off.
    _attending("huge_scores", Fill(patterns.gaussian, 16.0), patterns.unlike_blocks),
    _attending("negative_scores", Fill(patterns.around_one, -16.0), patterns.around_one),
    _attending("rising_scores", Fill(patterns.around_one, 1.0), patterns.rising_rows),
    # ±16,000, through which a mask of -10,000 leaks.
    _attending("scores_beyond_a_mask", Fill(patterns.ones, 1536.0), patterns.last_row_apart),
    # Every key weighs the same, so one too many or too few shows.
    _attending("equal_scores", _ZEROS),
    _attending("same_sign", Fill(patterns.gaussian, 0.3), value=patterns.positive),
    _beyond_float16("tiny", -26.3),
    _beyond_float16("huge", 30.3),  # where even the largest query is zero in float16
    _attending("sequences_without_queries", _QUERY, experts=(1, None, 2), leaves_gaps=True),
    _attending("empty_caches", _QUERY, empty_caches=True, leaves_gaps=True),
)
FOR_PAGES = (
    *(family for family in FOR_ATTENTION if not family.empty_caches),
    Family("ties", _QUERY, Fill(patterns.ties, 1.0), Fill(patterns.ties, 2.0**-5)),
    _attending("holes", _QUERY, patterns.holes, value=patterns.holes),
)

# Training steps whose magnitudes rise and then fall, so that no stale weight or scale can pass.
STEPS = (
    _gains("step_1", 0.2, -4.6, -8.3),
    _gains("step_2", 1.9, -3.1, -6.7),
    _gains("step_3", -0.7, -5.4, -9.6),
    _gains("step_4", 0.6, -4.0, -7.5),
    _gains("step_5", -1.4, -6.2, -10.2),
)
