"""A kernel that quantises its own result, as a plain cast of values that it never stores.

Those values are computed again here, and the oracle's cast stands in for the kernel on probes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import ROW, TENSOR, variants
from quantcheck.harness.audit.fusions import Fusion, fusions
from quantcheck.harness.audit.products import FORMATS, Side, half_a_step, spread_over, unwatched
from quantcheck.harness.audit.quirks import Quirky
from quantcheck.harness.audit.tape import Tape
from quantcheck.harness.audit.writes import Layout, Write, Writer
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.spec import formats
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, E5M2, FLOAT32, INT8, Format
from quantcheck.harness.spec.recipes import MX_RULES, Cast, ScaleRule

OF_UNKNOWN_VALUES = "quantise_unknown_"  # the name of a step whose input is only its codes, decoded

_CODED = {
    getattr(torch, each.torch_name): each
    for each in (INT8, E4M3, E5M2, formats.E4M3_FNUZ, formats.E5M2_FNUZ)
}
_DOUBT = 3 * half_a_step(BFLOAT16)  # of a sum, a norm and a product with its gain
_ROWS = 16
_STEPS = 2  # by which a faulty rounding, and a gain that is fitted to it, may move a code


@dataclass(frozen=True)
class _Codes:
    """With a row for each token."""

    format: Format
    values: Tensor
    scales: Tensor  # the decode factors, with one column for each block
    static: Tensor | None = None  # the argument that gives them

    def of(self, rows: Tensor) -> "_Codes":
        scales = self.scales[rows] if len(self.scales) > 1 else self.scales
        return replace(self, values=self.values[rows], scales=scales)

    @functools.cached_property
    def decoded(self) -> Tensor:
        return (self._in_blocks(self.values) * self.scales[..., None]).flatten(1)

    def may_be_of(self, wide: Tensor) -> bool:
        """With whatever scales, and however it was rounded."""
        is_inside = self.values.abs() < self.format.max
        codes, blocks = (self._in_blocks(each * is_inside) for each in (self.values, wide))
        gains = (codes * blocks).sum(dim=2) / blocks.square().sum(dim=2)
        fitted = (blocks * gains.nan_to_num(0.0)[..., None]).flatten(1)
        allowed = _STEPS * spacing(fitted.double(), self.format) + _doubt(fitted)
        return bool(((codes.flatten(1) - fitted).abs() <= allowed).all())

    def distance(self, wide: Tensor) -> float:
        top = self.format.max * self.scales[..., None].abs()
        off = self._in_blocks(wide).clamp(-top, top).flatten(1) - self.decoded
        return float((off.norm(dim=1) / wide.norm(dim=1)).nan_to_num(0.0, 0.0).mean())

    def _in_blocks(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(len(matrix), self.scales.shape[1], -1)


def unfused(tape: Tape, given: Sequence[Tensor], results: Sequence[Tensor]) -> Write | None:
    """None for a call that gives no codes, or that may do nothing but quantise."""
    coded = [each for each in results if each.dtype in _CODED and type(each) is Tensor]
    if len(coded) != 1 or (codes := coded[0]).dim() < 2 or not codes.numel():
        return None
    size, wide = codes.numel(), [each for each in given if each.dtype in FORMATS]
    large = [t for t in wide if t.numel() in (size, 2 * size) and tape.step_of(t).reach]
    scales = [each for each in results if 2 * each.numel() <= size]
    if not large or len(scales) > 1 or (scales and size % max(scales[0].numel(), 1)):
        return None
    width = codes.shape[-1]
    own = [each for each in wide if not tape.step_of(each).reach]
    vectors = [each for each in own if each.numel() == width]
    is_doubled = large[0].numel() > size and large[0].shape[-1] == 2 * width
    is_fused = len(large) > 1 or bool(vectors) or (is_doubled and codes.is_floating_point())
    # A residual is updated in place.
    large += [each for each in results if each.dtype in FORMATS and each.numel() == size]
    with unwatched():
        readings = list(_readings(codes, scales, [each for each in wide if each.numel() == 1]))
        matrices = [each.detach().reshape(size // width, -1) for each in large]
        known = [*fusions([m.shape[1] for m in matrices], width, _flat(vectors))]
        is_plain = not is_fused and large[0].numel() == size
        if nearest := _nearest(readings, [_itself] * is_plain + known, matrices):
            reading, fusion = nearest
            if fusion is _itself:
                return None
            exact = fusion([each.float() for each in matrices])
            # The kernel's own roundings decide its ties, and its amax.
            values = exact + (reading.decoded - exact).clamp(-(doubt := _doubt(exact)), doubt)
        elif is_fused and len({id(each.static) for each in readings}) == 1:
            values = (reading := readings[0]).decoded
        else:
            return None
        args = [values.view(codes.shape), *([] if reading.static is None else [reading.static])]
        function = _cast(reading, args, [codes, *scales])
    return Write(function, "quantise_" if nearest else OF_UNKNOWN_VALUES, args, [codes, *scales])


def _itself(given: Sequence[Tensor]) -> Tensor:
    return given[0]


def _flat(vectors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().float().flatten() for each in vectors]


def _doubt(values: Tensor) -> Tensor:
    """A sum may cancel, so a small value is in doubt as a usual one is."""
    return _DOUBT * values.abs().maximum(values.abs().mean(dim=1, keepdim=True))


def _readings(codes: Tensor, scales: Sequence[Tensor], numbers: list[Tensor]) -> Iterator[_Codes]:
    fmt, values = _CODED[codes.dtype], codes.flatten(0, -2).float()
    for each in map(_as_floats, scales):
        if each.is_floating_point() and (each.numel() == 1 or each.numel() % len(values) == 0):
            yield _Codes(fmt, values, _by_rows(each, len(values)).float())
    for each in () if scales else numbers:
        scale = each.detach().float().view(1, 1)
        # It may be a divisor or a factor. Most decode factors are below one.
        yield from (_Codes(fmt, values, s, each) for s in sorted((scale, 1 / scale), key=float))


def _as_floats(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales.detach()


def _by_rows(scales: Tensor, tokens: int) -> Tensor:
    has_columns = scales.dim() == 2 and scales.shape[1] == tokens != len(scales)
    return (scales.t() if has_columns else scales).reshape(min(tokens, scales.numel()), -1)


def _nearest(
    readings: Sequence[_Codes], known: Sequence[Fusion], matrices: Sequence[Tensor]
) -> tuple[_Codes, Fusion] | None:
    if not readings:
        return None
    quietest = matrices[0].abs().amax(dim=1).argmin().cpu()  # which shows a norm's epsilon
    rows = torch.cat([spread_over(len(matrices[0]), _ROWS), quietest[None]])
    sample, codes = [each[rows].float() for each in matrices], [r.of(rows) for r in readings]
    distances = [
        (each.distance(wide), place, fusion)
        for fusion in known
        if codes[0].may_be_of(wide := fusion(sample))
        for place, each in enumerate(codes)
    ]
    found = min(distances, key=lambda each: each[0], default=None)
    return found and (readings[found[1]], found[2])


def _cast(codes: _Codes, args: Sequence[Tensor], results: Sequence[Tensor]) -> Writer:
    """Of its real input, it gives what the kernel gave."""
    real, side = [each.clone() for each in results], Side(args[0].flatten(0, -2))
    decoded, blocks = codes.decoded[side.rows].cpu(), codes.scales.shape[1]
    cast = min(
        _casts(codes, FORMATS.get(results[-1].dtype, FLOAT32)),
        key=lambda each: float(torch.dist(next(side.operand(each).legal()).values, decoded)),
    )

    def again(tensors: Sequence[Tensor]) -> None:
        with unwatched():
            x, written = tensors[0].reshape(side.matrix.shape), tensors[len(args) :]
            if torch.allclose(x, side.matrix, 0, 0, equal_nan=True):
                for each, values in zip(written, real, strict=True):
                    each.copy_(values)
                return
            form = next(Operand(x.cpu(), cast).legal())
            written[0].copy_(form.codes.float().view(written[0].shape))
            for each in map(_as_floats, written[1:]):
                scales = form.decode[: each.numel(), :: x.shape[1] // blocks].float().flatten()
                places = _by_rows(torch.arange(each.numel()).view(each.shape), len(x))
                each.copy_(scales[places.flatten().argsort()].view(each.shape))

    places = range(len(args) + len(results))
    layouts = [Layout.of(each) for each in (*args, *results)]
    return Writer(again, places, layouts, places[: len(args)], places[len(args) :])


def _casts(codes: _Codes, scale_dtype: Format) -> Iterator[Cast]:
    (rows, blocks), (tokens, width) = codes.scales.shape, codes.values.shape
    block = TENSOR if rows < tokens else ROW if blocks == 1 else (1, width // blocks)
    fmt = next(f for f in _CODED.values() if f.name == codes.format.name.removesuffix("fnuz"))
    rules = (ScaleRule.AMAX, *(() if fmt.is_integer else (ScaleRule.POWER_OF_TWO, *MX_RULES)))
    static = None if codes.static is None else float(codes.scales)
    kinds = [Cast(fmt, ScaleRule.STATIC)] if static else [Cast(fmt, r, block) for r in rules]
    for kind in kinds:
        for each in variants(kind, scale_dtype, fnuz=codes.format.is_fnuz):
            if each.format is codes.format and not isinstance(each, Quirky):
                yield replace(each, static_scale=static)
