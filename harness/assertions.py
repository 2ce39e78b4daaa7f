"""The `structure` check on any function, for a user's own tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from harness.subject import Rewrite


def assert_rewrites(
    rewrite: Rewrite,
    function: Callable[..., Any],
    *calls: Sequence[Any],
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Compile `function` with the pass and without it, and give both each tuple of arguments.

    Raises AssertionError unless the pass ran, matched as `rewrite` says, and changed no result,
    gradient, argument or module state. Mark dynamic dimensions as usual: each compilation must
    match alike.
    """
    if not isinstance(rewrite, Rewrite) or rewrite.matches is None:
        raise TypeError("the first argument must be a Rewrite(run, matches=...)")
    if not calls or not all(isinstance(args, tuple | list) for args in calls):
        raise TypeError("give one or more tuples of arguments, such as (x,)")
    from harness.execution.side_by_side import rewrite_problems  # which imports torch

    if problems := rewrite_problems(rewrite, function, calls, rtol=rtol, atol=atol):
        raise AssertionError("\n".join(problems))
