"""A kernel that quantises its own result, as a plain cast of values that it never stores.

Those values are computed again here, and the oracle's cast stands in for the kernel on probes.
"""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import ROW, TENSOR, variants
from quantcheck.harness.audit.fusions import Fusion, fusions
from quantcheck.harness.audit.layers import Visit, is_master
from quantcheck.harness.audit.products import FORMATS, Side, half_a_step, spread_over, unwatched
from quantcheck.harness.audit.quirks import Quirky
from quantcheck.harness.audit.scale_layouts import Scaling, as_floats, scalings
from quantcheck.harness.audit.tape import Tape
from quantcheck.harness.audit.writes import Layout, Writer
from quantcheck.harness.compat import pytree
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.rounding import round_nearest
from quantcheck.harness.results.records import Diagnosis
from quantcheck.harness.spec import formats
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, E5M2, FLOAT32, INT8, Format
from quantcheck.harness.spec.recipes import MX_RULES, Cast, ScaleRule

_AFTER_ATTENTION = "its input came quantised out of attention, whose cast is not judged"
_LEANS = Diagnosis(
    cause="rounding",
    operands=["input"],
    detail="its input's codes lean one way, as when they are truncated or their scale is off",
)
_CODED = {
    getattr(torch, each.torch_name): each
    for each in (INT8, E4M3, E5M2, formats.E4M3_FNUZ, formats.E5M2_FNUZ)
}
_DOUBT = 3 * half_a_step(BFLOAT16)  # of a sum, a norm and a product with its gain
_ROWS, _RUN, _TELLING = 16, 16, 64
_CLEARLY, _UNLIKE = 2.0, 1 / 2  # times as near as another, and a distance of unrelated values
_BIASED = 1 / 3  # of the codes, that lean one way. Truncating moves half, and a rounding a quarter


@dataclass(frozen=True)
class _Codes:
    """With a row for each token."""

    format: Format
    values: Tensor
    factors: Tensor  # that decode them, with a column for each block
    is_static: bool  # and so it may clip

    @functools.cached_property
    def decoded(self) -> Tensor:
        return (self._in_blocks(self.values) * self.factors[..., None]).flatten(1)

    def distance(self, wide: Tensor) -> float:
        clipped = (
            (self._scaled(wide) * self.factors[..., None]).flatten(1) if self.is_static else wide
        )
        shares = (clipped - self.decoded).norm(dim=1) / clipped.norm(dim=1)
        return float(shares.nanmean().nan_to_num(math.inf))

    def is_biased(self, wide: Tensor) -> bool:
        nearest = round_nearest(self._scaled(wide).flatten(1).double(), self.format).abs()
        leanings = (self.values.abs() - nearest).sign()[nearest + self.values.abs() > 0]
        return len(leanings) >= _TELLING and bool(leanings.mean().abs() > _BIASED)

    def _scaled(self, wide: Tensor) -> Tensor:
        top = self.format.max
        return (self._in_blocks(wide) / self.factors[..., None]).clamp(-top, top)

    def _in_blocks(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(len(matrix), self.factors.shape[1], -1)


@dataclass(frozen=True)
class _RealCall:
    values: Tensor
    results: Sequence[Tensor]


@dataclass(frozen=True)
class StandIn(Writer):
    notes: Sequence[str]
    fault: Diagnosis | None

    def shown(self, visit: Visit, dtype: torch.dtype) -> Visit:
        """Its values are in float32, whatever the product's `dtype` is."""
        fault = visit.fault or self.fault
        return replace(visit, result_dtype=dtype, notes=self.notes, fault=fault)


class _Found(NamedTuple):
    values: Tensor
    scaling: Scaling
    notes: Sequence[str] = ()
    fault: Diagnosis | None = None


class FusedCasts:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # Nothing else holds their values, which are needed as long as their codes are.
        self._real = weakref.WeakKeyDictionary[torch.UntypedStorage, _RealCall]()

    def unfuse(self, arguments: object, result: object) -> None:
        """Records a plain cast in the place of such a call. Any other stays as it is."""
        given, results = pytree.tensors_in(arguments), pytree.tensors_in(result)
        coded = [each for each in results if each.dtype in _CODED and type(each) is Tensor]
        codes = max(coded, key=Tensor.numel, default=None)
        if codes is None or codes.dim() < 2 or not codes.numel():
            return
        with unwatched():
            if not (found := self._found(codes, given, results)):
                return
            values, scaling = found.values.view(codes.shape), found.scaling
            args = (values, scaling.held) if scaling.is_static else (values,)
            written = [codes] if scaling.is_static else [codes, scaling.held]
            real = _RealCall(values, [each.clone() for each in written])
            self._real[codes.untyped_storage()] = real
            cast = _cast_of(real, scaling)
            again = functools.partial(
                _again, weakref.ref(real), cast, scaling.places, scaling.encodes
            )
        places, layouts = range(len(args) + len(written)), [*map(Layout.of, (*args, *written))]
        parts = places[: len(args)], places[len(args) :]
        function = StandIn(again, places, layouts, *parts, found.notes, found.fault)
        self._tape.record(function, "quantise_", args, {}, written)

    def _found(
        self, codes: Tensor, given: Sequence[Tensor], results: Sequence[Tensor]
    ) -> _Found | None:
        size, (tokens, width) = codes.numel(), (matrix := codes.flatten(0, -2)).shape
        wide = [each for each in given if each.dtype in FORMATS and is_master(each)]
        varying = [each for each in wide if self._tape.step_of(each).reach]
        if not (large := [each for each in varying if each.numel() in (size, 2 * size)]):
            return None
        vectors = [t for t in wide if t.numel() == width and all(t is not each for each in large)]
        small = [each for each in results if 2 * each.numel() <= size]
        ways = list(scalings(tokens, width, small, [each for each in wide if each.numel() == 1]))
        if not ways:
            return None
        may_only_cast = len(large) == 1 and large[0].numel() == size and not vectors
        # A residual is updated in place.
        large += [each for each in results if each.dtype in FORMATS and each.numel() == size]
        large += [each for each in varying if each.numel() == tokens]
        matrices = [each.detach().reshape(tokens, -1) for each in large]
        vectors = [each.detach().float().flatten() for each in vectors]
        known = [*fusions([each.shape[1] for each in matrices], width, vectors)]
        distance, way, fusion = _nearest(matrix, ways, known, matrices)
        if fusion and distance < _UNLIKE:
            plain = _nearest(matrix, ways, [_itself], matrices)[0] if may_only_cast else math.inf
            if not _CLEARLY * distance < plain:
                return None
            exact = fusion([each.float() for each in matrices])
            return _as_it_had(exact, matrix, way)
        is_attention = not vectors and sum(each.dim() > 2 for each in given) > 2
        if not is_attention or any(each.held is not ways[0].held for each in ways):
            return None
        # Nothing tells whether it holds the reciprocal, but most decode factors are below one.
        way = ways[0]._replace(encodes=ways[0].is_static and bool(ways[0].held > 1))
        return _Found(_codes(matrix, way).decoded, way, [_AFTER_ATTENTION])


def _itself(given: Sequence[Tensor]) -> Tensor:
    return given[0]


def _codes(matrix: Tensor, way: Scaling, rows: Tensor | slice = slice(None)) -> _Codes:
    return _Codes(_CODED[matrix.dtype], matrix[rows].float(), way.factors(rows), way.is_static)


def _nearest(
    codes: Tensor, ways: Sequence[Scaling], known: Sequence[Fusion], matrices: Sequence[Tensor]
) -> tuple[float, Scaling, Fusion | None]:
    """The quietest row shows a norm's epsilon, and the loudest ones show a clamp."""
    high, low = (each.nan_to_num(1.0) for each in matrices[0].aminmax(dim=1)[::-1])
    telling = torch.stack([(high - low).argmin(), high.argmax(), low.argmin()]).cpu()
    rows = torch.cat([spread_over(len(codes), _ROWS), telling])
    sample, readings = [t[rows].float() for t in matrices], [_codes(codes, w, rows) for w in ways]
    # Most fusions are ruled out whatever the scales are.
    run, values = math.gcd(_RUN, codes.shape[1]), readings[0].values
    angles = {
        fusion: _angle(values.view(-1, run), fusion(sample).reshape(-1, run)) for fusion in known
    }
    near = [each for each in known if angles[each] <= _CLEARLY * min(angles.values())]
    found = (
        (reading.distance(wide), way, fusion)
        for fusion, wide in ((each, each(sample)) for each in near)
        for reading, way in zip(readings, ways, strict=True)
    )
    return min(found, key=lambda each: each[0], default=(math.inf, ways[0], None))


def _angle(first: Tensor, second: Tensor) -> float:
    units = [each / each.norm(dim=1, keepdim=True) for each in (first, second)]
    return float((units[0] - units[1]).norm(dim=1).nanmean().nan_to_num(math.inf))


def _as_it_had(exact: Tensor, codes: Tensor, way: Scaling) -> _Found:
    """The kernel's own roundings decide its ties and its amax, but give its codes no bias."""
    rows = spread_over(len(codes), _ROWS)
    if _codes(codes, way, rows).is_biased(exact[rows]):
        return _Found(exact, way, fault=_LEANS)
    # A sum may cancel, so a small value is in doubt as a usual one is.
    doubt = exact.abs().clamp_(min=exact.abs().mean(dim=1, keepdim=True)).mul_(_DOUBT)
    return _Found((_codes(codes, way).decoded - exact).clamp_(-doubt, doubt).add_(exact), way)


def _cast_of(real: _RealCall, way: Scaling) -> Cast:
    side, codes = Side(real.values.flatten(0, -2)), real.results[0].flatten(0, -2)
    decoded = _codes(codes, way, side.rows).decoded.cpu()

    def distance(cast: Cast) -> float:
        return float((next(side.operand(cast).legal()).values - decoded).abs().nansum())

    return min(_casts(codes, way), key=distance)


def _casts(codes: Tensor, way: Scaling) -> Iterator[Cast]:
    (rows, blocks), (tokens, width), own = way.places.shape, codes.shape, _CODED[codes.dtype]
    block = TENSOR if rows < tokens else ROW if blocks == 1 else (1, width // blocks)
    fmt = next(each for each in _CODED.values() if each.name == own.name.removesuffix("fnuz"))
    rules = (ScaleRule.AMAX, *(() if fmt.is_integer else (ScaleRule.POWER_OF_TWO, *MX_RULES)))
    static = float(way.factors()) if way.is_static else None
    for kind in [Cast(fmt, ScaleRule.STATIC)] if static else [Cast(fmt, r, block) for r in rules]:
        for each in variants(kind, FORMATS.get(way.held.dtype, FLOAT32), fnuz=own.is_fnuz):
            if each.format is own and not isinstance(each, Quirky):
                yield replace(each, static_scale=static)


def _again(
    held: weakref.ref[_RealCall],
    cast: Cast,
    places: Tensor,
    encodes: bool,
    tensors: Sequence[Tensor],
) -> None:
    """Of its real input, it gives what the kernel gave."""
    x, written = tensors[0], tensors[2:] if cast.static_scale else tensors[1:]
    with unwatched():
        if (real := held()) and torch.allclose(x, real.values, 0, 0, equal_nan=True):
            for each, values in zip(written, real.results, strict=True):
                each.copy_(values)
            return
        form = next(Operand(x.flatten(0, -2).cpu(), cast).legal())
        written[0].copy_(form.codes.float().view(x.shape))
        for each in map(as_floats, written[1:]):
            factors = form.decode[: len(places), :: x.shape[-1] // places.shape[1]].float()
            scales = torch.ones(each.numel()).index_put(
                (places,), 1 / factors if encodes else factors
            )
            each.copy_(scales.view(each.shape))
