"""Comparing two calls' tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.oracle.verdict import norm
from harness.standalone.twin import Seen

_NOUNS = {"results": "{}", "gradients": "the gradient of {}", "state": "{} after the call"}


def beyond_tolerance(
    got: Seen, expected: Seen, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    """What differs, and how."""
    for what in got:
        try:
            torch.testing.assert_close(
                got[what], expected[what], equal_nan=True, rtol=rtol, atol=atol
            )
        except AssertionError as error:
            yield what, str(error)


def beyond_rounding(got: Seen, expected: Seen, legal: Sequence[Seen] = ()) -> Iterator[str]:
    """Each tensor may be off by one rounding, and by twice as much as any `legal` result is."""
    for what, tensors in expected.items():
        for name in dict.fromkeys([*tensors, *got[what]]):
            others = [other[what].get(name) for other in legal]
            if problem := _problem(got[what].get(name), tensors.get(name), others):
                yield f"{_NOUNS[what].format(name)} {problem}"


def _problem(got: Tensor | None, wanted: Tensor | None, legal: list[Tensor | None]) -> str | None:
    if got is None or wanted is None:
        # Autograd gives None or zeros for a gradient that does not flow.
        nonzero = any(tensor is not None and tensor.any() for tensor in (got, wanted))
        return f"is {'missing' if got is None else 'there, and should not be'}" if nonzero else None
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype} {list(got.shape)}, and not {wanted.dtype} {list(wanted.shape)}"
    alike = (got == wanted) | (got.isnan() & wanted.isnan()) | (got.isfinite() & wanted.isfinite())
    if wrong := int((~alike).sum()):
        return f"has {wrong} value(s) that are NaN or infinite, and not the same on both sides"
    size = norm(wanted.double())
    limit = size * _rounding(wanted.dtype)
    moves = [_distance(t, wanted) for t in legal if t is not None and t.shape == wanted.shape]
    limit += 2 * max(moves, default=0.0)
    if (distance := _distance(got, wanted)) <= limit:
        return None
    size = size or 1.0
    return (
        f"is off by {distance / size:.3g} of its norm, where rounding explains {limit / size:.3g}"
    )


def _rounding(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _distance(first: Tensor, second: Tensor) -> float:
    return norm(first.double() - second.double())
