"""Finding a model's linear layers as it runs, and calling each again on other inputs.

A layer is a module that multiplies by one matrix. Where a module does more, as one with a stack
of experts does, each of its matrix products with a parameter is a layer.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantcheck.harness.compat import pytree
from quantcheck.harness.results.records import Diagnosis
from quantcheck.harness.spec.recipes import Cast

ROOT = "model"  # the name of a model that is a layer itself
PACKINGS = (1, 2, 4, 8, 16)  # codes in an element of a stored weight
_NO_GEMM = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NO_WEIGHT = re.compile("scale|zero|shift|amax|bias|g_idx")
_WEIGHT = re.compile(r"weight|proj|(^|_)w\d?$|fc")


class Part(NamedTuple):
    """Of a matrix, as where one parameter holds the projections of queries and of keys."""

    rows: slice
    columns: slice

    def t(self) -> "Part":
        return Part(self.columns, self.rows)

    def __str__(self) -> str:
        return f"[{','.join(f'{each.start}:{each.stop}' for each in self)}]"


@dataclass(frozen=True)
class Weight:
    """Where a layer's matrix is."""

    parameter: str  # its name in the state dict
    held: Tensor | None  # from which the GEMM's operand comes, and so what gets a gradient
    expert: int | None = None  # its index in that parameter
    stored_transposed: bool | None = False  # with its sum first. None where nothing says
    # From a tensor of `held`'s shape, where that is not the parameter's, to the matrix.
    oriented: Callable[[Tensor], Tensor] | None = None
    alias: str = ""  # another name that it may have in the original
    part: Part | None = None  # of that parameter, or of the expert
    is_folded: bool = False  # into more axes than a matrix has, as is the original's
    # What the layer does to the matrix before it quantises it, and what that does to a gradient.
    changed: Callable[[Tensor], Tensor] = lambda matrix: matrix
    gradient_changed: Callable[[Tensor], Tensor] = lambda matrix: matrix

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
    adds_bias: bool = False  # if its original has one. A bare product may leave that to its caller
    came_quantised: bool = False  # its input, which has been decoded
    scales: Sequence[float] = ()  # the numbers that its owner held before the call
    is_the_modules: bool = False  # its input and its output are those of a module's call
    output_cast: Cast | None = None  # which follows the product
    # With a norm. Its weight's `parameter` is then the module's name, and `call` restores nothing.
    is_fused: bool = False
    hides_gradients: bool = False  # they come from a backward function that does more
    tokens: int | None = None  # the only number with which it computes the same
    notes: Sequence[str] = ()  # of what it does not show
    fault: Diagnosis | None = None  # of a kernel, which needs no verdict on the product
    # These are set by a view of the call.
    result_dtype: torch.dtype | None = None  # where these two are narrower than its output's
    bias_dtype: torch.dtype | None = None
    reachable: Callable[[Tensor], Tensor] | None = None  # the rows that `call` makes of the given
    decoded_weight: Tensor | None = None  # in the place of the one that its outputs show


def is_master(tensor: Tensor) -> bool:
    inner = list(pytree.inner_tensors(tensor).values())
    is_wide = len(inner) == 1 and inner[0].is_floating_point() and inner[0].itemsize > 1
    return is_wide and inner[0].shape == tensor.shape and not inner[0].is_meta


def matrices_of(module: nn.Module) -> dict[str, Tensor]:
    held = {**vars(module), **dict(module.named_buffers(recurse=False))}
    held |= dict(module.named_parameters(recurse=False, remove_duplicate=False))
    if nn.utils.parametrize.is_parametrized(module, "weight"):
        # torch's own, such as `weight_norm`, define the weight. Any other is taken for a quantiser.
        steps: Any = module.get_submodule("parametrizations.weight")
        defines = any(type(each).__module__.startswith("torch.nn.") for each in steps)
        held["weight"] = module.weight if defines else getattr(steps, "original", module.weight)
    return {
        name: tensor
        for name, tensor in held.items()
        if isinstance(tensor, Tensor) and tensor.dim() > 1 and not _NO_WEIGHT.search(name)
    }


def says_it_is_linear(module: nn.Module) -> bool:
    return has_sizes(module) and not has_a_norm(module)


def has_sizes(module: nn.Module) -> bool:
    pairs = ("in_features", "out_features"), ("nx", "nf")  # the second is GPT-2's Conv1D
    return any(all(hasattr(module, name) for name in pair) for pair in pairs)


def has_a_norm(module: nn.Module) -> bool:
    """By a parameter's name. Only a call shows whether it comes before the product."""
    return any("norm" in name for name, _ in module.named_parameters())


def is_named_like_a_weight(name: str) -> bool:
    return bool(_WEIGHT.search(name))


def is_no_gemm(module: nn.Module) -> bool:
    return isinstance(module, _NO_GEMM)


def wrapped_by(module: nn.Module) -> tuple[str, nn.Module] | None:
    """The one linear child of a module that holds no other matrix, and may only use its weight."""
    layers = [(name, child) for name, child in module.named_children() if says_it_is_linear(child)]
    if len(layers) != 1 or isinstance(module, nn.Sequential | nn.MultiheadAttention):
        return None
    others = set(module.modules()) - set(layers[0][1].modules())
    return None if any(map(matrices_of, others)) else layers[0]


def linear_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that may be layers. A call then shows whether they are."""

    def may_be(module: nn.Module) -> bool:
        if is_no_gemm(module) or (has_a_norm(module) and not has_sizes(module)):
            return False
        if any(says_it_is_linear(each) for each in module.modules() if each is not module):
            return wrapped_by(module) is not None
        matrices = matrices_of(module).values()
        trained = sum(isinstance(each, nn.Parameter) and is_master(each) for each in matrices)
        return trained < 2 and (has_sizes(module) or any(m.dim() == 2 for m in matrices))

    found = {name: module for name, module in model.named_modules() if may_be(module)}
    return {name or ROOT: each for name, each in found.items() if "parametrizations" not in name}


def expected_layers(model: nn.Module) -> list[str]:
    """Whatever looks like a GEMM's weight, so that one which no call shows is not forgotten."""
    modules = {id(module) for module in linear_modules(model).values()}
    names = []
    for prefix, module in model.named_modules():
        if id(module) in modules and has_sizes(module):
            names.append(prefix or ROOT)
        elif not is_no_gemm(module):
            for name, matrix in matrices_of(module).items():
                if (
                    is_named_like_a_weight(name)
                    and matrix.dim() <= 3
                    and min(matrix.shape[-2:]) > 1
                ):
                    experts = range(len(matrix)) if matrix.dim() == 3 else [None]
                    names += [layer_name(joined(prefix, name), each) for each in experts]
    return names


def parameters_of(model: nn.Module) -> list[str]:
    """As layers' names, of all that could be a GEMM's weight."""
    return [layer_name(name) for name, each in model.named_parameters() if each.dim() > 1]


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def layer_name(parameter: str, expert: int | None = None, *, part: Part | None = None) -> str:
    name = ROOT if parameter == "weight" else parameter.removesuffix(".weight")
    return name + f"[{expert}]" * (expert is not None) + str(part or "")


def stack_of(layer: str) -> str:
    """The name that an expert, or a part of a matrix, shares with the rest of its parameter."""
    return re.sub(r"(\[[\d:,]+\])+$", "", layer)


def decoded(tensor: Tensor) -> Tensor:
    """quanto passes activations on as codes and a scale."""
    return tensor.dequantize() if is_coded(tensor) else tensor


def is_coded(tensor: Tensor) -> bool:
    return pytree.is_wrapper_subclass(type(tensor)) and not is_master(tensor)


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def rows_of(tensor: Tensor) -> Tensor:
    return decoded(tensor).reshape(-1, tensor.shape[-1])
