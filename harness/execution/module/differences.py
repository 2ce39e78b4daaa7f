"""Comparing two calls' tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantcheck.harness.execution.module.snapshots import Seen, Value
from quantcheck.harness.oracle.verdict import norm

_NOUNS = {
    "results": "{}",
    "gradients": "the gradient of {}",
    **dict.fromkeys(("state", "caches"), "{} after the call"),
}


def beyond_tolerance(
    got: Seen, expected: Seen, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    """What differs, and how."""
    for what, name, value, wanted in _pairs(got, expected):
        if isinstance(value, Tensor) and isinstance(wanted, Tensor):
            try:
                torch.testing.assert_close(value, wanted, equal_nan=True, rtol=rtol, atol=atol)
            except AssertionError as error:
                yield what, f"{_NOUNS[what].format(name)}: {error}"
        elif problem := _mismatch(what, value, wanted):
            yield what, f"{_NOUNS[what].format(name)} {problem}"


def beyond_rounding(got: Seen, expected: Seen, legal: Sequence[Seen] = ()) -> Iterator[str]:
    """Each tensor may be off by one rounding, and by twice as much as any `legal` result is."""
    for what, name, value, wanted in _pairs(got, expected):
        if isinstance(value, Tensor) and isinstance(wanted, Tensor):
            others = [t for other in legal if isinstance(t := _read(other, what, name), Tensor)]
            problem = _problem(value, wanted, others)
        else:
            problem = _mismatch(what, value, wanted)
        if problem:
            yield f"{_NOUNS[what].format(name)} {problem}"


def _pairs(got: Seen, expected: Seen) -> Iterator[tuple[str, str, Value, Value]]:
    for what, values in expected.items():
        for name in dict.fromkeys([*values, *got[what]]):
            if what == "caches" and not (name in values and name in got[what]):
                continue  # either side may do without one
            yield what, name, _read(got, what, name), _read(expected, what, name)


def _read(seen: Seen, what: str, name: str) -> Value:
    value = seen[what].get(name)
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value


def _mismatch(what: str, got: Value, wanted: Value) -> str | None:
    """Of two values that are not both tensors."""
    if got is not None and wanted is not None:
        got, wanted = ("a tensor" if isinstance(each, Tensor) else each for each in (got, wanted))
        return None if got == wanted else f"is {got}, and not {wanted}"
    # Autograd gives None or zeros for a gradient that does not flow.
    if what == "gradients" and not any(isinstance(t, Tensor) and t.any() for t in (got, wanted)):
        return None
    return f"is {'missing' if got is None else 'there, and should not be'}"


def _problem(got: Tensor, wanted: Tensor, legal: list[Tensor]) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype} {list(got.shape)}, and not {wanted.dtype} {list(wanted.shape)}"
    alike = (got == wanted) | (got.isnan() & wanted.isnan()) | (got.isfinite() & wanted.isfinite())
    if wrong := int((~alike).sum()):
        return f"has {wrong} value(s) that are NaN or infinite, and not the same on both sides"
    size = norm(wanted.double())
    limit = size * _rounding(wanted.dtype)
    moves = [_distance(t, wanted) for t in legal if t.shape == wanted.shape]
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
    if first.dtype == second.dtype == torch.int64:  # which float64 would round
        return norm((first - second).double())
    return norm(first.double() - second.double())
