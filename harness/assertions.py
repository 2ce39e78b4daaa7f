"""The `structure` check on any function, for a user's own tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from harness.spec.axes import MODES, SHAPES
from harness.subject import Rewrite


def assert_rewrites(
    rewrite: Rewrite,
    function: Callable[..., Any],
    *calls: Sequence[Any],
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Compile `function` with the pass and without it, and give both each tuple of arguments.

    Raises AssertionError unless the pass ran, matched as `rewrite` says, and left the results
    equal. Mark dynamic dimensions as usual: each compilation must match alike.
    """
    import torch

    from harness import compat
    from harness.execution import rewriting
    from harness.execution.compiled import Compiled

    if rewrite.matches is None:
        raise ValueError("assert_rewrites needs Rewrite(matches=...)")
    if not calls or not all(isinstance(args, tuple | list) for args in calls):
        raise TypeError("give one or more tuples of arguments, such as (x,)")
    on, off = (
        Compiled(function, MODES["default"], SHAPES["auto"], fullgraph=False, rewrite=given)
        for given in (rewrite, None)
    )
    found = []
    for index, args in enumerate(calls):
        # Each side gets its own arguments, which count as results: it may write to them.
        sides = [(side, compat.map_tensors(compat.copy_with_marks, args)) for side in (on, off)]
        got, expected = (compat.map_tensors(_comparable, (side(*own), own)) for side, own in sides)
        try:
            torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            found.append(
                f"expected equal results with the pass on and off, in call {index}: {error}"
            )
    for runs in on.pass_runs() or [[]]:
        found = [*rewriting.problems(rewrite, runs, rewrite.matches), *found]
    if found:
        raise AssertionError("\n".join(dict.fromkeys(found)))


def _comparable(tensor: Any) -> Any:
    """torch compares FP8 only bit for bit, and packed FP4 not at all."""
    import torch

    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
