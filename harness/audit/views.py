"""Other ways to look at a layer's call, for a layer that does something around its GEMM."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit import state
from quantcheck.harness.audit.calls import bias_of, reference_of
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import Visit, is_coded
from quantcheck.harness.audit.products import half_a_step, unwatched
from quantcheck.harness.spec.formats import FLOAT32

_OF_THE_OUTPUTS = re.compile(r"(^|\.)(weight[._])?_?scales?$|bias")
_TOKENS = 64
_Change = Callable[[Tensor], Tensor]


class View(NamedTuple):
    key: str  # the same for all layers that are alike
    visit: Visit
    words: str = ""  # for the report, among the conventions


def views_of(context: Context, visit: Visit) -> Iterator[View]:
    """The likelier first."""
    yield from _narrowed(context, visit)
    yield View("", visit)
    yield from _smoothed(context, visit)


def decoding(view: View) -> View | None:
    """With the weight as it decodes itself, where rounding keeps the outputs from showing it."""
    visit, held = view.visit, view.visit.weight.held
    if held is None or not is_coded(held) or held.dim() != 2:
        return None
    try:
        with torch.no_grad():
            shown = visit.weight.as_matrix(held.dequantize())
    except Exception:  # not every subclass can
        return None
    if is_coded(shown) or shown.shape != (visit.output.shape[1], visit.input.shape[1]):
        return None
    return view._replace(visit=replace(visit, decoded_weight=shown))


def _narrowed(context: Context, visit: Visit) -> Iterator[View]:
    """A layer of a float32 model whose results, with or without the bias, have only 16 bits."""
    y, bias = visit.output.detach(), bias_of(context, visit)
    if y.dtype != torch.float32 or visit.result_dtype:
        return
    for added in (None, *([] if bias is None else [bias.detach().to(y)])):
        product = y if added is None else y - added
        doubt = 0.0 if added is None else 2 * half_a_step(FLOAT32) * (y.abs() + product.abs())
        for dtype in (torch.bfloat16, torch.float16):
            is_narrow = ((product - product.to(dtype)).abs() <= doubt).all()
            if is_narrow and (product.abs() > doubt / torch.finfo(dtype).eps * 16).any():
                yield from _working_in(visit if added is None else _without(visit, added), dtype)
                return


def _without(visit: Visit, bias: Tensor) -> Visit:
    return replace(
        visit,
        output=visit.output - bias,
        call=lambda rows: visit.call(rows) - bias,
        bias=None,
        adds_bias=False,
        is_the_modules=False,
    )


def in_dtype(visit: Visit, dtype: torch.dtype) -> Visit:
    def narrowed(matrix: Tensor) -> Tensor:
        return matrix.to(dtype)

    return replace(
        visit,
        input=visit.input.to(dtype),
        output=visit.output.to(dtype),
        call=lambda rows: visit.call(rows.to(visit.input.dtype)).to(dtype),
        weight=replace(visit.weight, changed=narrowed, gradient_changed=narrowed),
        is_the_modules=False,
    )


def _working_in(visit: Visit, dtype: torch.dtype) -> Iterator[View]:
    words, whole = f"works in {str(dtype).removeprefix('torch.')}", in_dtype(visit, dtype)
    yield View("narrow operands", whole, words)
    # Or it quantises in float32, and only its GEMM is narrow, or only its result.
    rounded = replace(
        visit,
        output=whole.output.float(),
        call=lambda rows: visit.call(rows).to(dtype).float(),
        result_dtype=dtype,
    )
    yield View("narrow GEMM", replace(rounded, bias_dtype=dtype), words)
    yield View("narrow result", rounded, words)


def _smoothed(context: Context, visit: Visit) -> Iterator[View]:
    """SmoothQuant and AWQ move a factor for each input feature from the input to the weight."""
    x, is_square = visit.input, visit.input.shape[1] == visit.output.shape[1]
    if visit.weight.oriented:  # a bare product, whose input has them already
        return
    for path, factors in state.vectors_in(visit.owner, x.shape[1]).items():
        if is_square and _OF_THE_OUTPUTS.search(path):
            continue
        # The dtype of the factors, and that of the result.
        dtypes = [(factors.dtype, x.dtype), (x.dtype, x.dtype), (factors.dtype, torch.float32)]
        for kinds in dict.fromkeys(dtypes[: 2 + (factors.dtype == torch.float32)]):
            for there, back in ((torch.mul, torch.div), (torch.div, torch.mul)):
                by = factors.to(x.device, kinds[0])
                changes = (functools.partial(_scaled, each, by, kinds[1]) for each in (there, back))
                key = f"{path} {there.__name__} {kinds}"
                yield View(
                    key, _scaling(context, visit, *changes), "a factor for each input feature"
                )


def _scaled(operation: Callable[..., Tensor], by: Tensor, dtype: torch.dtype, x: Tensor) -> Tensor:
    return operation(x, by).to(torch.promote_types(dtype, x.dtype))


def _scaling(context: Context, visit: Visit, there: _Change, back: _Change) -> Visit:
    x, weight = visit.input, replace(visit.weight, changed=back, gradient_changed=there)
    has_original = context.original and not context.original.lacks(visit)
    if not has_original and (master := reference_of(context, visit)) is not None:
        with unwatched():
            y, rows = visit.output[:_TOKENS].detach().float(), x[:_TOKENS]
            plain, scaled = (y - each.float() @ master.float().t() for each in (rows, there(rows)))
        if scaled.norm() < plain.norm():  # it holds the weight with the factors in it
            weight = visit.weight

    def given(rows: Tensor) -> Tensor:
        return back(rows).to(x.dtype)

    return replace(
        visit,
        input=there(x),
        call=lambda rows: visit.call(given(rows)),
        reachable=lambda rows: there(given(rows)),
        weight=weight,
        is_the_modules=False,
    )
