"""Whether a changed program differs from its original by more than a legal form of that does.

No oracle is asked. The original shows how far its legal forms lie apart, when it is run again
with its inputs rounded in other ways.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.compat import pytree
from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.llama import Probed
from quantcheck.harness.spec.subject import Quantized, Scaled, Shifted

Results = dict[str, Tensor]  # of one call, as matrices

# Relative to a result: a few roundings to bfloat16, or to float32 where there is no product.
ROUNDED, EXACT = 2.0**-7, 2.0**-16
_BEYOND = 3.0  # times the distance of the original's own forms
_CANCELLED = 16.0
_SHORTEST_LINE = 32  # fewer values may all be small by chance
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class Known(NamedTuple):
    """One result of the original, and how far from it each measure may be."""

    values: Tensor
    limits: Mapping[str, Tensor]


def results_of(seen: Observation) -> Results:
    inputs, found = seen.inputs, Results()
    for name, result in seen.results.items():
        if name == OUTPUT:
            result = inputs.op.specified(inputs.setting, inputs.sample, result)
        if isinstance(result, Quantized | Scaled | Shifted):
            result = _decoded(result, inputs.setting.recipe.input.format)
        for index, tensor in enumerate(filter(Tensor.numel, pytree.tensors_in(result))):
            rows = torch.atleast_2d(tensor).flatten(0, -2).float()
            if isinstance(result, Probed):
                rows = rows.where(torch.arange(len(rows))[:, None] < _rows(seen, name), 0.0)
            found[f"{name}.{index}" if index else name] = rows
    return found


def _rows(seen: Observation, layer: str) -> int:
    """The spare rows after an expert's may hold anything."""
    op, setting, tokens = seen.inputs.op, seen.inputs.setting, seen.inputs.sample.args[0].numel()
    assert op.model is not None
    return sum(op.model.rows(op.options(setting), layer, tokens, seen.results))


def _decoded(result: Any, fmt: Any) -> Tensor:
    """Any scale is legal for a block of zeros, so only their products are compared."""
    data, scales = result[:2]
    if data.itemsize == 1 and fmt.bits == 4 and not fmt.is_integer:
        codes = data.view(torch.uint8).long()
        parts = [torch.tensor(_E2M1)[each] for each in (codes & 15, codes >> 4)]
    else:
        is_raw = data.dtype == torch.uint8 and fmt.bits == 8
        parts = [(data.view(getattr(torch, fmt.torch_name)) if is_raw else data).float()]
    if scales is not None:
        scales = scales.float().reshape(*scales.shape, *[1] * (data.dim() - scales.dim()))
        for axis, length in enumerate(data.shape):
            block = 1 << (-(-length // scales.shape[axis]) - 1).bit_length()
            scales = scales.index_select(axis, torch.arange(length) // block)
    return torch.cat([each if scales is None else each * scales for each in parts], dim=-1)


def known(original: Results, forms: Sequence[Results], floor: float) -> dict[str, Known]:
    found = {}
    for name, values in original.items():
        # What is not finite in some form is unspecified, or beyond the original's range.
        values = values.where(
            torch.stack([f[name] for f in (original, *forms)]).isfinite().all(0), torch.nan
        )
        sizes, limits = dict(_measures(values.double() * 2, values)), {}
        spreads = [dict(_measures(each[name], values)) for each in forms]
        for measure, size in sizes.items():
            spread = torch.stack([size * 0, *(each[measure] for each in spreads)]).amax(dim=0)
            # A code that flips in one line could as well have flipped in another.
            usual = (spread / size).nan_to_num(0.0, 0.0).max()
            # A faint line may be so by cancelling, which leaves the roundings of its terms.
            least = floor * size.clamp(min=size.median()).minimum(_CANCELLED * size)
            limits[measure] = least + _BEYOND * (usual * size + spread)
        found[name] = Known(values, limits)
    return found


def has_moved(results: Results, original: Mapping[str, Known]) -> bool:
    return any(
        name not in results or bool(((results[name] != values) & values.isfinite()).any())
        for name, (values, _) in original.items()
    )


def lost_nan(results: Results, original: Mapping[str, Known]) -> str | None:
    """How far a NaN among the inputs spreads is free, but it must not vanish."""
    had_one = (name for name, (values, _) in original.items() if values.isnan().any())
    lost = (name for name in had_one if name in results and results[name].isfinite().all())
    return next((f"its {name} has lost a NaN" for name in lost), None)


def difference(results: Results, original: Mapping[str, Known]) -> str | None:
    """In words. A result of another shape raises, as it would in any test."""
    for name, (values, limits) in original.items():
        if name not in results:
            return f"it has no {name}"
        if results[name].shape != values.shape:
            raise ValueError(f"its {name} has another shape")
        if (values.isfinite() & ~results[name].isfinite()).any():
            return f"its {name} is not finite"
        for measure, distance in _measures(results[name], values):
            if (distance > limits[measure]).any():
                return f"{measure} of its {name} is off"
    return None


def _measures(got: Tensor, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    error = (got.double() - values).where(values.isfinite(), 0.0)
    values = values.double().nan_to_num(0.0)
    yield "the whole", error.norm()
    yield "the gain", (error * values).sum().abs()
    for axis, line in enumerate(("a column", "a row")):
        if values.shape[axis] >= _SHORTEST_LINE:
            yield line, error.norm(dim=axis)
