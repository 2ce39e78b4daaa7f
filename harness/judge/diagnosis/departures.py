"""The conventions that libraries choose on purpose, as changes to an operand's keys."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.operand_keys import FORMATS, keys_of, whole_range
from quantcheck.harness.spec.recipes import GIVEN_RULES, MX_RULES, Cast, Recipe, ScaleRule
from quantcheck.harness.spec.user_recipes import Operand, redeclared

_DECADES = tuple(float(f"1e-{digits}") for digits in range(2, 13))
_EPSILONS = (2.0**-23, 2.0**-10, 2.0**-7)  # of float32, float16 and bfloat16
_SCALE_FLOORS = (*_DECADES, *_EPSILONS, 1 / (448 * 512))  # the last is vLLM's
_BLOCK_SCALE_FLOORS = (2.0**-9, 2.0**-6)  # E4M3's smallest value, and its smallest normal one
_EXTENTS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Departure:
    cause: str
    keys: Mapping[str, object] = field(hash=False)  # None takes a key away
    roles: tuple[str, ...] = ()

    @property
    def is_a_floor(self) -> bool:
        return any(key.endswith("_floor") and value for key, value in self.keys.items())

    @property
    def words(self) -> str:
        keys = (f"no {key}" if v is None else f"{key}={v!r}" for key, v in self.keys.items())
        return f"{', '.join(keys)} for {' and '.join(self.roles)}"


NAN_UNSPECIFIED = Departure("nan", {"nan": "unspecified"})


def slight_departures_from(cast: Cast) -> Iterator[Departure]:
    """They move too few values, or have too many legal forms, for a cheap measure to show them."""
    yield Departure("scale_precision", {"scale_dtype": "input"})
    if cast.format.is_integer:
        yield Departure("scale_rule", {"range": whole_range(cast.format)})


def departures_from(cast: Cast) -> Iterator[Departure]:
    """The commoner first, since some give the same values. Not all of them suit the cast."""
    for floor in (*_DECADES, *_EPSILONS):
        yield Departure("amax", {"amax_floor": floor})
    for floor in _BLOCK_SCALE_FLOORS if cast.rule.two_level else _SCALE_FLOORS:
        yield Departure("amax", {"scale_floor": floor})
    yield from (Departure("amax", {key: None}) for key in ("amax_floor", "scale_floor"))
    for keys in (["amax_to"], ["amax_to", "range"], ["zero_point", "range"]):
        yield Departure("scale_rule", dict.fromkeys(keys))
    for dtype in ("input", "bfloat16", "float16", "float32"):
        yield Departure("scale_precision", {"scale_dtype": dtype})
    yield from (Departure("rounding", {"ties": way}) for way in ("away", "even"))
    yield from _of_the_scale(cast)
    for name, fmt in FORMATS.items():
        if fmt.bits == cast.format.bits:
            yield Departure("format", {"format": name})
    for block in ("tensor", "row", *((rows, n) for n in _EXTENTS for rows in (1, n))):
        yield Departure("granularity", {"block": block})


def _of_the_scale(cast: Cast) -> Iterator[Departure]:
    if cast.rule in GIVEN_RULES:
        return
    for rule in ScaleRule:
        # A rule with float32 scales goes before one that gives the same values in E8M0.
        is_kin = rule.two_level == cast.rule.two_level and rule not in GIVEN_RULES
        if is_kin and (rule is not ScaleRule.POWER_OF_TWO or cast.rule not in MX_RULES):
            yield Departure("scale_rule", {"scale": rule.value})
    yield Departure("scale_rule", {"scale": ScaleRule.MX_EVEN.value, "amax_bits": 1})
    top = int(cast.format.max)
    if not cast.format.is_integer:
        yield from (Departure("scale_rule", {"amax_to": n}) for n in (top / 2, 240.0, 448.0))
        return
    whole = whole_range(cast.format)
    yield from (Departure("scale_rule", {"range": whole, "amax_to": top + n}) for n in (0.5, 1))
    yield Departure("scale_rule", {"zero_point": True})


def with_other_floors(departures: Sequence[Departure]) -> Iterator[tuple[Departure, ...]]:
    """Those, and then with each usual value for all of their floors."""
    yield tuple(departures)
    for key, floor in itertools.product(("amax_floor", "scale_floor"), _SCALE_FLOORS):
        yield tuple(replace(d, keys={key: floor}) if d.is_a_floor else d for d in departures)


def departing(recipe: Recipe, departures: Sequence[Departure]) -> Recipe | None:
    """None where that cannot be declared."""
    operands: dict[str, Operand] = {}
    for role, cast in recipe.casts.items():
        if isinstance(keys := keys_of(cast), dict):
            for departure in departures:
                keys |= departure.keys if role in departure.roles else {}
            operands[role] = {key: value for key, value in keys.items() if value is not None}
    try:
        return redeclared(recipe, operands)
    except UsageError:
        return None
