"""Running a Triton kernel on CPU tensors, in a process that can also compile it.

`TRITON_INTERPRET` would change every kernel for good. Here the language is patched for the
length of one launch.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from quantcheck.harness.compat.triton import libdevice, ptx, shortcuts, syntax
from quantcheck.harness.compat.triton.accesses import Accesses, OverrunError
from quantcheck.harness.compat.triton.arithmetic import reductions
from quantcheck.harness.compat.triton.dots import DotBuilder, TensorCores
from quantcheck.harness.spec.errors import UsageError


class UninterpretedError(Exception):
    """Either the kernel or Triton's interpreter is at fault. Its cause is the error."""


class _Builder(DotBuilder):
    accesses: Accesses

    def create_int_to_ptr(self, *arguments: Any) -> Any:
        self.accesses.makes_pointers = True
        return super().create_int_to_ptr(*arguments)

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        self.accesses.read(*_addresses(pointers, mask))
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        self.accesses.write(*_addresses(pointers, mask))
        return super().create_masked_store(pointers, values, mask, *rest)

    def create_atomic_rmw(
        self, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any
    ) -> Any:
        self.accesses.update(*_addresses(pointers, mask))
        return super().create_atomic_rmw(kind, pointers, values, mask, *rest)

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        self.accesses.update(*_addresses(pointers, np.True_))
        return super().create_atomic_cas(pointers, *rest)

    def create_grid_dependency_wait(self) -> None:
        """Each launch has ended before the next begins."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def create_extern_elementwise(self, library: str, path: str, *call: Any) -> Any:
        return libdevice.evaluate(*call[:3])

    def create_inline_asm(self, source: str, constraints: str, *call: Any) -> Any:
        arguments, results, _, pack = call
        handles = ptx.run(source, arguments, results, pack)
        return types.SimpleNamespace(get_result=handles.__getitem__)


def interpret(
    kernel: Any,
    arguments: Mapping[str, Any],
    grid: Sequence[int],
    cores: TensorCores | None,
    options: Mapping[str, Any],
    accesses: Accesses,
) -> None:
    """Without `cores`, a dot is a float32 matrix multiplication."""
    builder = interpreter.interpreter_builder
    with _interpreted_language(options), np.errstate(all="ignore"):
        builder.accesses = accesses
        builder.start(cores)
        values = {p.name: _argument(arguments[p.name], p) for p in kernel.params}
        sizes = (*grid, 1, 1)[:3]
        builder.set_grid_dim(*sizes)
        for program in itertools.product(*map(range, sizes)):
            builder.set_grid_idx(*program)
            try:
                kernel(**values)
            except (AssertionError, OverrunError):
                raise
            except Exception as error:
                if _is_ours(error):
                    raise
                raise UninterpretedError from error


def _is_ours(error: Exception) -> bool:
    """As when Triton has changed what we override. That must not turn every cell into a skip."""
    innermost = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    called_wrongly = re.match(r"(_|Dot|Corrected)Builder\.\w+\(\)", str(error))
    here = innermost.parent == Path(__file__).parent and not isinstance(error, NotImplementedError)
    return here or bool(called_wrongly) or isinstance(error, UsageError)


@contextlib.contextmanager
def _interpreted_language(options: Mapping[str, Any]) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    # It patches the modules that it finds among a function's globals.
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    callable_form = functools.cache(syntax.callable_form)
    usual_ir, usual_dot = tl.dtype.to_ir, tl.dot_scaled

    def dot_scaled(*args: Any, **kwargs: Any) -> Any:
        def constant(value: Any) -> Any:
            return tl.constexpr(value) if isinstance(value, str) else value

        return usual_dot(*map(constant, args), **{k: constant(v) for k, v in kwargs.items()})

    for owner, name, value in (
        (builder, "__class__", _Builder),
        (
            builder,
            "options",
            dataclasses.replace(builder.options, sanitize_overflow=False, **options),
        ),
        (tl, "dot", DotBuilder.noting_accumulators(builder, tl.dot)),
        *libdevice.modules(),
        *shortcuts.patches(),
        (tl, "range", syntax.loop_range),
        *syntax.constant_operators(),
        *reductions(),
        (JITFunction, "__call__", lambda self, *args, **kw: callable_form(self.fn)(*args, **kw)),
        (JITFunction, "__get__", lambda self, tensor, _: functools.partial(self, tensor)),
        # Triton 3.6 fails on a format's name, under numpy 2.4, and on AMD's formats.
        (tl, "dot_scaled", dot_scaled),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (tl.dtype, "to_ir", lambda self, b: self if self.is_fp8() else usual_ir(self, b)),
    ):
        scope.set_attr(owner, name, value)
    try:
        yield
    finally:
        scope.restore()


def _argument(value: Any, parameter: Any) -> Any:
    if parameter.is_constexpr:
        return value
    if isinstance(value, bool | float):  # which would otherwise stay Python's
        converted = interpreter.interpreter_semantic.to_tensor(value)
    else:
        converted = interpreter._implicit_cvt(value)
    if parameter.annotation_type and isinstance(value, int | float):
        return converted.to(tl.str_to_ty(parameter.annotation_type, None))
    return converted


def _addresses(pointers: Any, mask: Any) -> tuple[Any, int]:
    """Those that the mask lets through, and the bytes at each."""
    enabled = mask if isinstance(mask, np.ndarray | np.bool_) else mask.data
    used = pointers.data if enabled.all() else pointers.data[enabled]
    return used, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
