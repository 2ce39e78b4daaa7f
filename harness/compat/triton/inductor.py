"""The Triton kernels that Inductor would emit for an absent GPU. Needs Triton.

Inductor caches what it learns of a device, and torch without CUDA may abort on a fake CUDA
tensor, so emitting belongs in a process that is thrown away.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx, config, metrics
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

from quantcheck.harness.compat.triton.kernels import driver_for, gpu_target
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.generations import Generation

_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
_CUDA = torch.device("cuda", 0)


class _Emitted(BaseException):
    """Carries the generated source out, before anything is loaded."""


@contextlib.contextmanager
def absent_gpu(target: Generation, properties: Any) -> Iterator[None]:
    def stop(graph: Any) -> None:
        raise _Emitted(graph.codegen()[0].value)

    def of_device(device: object = None) -> Any:
        return properties

    settings: dict[str, Any] = {"compile_threads": 1, "force_disable_caches": True}
    # These passes run operators on the device.
    settings |= {"joint_graph_constant_folding": False, "pattern_matcher": False}
    settings |= {"use_joint_graph_passes": False}
    with (
        driver_for(target),
        mock.patch.multiple(
            CudaInterface,
            get_device_properties=of_device,
            is_available=lambda: True,
            is_bf16_supported=lambda **_: True,
        ),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", of_device),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(GraphLowering, "compile_to_module", stop),
        # torch 2.16 would define them as plain functions, which cannot be loaded one by one.
        mock.patch.object(
            PythonWrapperCodegen, "defines_triton_kernels_as_code", return_value=False, create=True
        ),
        config.patch(settings),
    ):
        _triton.has_triton.cache_clear()
        try:
            yield
        finally:
            _triton.has_triton.cache_clear()


def recording_backend(graphs: list[torch.fx.GraphModule]) -> Callable[..., Any]:
    """Keeps the forward and backward graphs that Inductor would be given."""

    def record(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    backend: Callable[..., Any] = aot_autograd(
        fw_compiler=record,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return backend


def emitted_kernels(graph: torch.fx.GraphModule) -> dict[str, Any]:
    """By name, for a graph that was traced on meta tensors."""
    constants = (attrgetter(n.target)(graph) for n in graph.graph.find_nodes(op="get_attr"))
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in constants):
        raise Unsupported("a constant that is made on the meta device has lost its values")
    for node in graph.graph.nodes:
        if node.kwargs.get("device") == torch.device("meta"):
            node.update_kwarg("device", _CUDA)
    graph.recompile()
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [_on_gpu(node.meta["val"]) for node in graph.graph.find_nodes(op="placeholder")]
    before = metrics.generated_kernel_count
    try:
        with torch.no_grad():
            compile_fx.compile_fx(graph, inputs)
    except _Emitted as emitted:
        module = emitted.args[0]
    else:
        return {}  # a graph without operators is never lowered
    bodies = _kernel_sources(module, metrics.generated_kernel_count - before)
    return {name: getattr(PyCodeCache.load(body), name) for name, body in bodies}


def _kernel_sources(module: str, counted: int) -> list[tuple[str, str]]:
    """The module's text is no interface, so what is found in it is checked in two other ways."""
    bodies, rest = _KERNEL.findall(module), _KERNEL.sub("", module)
    if "triton.jit" in rest or (counted and not bodies and "async_compile.cpp" not in rest):
        raise RuntimeError(
            f"quantcheck cannot find the kernels in the code of torch {torch.__version__}"
        )
    return bodies


def compile_kernel(kernel: Any, target: Generation) -> Any:
    """In its first configuration."""
    meta, first = kernel.triton_meta, kernel.configs[0]
    tuned = {name: value for name, value in first.kwargs.items() if name in kernel.fn.arg_names}
    source = triton.compiler.ASTSource(
        kernel.fn, meta["signature"], meta["constants"] | tuned, meta["configs"][0]
    )
    options = {"num_warps": first.num_warps, "num_stages": first.num_stages}
    options["enable_fp_fusion"] = meta.get("enable_fp_fusion", True)  # as Inductor passes it
    return triton.compile(source, target=gpu_target(target), options=options)


def _on_gpu(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return int(value) if isinstance(value, torch.SymInt) else value  # of another trace
    device = _CUDA if value.device.type == "meta" else value.device
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
