"""Dynamo, AOTAutograd and Inductor: compiling a graph, and reading what they did."""

import collections
import contextlib
import functools
import importlib
import inspect
import logging
import os
import pkgutil
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, MappingProxyType
from typing import Any, cast
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import DynamicInt
from torch.fx.experimental.symbolic_shapes import ShapeEnv

NOT_CAPTURED = ("cudagraph_skips", "cudagraph_partitions")  # two of Inductor's counters
_CUSTOM_PASS = "post_grad_custom_post_pass"
_shape_envs: weakref.WeakSet[Any] = weakref.WeakSet()  # of the graphs compiled here


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    *,
    cuda_graphs: bool,
    options: Mapping[str, Any] = MappingProxyType({}),
) -> Any:
    """What `torch.compile` does with a graph in an Inductor mode, or in aot_eager for None."""
    if (fake_mode := torch._guards.detect_fake_mode(inputs)) and fake_mode.shape_env:
        _shape_envs.add(fake_mode.shape_env)
    if mode is None:
        backend = _rewriting_backend(options) if options else "aot_eager"
        return torch._dynamo.lookup_backend(backend)(graph, list(inputs))
    patches = dict(importlib.import_module("torch._inductor").list_mode_options(mode)) | {**options}
    if not cuda_graphs:
        patches.pop("triton.cudagraphs", None)
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(graph, list(inputs), config_patches=patches)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The one that was given to `torch.compile`."""
    inner: torch.nn.Module = getattr(module, "_orig_mod", module)
    return inner


def captures_missed() -> int:
    return sum(map(inductor_counter, NOT_CAPTURED))


def running_pass(graph_pass: CustomGraphPass) -> dict[str, Any]:
    """Inductor's options. A cached graph would skip the pass, or stand for its earlier form."""
    return {_CUSTOM_PASS: graph_pass, "fx_graph_cache": False}


def _rewriting_backend(options: Mapping[str, Any]) -> Any:
    """The graph that Inductor would hand to its custom pass, run op by op after that pass."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._inductor import config, decomposition
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    def rewrite(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        view_to_reshape(graph)
        options[_CUSTOM_PASS](graph.graph)
        graph.recompile()
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=rewrite, decompositions=decomposition.select_decomp_table())
    return config.patch(dict(options))(backend)


def selects(key: Any, node: torch.fx.Node) -> bool:
    """`key` is an operator, with or without its overload, or a predicate on a node."""
    if isinstance(key, FunctionType):
        return bool(key(node))
    wraps = getattr(node.target, "__name__", "").startswith("auto_functionalized")
    target = node.args[0] if wraps else node.target
    return _operator(key) in (node.target, target, getattr(target, "overloadpacket", None))


def can_select(key: object) -> bool:
    kinds = FunctionType, torch._ops.OperatorBase, torch._ops.OpOverloadPacket
    return isinstance(_operator(key), kinds)


def spoken(key: Any) -> str:
    return key.__name__ if isinstance(key, FunctionType) else str(_operator(key))


def _operator(key: Any) -> Any:
    return getattr(key, "_opoverload", key)  # of a `custom_op`


def keep_headers_in(folder: Path) -> None:
    """Inductor's precompiled headers ignore its cache's folder, and would go to /tmp."""
    codecache: Any = importlib.import_module("torch._inductor.codecache")
    codecache._HEADER_DIR = str(folder / "precompiled_headers")
    codecache._HEADER_LOCK_DIR = str(folder / "precompiled_headers" / "locks")


def import_compiler() -> None:
    """Nothing is compiled, which would fix the tables that a subject's import may add to."""
    for name in ("compile_fx", "codegen.cpp", "codegen.triton", "fx_passes.post_grad"):
        importlib.import_module(f"torch._inductor.{name}")


@functools.cache
def survey_toolchain(*, for_cpu: bool) -> None:
    """Inductor hashes its own files once, and tries which vector instructions compile."""
    importlib.import_module("torch._inductor.codecache").torch_key()
    if for_cpu:
        importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list()
    # A first compile imports these, which hold only data.
    patterns = importlib.import_module("torch._inductor.fx_passes.serialized_patterns")
    found = pkgutil.iter_modules(patterns.__path__, f"{patterns.__name__}.")
    for name in ("sympy.physics.units", "sympy.tensor.tensor", *(each.name for each in found)):
        importlib.import_module(name)


def stop_compile_workers() -> None:
    """Inductor keeps a process for each core, and starts them again if it needs them."""
    importlib.import_module("torch._inductor.async_compile").shutdown_compile_workers()


def reset_compiler() -> None:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    # Each of these would keep every trace alive, with its graphs, for as long as the process.
    FakeTensorMode.cache_clear()
    for method in vars(ShapeEnv).values():
        cached = inspect.unwrap(method, stop=lambda each: hasattr(each, "cache_clear"))
        getattr(cached, "cache_clear", lambda: None)()
    for shape_env in list(_shape_envs):  # a cycle through C++, which the collector cannot see
        shape_env.tracked_fakes = []
    for finalizer, info in list(cast("Any", weakref.finalize)._registry.items()):
        owner = getattr(getattr(info.func, "func", None), "__self__", None)
        if isinstance(owner, torch._dynamo.guards.CheckFunctionManager):
            finalizer.detach()


@contextlib.contextmanager
def compile_cache(folder: Path) -> Iterator[None]:
    """With nothing remembered in memory, and on disk only what is in `folder`."""
    importlib.import_module("torch._inductor.utils").clear_caches()
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
    with mock.patch.dict(os.environ, folders):
        yield


@contextlib.contextmanager
def without_cached_graphs() -> Iterator[None]:
    """Only kernels are reused, since their key is their source.

    A graph's key names a custom op, and ignores its schema, its fake, its backward and its
    lowering, any of which may follow a file or a variable. The tag holds where the environment
    forces these caches on.
    """
    settings = {
        "torch._functorch.config": {
            "enable_autograd_cache": False,
            "enable_remote_autograd_cache": False,
        },
        "torch._inductor.config": {"fx_graph_cache": False, "fx_graph_remote_cache": False},
        "torch.compiler.config": {"cache_key_tag": uuid.uuid4().hex},
    }
    with contextlib.ExitStack() as stack:
        for module, values in settings.items():
            stack.enter_context(importlib.import_module(module).patch(values))
        yield


def eager_randomness() -> Any:
    """Inductor otherwise draws other random numbers than eager mode does from the same seed."""
    return importlib.import_module("torch._inductor.config").patch(fallback_random=True)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    # The lenient form: code that specialises then recompiles, which names the guard.
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dynamic_ints(numbers: Sequence[int]) -> list[int]:
    return [DynamicInt(number) for number in numbers]


def failed_guards() -> list[str]:
    """Why Dynamo has recompiled since the last reset."""
    failures = torch._dynamo.utils.guard_failures.values()
    return [str(getattr(failure, "reason", failure)) for found in failures for failure in found]


def graph_breaks() -> dict[str, int]:
    """Since the last reset, by the first line of their reason."""
    found = collections.Counter[str]()
    for reason, count in torch._dynamo.utils.counters["graph_break"].items():
        found[reason.strip().partition("\n")[0]] += count
    return dict(found.most_common())


def graph_break_count() -> int:
    return sum(graph_breaks().values())


def is_graph_break(error: BaseException) -> bool:
    exceptions = torch._dynamo.exc
    return isinstance(error, exceptions.Unsupported | exceptions.UserError)


def is_recompile_limit(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def without_captured_traces() -> contextlib.AbstractContextManager[object]:
    """pytest listens to torch's structured trace, which then prints every graph, to no one."""
    log = logging.getLogger("torch.__trace")
    kept = [each for each in log.handlers if not type(each).__module__.startswith("_pytest")]
    return mock.patch.object(log, "handlers", kept)


def inductor_counter(name: str) -> int:
    return int(torch._dynamo.utils.counters["inductor"][name])


@contextlib.contextmanager
def preserved_compiler_settings() -> Iterator[None]:
    parts = "dynamo", "functorch", "inductor"
    configs: list[Any] = [importlib.import_module(f"torch._{part}.config") for part in parts]
    before = [config.get_config_copy() for config in configs]
    try:
        yield
    finally:
        for config, saved in zip(configs, before, strict=True):
            for name, value in config.get_config_copy().items():
                if isinstance(value, int | float | str | set) and value != saved.get(name, value):
                    setattr(config, name, saved[name])
