"""The public assertions. Each imports torch only when it is called.

A call is a tuple of positional arguments, a dictionary of keyword arguments, or a `Call` with both.
The function and the arguments are left as they were. Each assertion resets the compiler.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from quantcheck.harness.api.selection import Selection
from quantcheck.harness.execution.module.calls import Arguments, as_calls
from quantcheck.harness.results.records import Outcome, Request
from quantcheck.harness.spec.axes import DYNAMO_MODES, MODES, Cell, Mode
from quantcheck.harness.spec.errors import unknown
from quantcheck.harness.spec.subject import Rewrite, Subject

_Source = Subject | str | os.PathLike[str]


def assert_conforms(subject: _Source, **selection: Unpack[Selection]) -> None:
    """Judge the selected cells as `quantcheck run` would, each in a process of its own.

    Raises AssertionError if a cell is not as expected, if every cell was skipped, or if none
    was judged at a `shape`.

    Args:
        subject: A `Subject`, or anything that `--subject` takes.
        **selection: `op`, `recipe`, `mode`, `shapes`, `fallback`, `variant`, `tier`, `expect`,
            `target`, `seed` and `shape`, as the flags of `quantcheck run`. A list repeats a flag.

    Examples:
        ```python
        quantcheck.assert_conforms("mylib_subject.py", mode="eager", shapes="dynamic")
        ```
    """
    __tracebackhide__ = True
    from quantcheck.harness.api.conformance import Matrix, check_the_caller
    from quantcheck.harness.report.messages import explain
    from quantcheck.harness.runner.plan.subjects import loading

    if loading.get():
        return
    check_the_caller()
    matrix = Matrix(subject, selection)
    rows = list(map(matrix.judge, matrix.cells))
    if all(row.outcome is Outcome.SKIPPED for row in rows):
        _raise_any(f"nothing was checked: {row.reason}" for row in rows)
    _raise_any(
        "\n".join([f"{row.outcome}: {row.cell.id}", *explain(row)])
        for row in rows
        if not row.outcome.expected
    )
    _raise_any(matrix.shapes_left_out(rows))


def collect(subject: _Source, **selection: Unpack[Selection]) -> Callable[..., None]:
    """Make a pytest test with one item for each selected cell, and with its skips and xfails.

    Args:
        subject: A `Subject`, or anything that `--subject` takes.
        **selection: `op`, `recipe`, `mode`, `shapes`, `fallback`, `variant`, `tier`, `expect`,
            `target`, `seed` and `shape`, as the flags of `quantcheck run`. A list repeats a flag.

    Examples:
        ```python
        test_matrix = quantcheck.collect("mylib_subject.py", op="linear")
        ```
    """
    import pytest

    from quantcheck.harness.api.conformance import Matrix
    from quantcheck.harness.runner.plan.subjects import loading
    from quantcheck.harness.runner.plugin import tell_pytest

    if loading.get():
        return lambda: None
    matrix = Matrix(subject, selection)

    @pytest.mark.parametrize("cell", matrix.cells, ids=[cell.id for cell in matrix.cells])
    def test(cell: Cell) -> None:
        tell_pytest(row := matrix.judge(cell))
        for words in matrix.shapes_left_out([row]):
            warnings.warn(words, stacklevel=1)

    return test


def replay(
    subject: _Source,
    cell: str,
    calls: Sequence[Mapping[str, Any]] = (),
    *,
    seed: int = 0,
    target: Sequence[str] = (),
    shape: Sequence[str] = (),
    ranks: int = 2,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Build the subject for one cell, and make the calls that `quantcheck repro` saved.

    A script's first replay runs in the calling process, where a debugger can follow it. A later
    one, or one in a pytest test, gets a process of its own unless pdb is tracing it.

    Args:
        subject: A `Subject`, or anything that `--subject` takes.
        cell: The cell's id.
        calls: The contents of `inputs.pt`. Without them, the whole cell runs with no xfail.
        seed: The run's `--seed`.
        target: The GPU generations to build for, as with `--target`.
        shape: The run's own sizes, as with `--shape`.
        ranks: The run's `--ranks`.

    Returns:
        The last call's outputs and gradients, and a message for each wrong one, both by name.
            Without `calls`, no tensors and a message for each failed check.

    Examples:
        ```python
        cell = "mylib/linear/fp8_current/eager/static/none/base"
        results, problems = quantcheck.replay("mylib_subject.py", cell, torch.load("bug/inputs.pt"))
        ```
    """
    from quantcheck.harness.api.conformance import replayed
    from quantcheck.harness.runner.plan.subjects import loading

    if loading.get():
        return {}, {}
    request = Request(cells=[cell], seed=seed, targets=target, own_shapes=shape, ranks=ranks)
    return replayed(subject, request, calls)


def assert_no_recompiles(
    function: Callable[..., Any], *calls: Arguments, mode: str = "default", allowed: int = 0
) -> None:
    """Compile once, then make all the calls three times, with their backward passes.

    The dimensions in which the calls differ are marked dynamic. Raises AssertionError, with the
    guards that failed, if too many later calls compile or if any call runs no graph.

    Args:
        function: Any function or module.
        *calls: Each is a tuple of arguments, a dictionary of keyword arguments, or a `Call`.
        mode: `aot_eager`, `default`, `reduce-overhead` or `max-autotune`.
        allowed: How many calls after the first may compile.

    Examples:
        ```python
        quantcheck.assert_no_recompiles(model, (torch.randn(32, 64),), (torch.randn(48, 64),))
        ```
    """
    __tracebackhide__ = True
    given = as_calls(function, calls)
    from quantcheck.harness.api.recompiles import problems

    _raise_any(problems(function, given, _mode(mode), allowed))


def assert_capturable(function: Callable[..., Any], *calls: Arguments) -> None:
    """Record the forward and backward pass once, and replay them on other inputs and weights.

    Raises AssertionError for an exchange with the host, a replay that differs from a call, or
    memory that a custom op keeps and later frees. On a CPU, the CUDA graph is only simulated.

    Args:
        function: Any function or module.
        *calls: Each is a tuple of arguments, a dictionary of keyword arguments, or a `Call`.

    Examples:
        ```python
        quantcheck.assert_capturable(model, (torch.randn(32, 64),))
        ```
    """
    __tracebackhide__ = True
    given = as_calls(function, calls)
    from quantcheck.harness.api.capture import problems

    _raise_any(problems(function, given))


def assert_compiles_like_eager(
    function: Callable[..., Any],
    *calls: Arguments,
    mode: str = "default",
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Compile as one graph, and compare results, gradients and state with eager mode's.

    Raises AssertionError, which names the first layer of the compiler that differs. Without `rtol`
    and `atol`, the limit is measured from the roundings that the compiler may change.

    Args:
        function: Any function or module.
        *calls: Each is a tuple of arguments, a dictionary of keyword arguments, or a `Call`.
        mode: `aot_eager`, `default`, `reduce-overhead` or `max-autotune`.
        rtol: A relative tolerance of your own. It is 0 if only `atol` is given.
        atol: An absolute tolerance of your own. It is 0 if only `rtol` is given.

    Examples:
        ```python
        quantcheck.assert_compiles_like_eager(model, (torch.randn(32, 64),), mode="aot_eager")
        ```
    """
    __tracebackhide__ = True
    given = as_calls(function, calls)
    from quantcheck.harness.api.eager_parity import problems

    tolerances = None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)
    _raise_any(problems(function, given, _mode(mode), tolerances))


def assert_rewrites(
    rewrite: Rewrite,
    function: Callable[..., Any],
    *calls: Arguments,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Compile a function with a graph pass and without it, and make each call with both.

    Raises AssertionError unless the pass ran, matched as `rewrite` says, and changed no result,
    gradient, argument or module state. Mark dynamic dimensions as usual: each compilation must
    match alike.

    Args:
        rewrite: The pass, with its number of `matches`.
        function: Any function or module.
        *calls: Each is a tuple of arguments, a dictionary of keyword arguments, or a `Call`.
        rtol: The relative tolerance between the two sides.
        atol: The absolute tolerance between them.

    Examples:
        ```python
        rewrite = quantcheck.Rewrite(cancel_negations, matches=1)
        quantcheck.assert_rewrites(rewrite, lambda x: x.neg().neg() @ x, (torch.randn(8, 8),))
        ```
    """
    __tracebackhide__ = True
    if not isinstance(rewrite, Rewrite) or rewrite.matches is None:
        raise TypeError("the first argument must be a Rewrite(run, matches=...)")
    given = as_calls(function, calls)
    from quantcheck.harness.api.rewrites import problems

    _raise_any(problems(rewrite, function, given, rtol, atol))


def _mode(name: str) -> Mode:
    compiled = [each for each in DYNAMO_MODES if MODES[each].compiled]
    if name not in compiled:
        raise unknown("mode", name, compiled)
    return MODES[name]


def _raise_any(problems: Iterable[str]) -> None:
    __tracebackhide__ = True
    if found := list(dict.fromkeys(problems)):
        raise AssertionError("\n".join(found))
