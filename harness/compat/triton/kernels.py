"""Intercepting Triton launches, and compiling them for a GPU that is absent. Needs Triton."""

import contextlib
import copy
import functools
import subprocess
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._dynamo.variables.builder import VariableBuilder
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction, create_function_from_signature

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.compat.fork import NoAnswerError, in_a_fork
from quantcheck.harness.compat.triton.accesses import remembered
from quantcheck.harness.compat.triton.dots import TensorCores
from quantcheck.harness.compat.triton.interpreter import UninterpretedError, interpret
from quantcheck.harness.spec.errors import Unsupported, describe
from quantcheck.harness.spec.generations import DEFAULT_TARGET, GENERATIONS, Generation

_launch, _tune, _time = JITFunction.run, Autotuner.run, Autotuner._bench
_MESSAGE_LENGTH = 600
_DEFAULT_WARPS = 4


class BuildError(Exception):
    def __init__(self, message: str, tolerated: bool = False) -> None:
        super().__init__(message)
        self.tolerated = tolerated  # the autotuner would pass over this configuration


class _NotCached(BaseException):
    pass


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]  # the constants, and options such as num_warps
    grid: Any
    tuned: frozenset[str] = frozenset()  # the settings that an autotuner chose
    prepare: Callable[[], object] = lambda: None  # an autotuning configuration's hook
    is_timed: bool = False  # by an autotuner, whose choice is launched afterwards

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def configuration(self) -> str:
        """The settings that were passed by name."""
        named = [f"{k}={v}" for k, v in self.kwargs.items() if isinstance(v, int | str)]
        return ", ".join(named) or "default options"

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return dict(self._bound[0])

    @property
    def tensors(self) -> list[tuple[str, Tensor]]:
        return [
            (name, tensor)
            for name, value in self.arguments.items()
            for leaf in pytree.leaves(value)
            # A descriptor and a reinterpreted tensor hold theirs as `base`.
            if isinstance(tensor := getattr(leaf, "base", leaf), Tensor)
        ]

    @property
    def specialisation(self) -> str:
        """Launches that differ in this need a build each."""
        return repr(self._bound[1:])

    @property
    def request(self) -> str:
        """The same, without what was tuned: an autotuner builds all its choices at once."""
        arguments, kinds, options = self._bound
        settings = {**dict(zip(arguments, kinds, strict=True)), **options}
        return repr({name: value for name, value in settings.items() if name not in self.tuned})

    @property
    def warps(self) -> int:
        return int(self.kwargs.get("num_warps") or _DEFAULT_WARPS)

    @property
    def programs(self) -> tuple[int, ...]:
        return tuple(self.grid(self.arguments) if callable(self.grid) else self.grid)

    def run(self) -> Any:
        return _launch(self.kernel, *self.args, grid=self.grid, warmup=False, **self.kwargs)

    def repeater(self) -> Callable[[Sequence[Tensor]], object]:
        """It takes others in the places of `tensors`, and does not keep those alive."""
        blanks = [torch.empty(0) for _ in self.tensors]
        arguments, grid = _with_tensors(self.arguments, blanks), self.programs
        options = {name: value for name, value in self.kwargs.items() if name not in arguments}
        kernel = self.kernel
        return lambda tensors: kernel[grid](*_with_tensors(arguments, tensors).values(), **options)

    def interpret(self, cores: TensorCores | None = None) -> None:
        grid = self.programs
        others = tuple(_identity(leaf) for leaf in pytree.leaves(self.arguments))
        call = self.kernel.fn, self.specialisation, others, grid, cores
        tensors, options = self.tensors, _dot_options(cores.generation) if cores else {}
        try:
            with dispatch.unwatched():
                run = functools.partial(
                    interpret, self.kernel, self.arguments, grid, cores, options
                )
                remembered(call, tensors, run)
        except UninterpretedError as stopped:
            raise self._blame(stopped.__cause__ or stopped) from None

    def _blame(self, error: BaseException) -> Exception:
        """The compiler decides: the interpreter lacks AMD's assembly, for one, which is valid."""
        refusals = []
        others = (each for each in GENERATIONS.values() if each.is_gpu)
        for target in dict.fromkeys((DEFAULT_TARGET, *others)):
            try:
                self.compile(target)
            except (BuildError, NoAnswerError) as refusal:
                refusals.append(str(refusal))
            else:
                cause = describe(error).splitlines()[0]
                return Unsupported(f"Triton cannot interpret {self.name}: {cause}")
        refused = BuildError(f"{self.name} compiles for no GPU: {refusals[0]}")
        return refused.with_traceback(error.__traceback__)  # which has the kernel's line

    def compile(self, target: Generation) -> Any:
        self.prepare()
        with driver_for(target), dispatch.unwatched():
            return _compiled_apart(
                lambda: _launch(self.kernel, *self.args, grid=self.grid, warmup=True, **self.kwargs)
            )

    @functools.cached_property
    def _bound(self) -> Any:
        self.prepare()
        return _binder(self.kernel)(*self.args, **self.kwargs)


@contextlib.contextmanager
def intercepted(handle: Callable[[Sequence[Launch]], Any], *, autotune: bool) -> Iterator[None]:
    """Give `handle` each launch. Without `autotune`, it gets one for each configuration at once."""
    collecting: list[list[Launch]] = []
    tuned: set[str] = set()
    is_timing = False

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return _launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        one = Launch(kernel, args, kwargs, grid, frozenset(tuned), is_timed=is_timing)
        return collecting[0].append(one) if collecting else handle([one])

    def offer_all(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        alternatives: list[Launch] = []
        collecting.append(alternatives)
        try:
            for config in tuner.prune_configs(kwargs):
                settings = {**kwargs, **config.all_kwargs()}
                tuner.fn.run(*args, **settings)
                if config.pre_hook and alternatives:
                    prepare = functools.partial(config.pre_hook, {**tuner.nargs, **settings})
                    alternatives[-1] = replace(alternatives[-1], prepare=prepare)
        finally:
            tuner.nargs = None
            collecting.clear()
        return handle(alternatives) if alternatives else None

    def tune(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuned.update(name for config in tuner.configs for name in config.all_kwargs())
        try:
            return (_tune if autotune else offer_all)(tuner, *args, **kwargs)
        finally:
            tuned.clear()

    def time(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_timing
        is_timing = True
        try:
            return _time(*args, **kwargs)
        finally:
            is_timing = False

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.multiple(Autotuner, run=tune, _bench=time),
    ):
        yield


def _with_tensors(arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> dict[str, Any]:
    left = iter(tensors)

    def swapped(leaf: Any) -> Any:
        if isinstance(getattr(leaf, "base", None), Tensor):
            leaf = copy.copy(leaf)
            leaf.base = next(left)
            return leaf
        return next(left) if isinstance(leaf, Tensor) else leaf

    return {name: pytree.map_leaves(swapped, value) for name, value in arguments.items()}


def _compiled_apart(build: Callable[[], Any]) -> Any:
    """From the cache, which a forked process fills.

    The compiler can abort. It also keeps the FP8 conversions of the first target that it meets,
    so that after sm90 it would emit instructions that sm89 lacks.
    """

    def attempt() -> tuple[str, bool] | None:
        try:
            build()
        except Exception as error:
            return explain(error), isinstance(error, CompileTimeAssertionFailure | PTXASError)
        return None

    try:
        with mock.patch.object(ASTSource, "make_ir", side_effect=_NotCached):
            return build()
    except _NotCached:
        if failure := in_a_fork(attempt):
            raise BuildError(*failure) from None
    return build()


def explain(error: BaseException) -> str:
    """The innermost cause and its line. Triton wraps it in the source of each function."""
    line = ""
    while True:
        if isinstance(error, CompilationError) and error.src and hasattr(error.node, "lineno"):
            line = f"\nat {error.src.splitlines()[error.node.lineno - 1].strip()}"
        if error.__cause__ is None:
            message = getattr(error, "error_message", None) or str(error)
            kind = "" if isinstance(error, BuildError) else f"{type(error).__name__}: "
            return f"{kind}{message.strip()[:_MESSAGE_LENGTH]}{line}"
        error = error.__cause__


@functools.cache
def warm_up(target: Generation) -> None:
    """Hash Triton's own files here, or else each forked process would."""
    triton.runtime.cache.triton_key()
    make_backend(gpu_target(target)).hash()


def has_allocator() -> bool:
    allocation = triton.runtime._allocation
    return not isinstance(allocation._allocator.get(), allocation.NullAllocator)


def interpreter_switch() -> bool:
    return bool(triton.knobs.runtime.interpret)


def ignore_interpreter_switch() -> None:
    with mock.patch.object(triton.knobs, "propagate_env", False):
        triton.knobs.runtime.interpret = False


def gpu_target(generation: Generation) -> Any:
    assert generation.chip is not None
    (major, minor), warp_size = generation.chip.capability, generation.chip.vendor.warp_size
    if generation.is_amd:
        return GPUTarget("hip", generation.name, warp_size)
    return GPUTarget("cuda", 10 * major + minor, warp_size)


@contextlib.contextmanager
def driver_for(generation: Generation) -> Iterator[None]:
    vendors = triton.backends.backends["amd" if generation.is_amd else "nvidia"].driver
    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(generation)),
        mock.patch.object(vendors, "is_active", staticmethod(lambda: True)),
    ):
        yield


@contextlib.contextmanager
def traceable(generation: Generation) -> Iterator[None]:
    """Dynamo knows a kernel only where there is a GPU, and asks Triton what that one writes to."""
    wrap = VariableBuilder._wrap

    def wrap_kernels_too(builder: VariableBuilder, value: Any) -> Any:
        if not _is_tritons(value):
            return wrap(builder, value)
        with mock.patch.object(_triton, "has_triton", return_value=True):
            return wrap(builder, value)

    with driver_for(generation), mock.patch.object(VariableBuilder, "_wrap", wrap_kernels_too):
        yield


def _is_tritons(value: Any) -> bool:
    owner = (
        value if isinstance(value, type | types.FunctionType | types.MethodType) else type(value)
    )
    return str(getattr(owner, "__module__", "")).startswith("triton.")


def resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return subprocess.check_output(command, text=True)


@dataclass(frozen=True)
class _AbsentDriver:
    generation: Generation

    def get_current_target(self) -> Any:
        return gpu_target(self.generation)

    def get_current_device(self) -> str:
        return self.generation.name  # a kernel keeps its builds by device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    @property
    def utils(self) -> "_AbsentDriver":
        return self

    def get_device_properties(self, device: object) -> dict[str, int]:
        chip = self.generation.chip
        assert chip is not None
        return {
            "max_shared_mem": chip.shared_memory,
            "multiprocessor_count": chip.multiprocessors,
            "warpSize": chip.vendor.warp_size,
        }


@functools.cache
def _dot_options(generation: Generation) -> dict[str, Any]:
    """What a `tl.dot` gets on that GPU where the kernel does not say."""
    options = make_backend(gpu_target(generation)).parse_options({})
    precisions = "default_dot_input_precision", "allowed_dot_input_precisions"
    return {name: getattr(options, name) for name in (*precisions, "max_num_imprecise_acc_default")}


@functools.cache
def _binder(kernel: Any) -> Any:
    backend = make_backend(gpu_target(DEFAULT_TARGET))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def _identity(value: Any) -> object:
    """All that tells one argument from another, but for a tensor's memory."""
    value = value.value if isinstance(value, triton.language.constexpr) else value
    if isinstance(getattr(value, "base", None), Tensor):
        return tuple(map(_identity, vars(value).values()))
    if isinstance(value, JITFunction):
        return value.fn
    return None if isinstance(value, Tensor) else repr(value)
