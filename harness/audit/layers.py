"""Finding a model's linear layers as it runs, and calling each again on other inputs.

A layer is a module that multiplies by one matrix. Where a module does more, as one with a stack
of experts does, each of its matrix products with a parameter is a layer.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.compat import pytree

ROOT = "model"  # the name of a model that is a layer itself
_NO_GEMM = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_NO_WEIGHT = re.compile("scale|zero|shift|amax|bias|g_idx")
_WEIGHT = re.compile(r"weight|proj|(^|_)w\d?$|fc")


@dataclass(frozen=True)
class Weight:
    """Where a layer's matrix is."""

    parameter: str  # its name in the state dict
    held: Tensor | None  # what the GEMM is given, and so what gets a gradient
    expert: int | None = None  # its index in that parameter
    stored_transposed: bool | None = False  # with its sum first. None where nothing says
    # From a tensor of `held`'s shape, where that is not the parameter's, to the matrix.
    oriented: Callable[[Tensor], Tensor] | None = None

    @property
    def master(self) -> Tensor | None:
        """The unquantised values that it holds, if any."""
        if self.held is None or not is_master(self.held):
            return None
        return next(iter(pytree.inner_tensors(self.held.detach()).values()))

    def as_matrix(self, gradient: Tensor) -> Tensor:
        if self.oriented:
            return self.oriented(gradient)
        return gradient.t() if self.stored_transposed else gradient


@dataclass(frozen=True)
class Visit:
    """One real call of a layer, with a row for each token."""

    name: str
    input: Tensor
    output: Tensor
    call: Callable[[Tensor], Tensor]  # on other rows, from the state before the real call
    weight: Weight
    bias: Tensor | None
    owner: nn.Module  # which holds its scales
    came_quantised: bool = False  # its input, which has been decoded
    scales: Sequence[float] = ()  # the numbers that its owner held before the call


def is_master(tensor: Tensor) -> bool:
    inner = list(pytree.inner_tensors(tensor).values())
    is_wide = len(inner) == 1 and inner[0].is_floating_point() and inner[0].itemsize > 1
    return is_wide and inner[0].shape == tensor.shape and not inner[0].is_meta


def matrices_of(module: nn.Module) -> dict[str, Tensor]:
    held = {**vars(module), **dict(module.named_buffers(recurse=False))}
    held |= dict(module.named_parameters(recurse=False, remove_duplicate=False))
    if nn.utils.parametrize.is_parametrized(module, "weight"):
        held["weight"] = module.weight
    return {
        name: tensor
        for name, tensor in held.items()
        if isinstance(tensor, Tensor) and tensor.dim() > 1 and not _NO_WEIGHT.search(name)
    }


def says_it_is_linear(module: nn.Module) -> bool:
    pairs = ("in_features", "out_features"), ("nx", "nf")  # the second is GPT-2's Conv1D
    has_sizes = any(all(hasattr(module, name) for name in pair) for pair in pairs)
    return has_sizes and not _has_a_norm(module)


def _has_a_norm(module: nn.Module) -> bool:
    return any("norm" in name for name, _ in module.named_parameters())


def linear_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that may be layers. A call then shows whether they are."""

    def may_be(module: nn.Module) -> bool:
        inner = (each for each in module.modules() if each is not module)
        if (
            isinstance(module, _NO_GEMM)
            or _has_a_norm(module)
            or any(map(says_it_is_linear, inner))
        ):
            return False
        matrices = matrices_of(module).values()
        trained = sum(isinstance(each, nn.Parameter) and is_master(each) for each in matrices)
        return trained < 2 and (says_it_is_linear(module) or any(m.dim() == 2 for m in matrices))

    found = {name: module for name, module in model.named_modules() if may_be(module)}
    return {name or ROOT: each for name, each in found.items() if ".parametrizations." not in name}


def expected_layers(model: nn.Module) -> list[str]:
    """Whatever looks like a GEMM's weight, so that one which no call shows is not forgotten."""
    modules = {id(module) for module in linear_modules(model).values()}
    names = []
    for prefix, module in model.named_modules():
        if id(module) in modules and says_it_is_linear(module):
            names.append(prefix or ROOT)
        elif not isinstance(module, _NO_GEMM):
            for name, matrix in matrices_of(module).items():
                if _WEIGHT.search(name) and matrix.dim() <= 3 and min(matrix.shape[-2:]) > 1:
                    experts = range(len(matrix)) if matrix.dim() == 3 else [None]
                    names += [layer_name(joined(prefix, name), each) for each in experts]
    return names


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def layer_name(parameter: str, expert: int | None = None) -> str:
    name = ROOT if parameter == "weight" else parameter.removesuffix(".weight")
    return name if expert is None else f"{name}[{expert}]"


def decoded(tensor: Tensor) -> Tensor:
    """quanto passes activations on as codes and a scale."""
    return tensor.dequantize() if is_coded(tensor) else tensor


def is_coded(tensor: Tensor) -> bool:
    return pytree.is_wrapper_subclass(type(tensor)) and not is_master(tensor)


def rows_of(tensor: Tensor) -> Tensor:
    return decoded(tensor).reshape(-1, tensor.shape[-1])


class ModuleLayer:
    """Watches one module's calls. Other hooks count as part of the layer."""

    def __init__(self, name: str, module: nn.Module, watcher: Any) -> None:
        self._name, self._module, self._watcher = name, module, watcher
        self._is_linear: bool | None = True if says_it_is_linear(module) else None
        self._pending: tuple[Any, ...] | None = None
        self._before_hooks: Any = None

    def hook(self, stack: contextlib.ExitStack) -> None:
        module = self._module
        stack.enter_context(
            module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        )
        stack.enter_context(module.register_forward_hook(self._note, prepend=True))
        stack.enter_context(module.register_forward_hook(self._after, always_call=True))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._watcher.is_busy:
            return
        given = pytree.tensors_in((args, kwargs))
        if len(given) != 1 or not given[0].is_floating_point() or not given[0].numel():
            return
        self._watcher.is_busy = True
        x, before = given[0], state.saved(module)
        call = functools.partial(self._call, before, x.dim(), args, kwargs)
        if self._is_linear is None:
            with torch.no_grad():
                self._is_linear = self._behaves_linearly(call, rows_of(x))
            before.restore()
        if self._is_linear:
            self._pending = rows_of(x).detach().clone(), call, is_coded(x), state.numbers_in(module)
        else:
            self._watcher.is_busy = False

    def _note(self, module: nn.Module, args: Any, output: Any) -> None:
        self._before_hooks = output

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        try:
            x, call, *rest = pending
            y = self._product_in(output)
            if y is None or y.numel() // y.shape[-1] != len(x):
                return None
            after = state.saved(module)
            weight, bias = self._weight(x.shape[1], y.shape[-1]), self._bias(output)
            visit = Visit(self._name, x, rows_of(y), call, weight, bias, module, *rest)
            try:
                changed = self._watcher.visitor(visit)
            finally:
                after.restore()
            if changed is None or not isinstance(output, Tensor):
                return None
            return changed.reshape(y.shape)
        finally:
            self._watcher.is_busy, self._before_hooks = False, None

    def _call(self, before: Any, dims: int, args: Any, kwargs: Any, rows: Tensor) -> Tensor:
        before.restore()
        x = rows.reshape((1,) * (dims - 2) + rows.shape)
        args, kwargs = pytree.map_tensors(lambda _: x, (args, kwargs))
        y = self._product_in(self._module(*args, **kwargs))
        if y is None:
            raise TypeError(f"{self._name} returned no tensor")
        return rows_of(y)

    def _product_in(self, output: Any) -> Tensor | None:
        """A hook that quantises the output does so for the next layer."""
        if isinstance(output, tuple | list) and output and says_it_is_linear(self._module):
            output = output[0]  # beside the bias, as Megatron's and vLLM's layers return it
        if isinstance(output, Tensor) and is_coded(output):
            output = self._before_hooks
        return output if isinstance(output, Tensor) and output.is_floating_point() else None

    def _bias(self, output: Any) -> Tensor | None:
        bias = getattr(self._module, "bias", None)
        is_returned = isinstance(output, tuple | list) and len(pytree.tensors_in(output)) > 1
        return bias if isinstance(bias, Tensor) and bias.numel() and not is_returned else None

    def _weight(self, inner: int, outer: int) -> Weight:
        held = matrices_of(self._module).get("weight")
        transposed = False if hasattr(self._module, "in_features") else None
        if held is not None and sorted(held.shape) != sorted((inner, outer)):
            held = None
        elif held is not None and inner != outer:
            transposed = held.shape[0] == inner
        elif hasattr(self._module, "nf"):
            transposed = True
        return Weight(joined(self._name * (self._name != ROOT), "weight"), held, None, transposed)

    def _behaves_linearly(self, call: Callable[[Tensor], Tensor], x: Tensor) -> bool:
        """It holds codes of the right number, or roughly gives the product with what it holds."""
        try:
            y = (call(4 * x).float() - call(-4 * x).float()) / 8  # which a norm would undo
        except (TypeError, RuntimeError):
            return False
        for matrix in matrices_of(self._module).values() if len(y) == len(x) else ():
            if not is_master(matrix):
                if x.shape[1] * y.shape[1] / matrix.numel() in (1, 2, 4, 8, 16):
                    return True
            elif matrix.dim() == 2:
                forms = (w for w in (matrix, matrix.t()) if w.shape == (y.shape[1], x.shape[1]))
                if any((y - x.float() @ w.float().t()).norm() < y.norm() / 2 for w in forms):
                    return True
        return False
