"""The model before it was quantised."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from quantcheck.harness.audit.factors import Factors
from quantcheck.harness.audit.grids import lies_on_a_grid
from quantcheck.harness.audit.layers import Visit, is_master, linear_modules, stack_of
from quantcheck.harness.compat import compiler, dispatch, pytree
from quantcheck.harness.spec.errors import UsageError

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.")
MISMATCH = "the original is not the model that this one was made from"


class Original:
    def __init__(self, given: object, model: nn.Module, layers: Collection[str]) -> None:
        self.module = compiler.uncompiled(given) if isinstance(given, nn.Module) else None
        tensors = self.module.state_dict() if self.module is not None else given
        if not isinstance(tensors, Mapping):
            kind = type(given).__name__
            raise UsageError(f"`original` must be a module or its state dict, not a {kind}")
        self._tensors = {_plain(n): t for n, t in tensors.items() if isinstance(t, Tensor)}
        own = {_plain(name): tensor for name, tensor in model.named_parameters()}
        weights = {_plain(stack_of(name)) for name in layers}
        weights |= {f"{name}.weight" for name in weights} | {"weight"}
        if layers and not weights & self._tensors.keys():
            theirs = next(iter(self._tensors), "no tensor")
            raise UsageError(f"{MISMATCH}: it has {theirs}, and no {next(iter(layers))}")
        with dispatch.unwatched():
            same = {
                name: is_unchanged(tensor, self._tensors[name])
                for name, tensor in own.items()
                if name not in weights and name in self._tensors and is_master(tensor)
            }
        tables = {name: each for name, each in same.items() if own[name].dim() > 1}
        tables = {n: each for n, each in tables.items() if each or not lies_on_a_grid(own[n])}
        if tables and not any(tables.values()):
            raise UsageError(f"{MISMATCH}: its {next(iter(tables))} has other values")
        norms = {n: each for n, each in same.items() if own[n].dim() == 1 and "weight" in n}
        with dispatch.unwatched():
            changed = ((own[n], self._tensors[n]) for n, is_same in norms.items() if not is_same)
            self.factors = Factors(moved_factors(changed) if is_rescaled([*norms.values()]) else ())
        # As where GPT-2's layers have been made into `nn.Linear`.
        self._may_be_transposed = any(
            tensor.dim() == 2 and module.in_features == len(tensor) != module.out_features
            for name, module in linear_modules(model).items()
            if hasattr(module, "in_features")
            and (tensor := self._tensors.get(_plain(f"{name}.weight"))) is not None
        )

    def matrices(self, visit: Visit) -> list[Tensor]:
        """With the sum last. A square one comes both ways round, if its layout is not known."""
        weight, shape = visit.weight, (visit.output.shape[1], visit.input.shape[1])
        if (tensor := self._tensors.get(self._name_of(visit))) is None:
            return []
        if not is_master(tensor):
            raise UsageError(f"{MISMATCH}: its {weight.parameter} is quantised already")
        tensor = next(iter(pytree.inner_tensors(tensor.detach()).values()))
        if weight.is_folded and weight.held is not None and tensor.shape == weight.held.shape:
            return [weight.as_matrix(tensor)]
        if weight.expert is not None and tensor.dim() == 3 and weight.expert < len(tensor):
            tensor = tensor[weight.expert]
        if weight.part and tensor.dim() == 2:
            tensor = tensor[weight.part.rows, weight.part.columns]
        if tensor.shape not in (shape, shape[::-1]):
            raise UsageError(
                f"{MISMATCH}: its {weight.parameter} is {list(tensor.shape)}, and the layer "
                f"multiplies by {list(shape)}"
            )
        return oriented(
            tensor, shape, None if self._may_be_transposed else weight.stored_transposed
        )

    def bias(self, visit: Visit) -> Tensor | None:
        name = self._name_of(visit)
        bias = (
            self._tensors.get("bias".join(name.rsplit("weight", 1))) if "weight" in name else None
        )
        if bias is None or bias.shape != visit.output.shape[1:]:
            return visit.bias
        if visit.bias is None:
            return bias if visit.adds_bias else None
        return visit.bias if self.factors else bias

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(_plain(name))

    def differs(self, name: str, parameter: Tensor) -> bool:
        """Where it has one of that name."""
        own = self.get(name)
        with dispatch.unwatched():
            return own is not None and not is_unchanged(parameter, own, rows=None)

    def lacks(self, visit: Visit) -> bool:
        return self._name_of(visit) not in self._tensors

    def _name_of(self, visit: Visit) -> str:
        """One that is quantised already counts only if there is no other."""
        names = [_plain(name) for name in (visit.weight.parameter, visit.weight.alias)]
        found = [name for name in names if name in self._tensors]
        return min(found or names, key=lambda n: n in found and not is_master(self._tensors[n]))


def oriented(matrix: Tensor, shape: tuple[int, int], transposed: bool | None) -> list[Tensor]:
    if shape[0] != shape[1]:
        return [matrix if matrix.shape == shape else matrix.t()]
    return [matrix, matrix.t()] if transposed is None else [matrix.t() if transposed else matrix]


def is_rescaled(norms_are_same: Sequence[bool]) -> bool:
    """By a method that moves factors between layers and norms, some in each block."""
    changed = len(norms_are_same) - sum(norms_are_same)
    return changed > max(len(norms_are_same) / 4, 1)


def moved_factors(norms: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """By which each norm's weight is smaller than its original, and so the next layer's larger."""
    pairs = ([each.detach().cpu().double() for each in pair] for pair in norms)
    return [theirs / ours if ours.shape == theirs.shape else ours for ours, theirs in pairs]


def is_unchanged(tensor: Tensor, original: Tensor, rows: int | None = 256) -> bool:
    """But for its dtype, in its first rows."""
    if tensor.shape != original.shape or not is_master(original):
        return False
    ours, theirs = (torch.atleast_1d(each.detach())[:rows].cpu() for each in (tensor, original))
    coarser = min(ours.dtype, theirs.dtype, key=lambda dtype: -torch.finfo(dtype).eps)
    return torch.equal(ours.to(coarser), theirs.to(coarser))


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)
