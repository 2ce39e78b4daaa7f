"""What the modules share: their parameters, their quantisers, and the way from a call to an op."""

import copy
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantcheck.reference_impl import fallback
from quantcheck.reference_impl.autocast import gradient_update, resolve_recipe
from quantcheck.reference_impl.collectives import replicate
from quantcheck.reference_impl.compat import eager_only, group_named, has_default_device
from quantcheck.reference_impl.custom_op.op import CustomOp, Stash
from quantcheck.reference_impl.distributed import DistributedWeight, shard
from quantcheck.reference_impl.modules import arguments
from quantcheck.reference_impl.modules.gate import compile_unsupported_reason
from quantcheck.reference_impl.modules.layer import Layer, WgradSink
from quantcheck.reference_impl.modules.parallel import Split
from quantcheck.reference_impl.modules.scaling import for_this_call
from quantcheck.reference_impl.modules.stateful import StatefulModule
from quantcheck.reference_impl.modules.weight_cache import WeightCache
from quantcheck.reference_impl.modules.wgrad import wgrad_sink
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.recipes import Quantizers, Recipe
from quantcheck.reference_impl.settings import OperandHook, settings
from quantcheck.reference_impl.tensor import (
    QuantizedTensor,
    quantize_with,
    quantized_parameter,
    wants_gradient,
)

InitMethod = Callable[[Tensor], object]
_Args = TypeVar("_Args")
_INIT_STD = 0.023
_ROLES = Quantizers._fields


@dataclass
class Call:
    """What holds for every GEMM of one call."""

    recipe: Recipe | None
    dtype: torch.dtype
    device: torch.device
    is_first_microbatch: bool | None


class BaseModule(StatefulModule):
    """A subclass's `forward` passes its arguments to `_dispatch`, which calls its `_forward`.

    A GEMM is known by a pattern for its names: "fc1_{}" has the parameters `fc1_weight` and
    `fc1_bias`, and the quantisers "fc1_input", "fc1_weight" and "fc1_grad_output".
    """

    compiles_weight_caching: ClassVar[bool] = False
    compiles_delayed_scaling: ClassVar[bool] = True

    def __init__(
        self,
        *,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        name: str | None,
    ) -> None:
        super().__init__()
        self.use_bias, self.return_bias, self.name = bias, return_bias, name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.fsdp_group: dist.ProcessGroup | None = None
        self._splits: dict[str, Split | None] = {}
        self._weight_cache = WeightCache()
        self._wgrad_queue: list[Callable[[], None]] = []

    def backward_dw(self) -> None:
        """Run the weight-gradient GEMMs that `delay_wgrad_compute` has put off, oldest first."""
        with torch.no_grad():
            while self._wgrad_queue:
                self._wgrad_queue.pop(0)()

    def init_scaling_state(self, recipe: Recipe | str) -> None:
        """Make the histories that a first call would, so that this call can be compiled."""
        if (resolved := resolve_recipe(recipe)) is not None:
            for names, role in itertools.product(self._gemms, _ROLES):
                self._quantizer(resolved, names.format(role), role, self.own_parameters()[0].device)

    def has_scaling_state(self, recipe: Recipe, device: torch.device) -> bool:
        return self._scaling.holds(
            [n.format(r) for n in self._gemms for r in _ROLES], recipe, device
        )

    def own_parameters(self) -> list[Tensor]:
        return list(self._named_tensors().values())

    def own_unsupported_reason(self, **arguments: Any) -> str | None:
        """The fallbacks that only this module has, given `forward`'s other arguments."""
        return None

    def _add_gemm(
        self,
        names: str,
        shape: tuple[int, int],
        init_method: InitMethod | None,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        split: Split | None = None,
    ) -> None:
        shape, self._splits[names] = split.weight_shape(*shape) if split else shape, split
        if split:
            self.hold_a_share(group_named(split.group).rank(), split.size)
        values = torch.empty(shape, dtype=dtype, device=default_device(device))
        (init_method or functools.partial(nn.init.normal_, std=_INIT_STD))(values)
        recipe = settings.weight_recipe
        if recipe is None:
            weight = nn.Parameter(values)
        else:
            arguments.require_features(recipe, shape)
            quantizer = self._quantizer(recipe, names.format("weight"), "weight", values.device)
            weight = quantized_parameter(quantizer, values, settings.keep_initial_weights)
        self._gemms.append(names)
        setattr(self, names.format("weight"), weight)
        if self.use_bias:
            setattr(self, names.format("bias"), nn.Parameter(values.new_zeros(shape[0])))
        else:
            self.register_buffer(names.format("bias"), values.new_empty(0), persistent=False)

    @abstractmethod
    def _forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def _dispatch(self, inp: Tensor, **arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            reason = compile_unsupported_reason(self, inp, **arguments)
            if reason is None:
                return self._forward(inp, **arguments)
            fallback.fall_back_to_eager(reason)
        return self._forward_eagerly(inp, arguments)

    @eager_only
    def _forward_eagerly(self, inp: Tensor, arguments: dict[str, Any]) -> Any:
        if settings.left_graph and (reason := compile_unsupported_reason(self, inp, **arguments)):
            fallback.report_fallback(reason)
        return self._forward(inp, **arguments)

    def _begin(self, inp: Tensor, is_first_microbatch: bool | None) -> Call:
        dtype = arguments.activation_dtype(inp, self._named_tensors())
        return Call(settings.recipe, dtype, inp.device, is_first_microbatch)

    def _layer(
        self,
        call: Call,
        names: str,
        shape: tuple[int, int],
        *,
        tokens: int | None,
        needs_dgrad: bool,
        add_bias: bool,
        parameters: tuple[Tensor, Tensor] | None = None,
    ) -> Layer:
        """One GEMM, ready for an op. Pass `tokens=None` if the op pads them itself.

        `parameters` stands in for the weight and the bias that `names` would find.
        """
        name, recipe, split = names.format("weight"), call.recipe, self._splits[names]
        parameter, bias = parameters or (getattr(self, name), getattr(self, names.format("bias")))
        weight = parameter.whole() if isinstance(parameter, DistributedWeight) else parameter
        arguments.require_shape(name, weight, shape)
        if not isinstance(weight, QuantizedTensor):
            weight = weight.to(call.dtype)
        bias = bias.to(call.dtype) if self.use_bias else None
        if bias is not None:
            arguments.require_shape(names.format("bias"), bias, shape[:1])
        needs_wgrad, needs_bias_grad = wants_gradient(parameter), add_bias and wants_gradient(bias)
        if recipe is not None:
            if needs_dgrad or needs_wgrad or needs_bias_grad:
                arguments.require_trainable(recipe)
            arguments.require_features(recipe, shape)
            if needs_wgrad and tokens is not None:
                fewest = min(tokens, split.output_tokens(tokens)) if split else tokens
                arguments.require_tokens(recipe, fewest)
        quantizers = self._quantizers(call, names)
        return Layer(
            weight=weight,
            bias=bias if add_bias else None,
            cached=self._cached(call, name, weight, quantizers),
            quantizers=quantizers,
            dtype=call.dtype,
            fast_accumulation=recipe is not None and recipe.fast_forward_accumulation,
            needs_dgrad=needs_dgrad,
            needs_wgrad=needs_wgrad,
            needs_bias_grad=needs_bias_grad,
            split=split,
            backward_override=recipe.backward_override if recipe else None,
            hook=_labelled(settings.operand_hook, names),
            wgrad_sink=self._wgrad_sink(call, parameter) if needs_wgrad else None,
        )

    def _run(self, op: CustomOp[_Args, Any], args: _Args, outputs: int = 1) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return op.traced(args, outputs)
        stashes: list[Stash] = []
        if self.fsdp_group is not None:
            stashes.append(functools.partial(shard, self.fsdp_group))
        if settings.offload:
            stashes.append(_to_host)
        return op.eager(args, stashes, gradient_update())

    def _returned_bias(self, call: Call, names: str) -> Tensor:
        """Under sequence parallelism, a row-parallel one is added to this rank's tokens alone."""
        bias, split = getattr(self, names.format("bias")).to(call.dtype), self._splits[names]
        is_partial = self.use_bias and split and split.sequence and split.mode == "row"
        returned: Tensor = replicate(bias, split.group) if split and is_partial else bias
        return returned

    def _quantized_output(self, call: Call, output: Tensor) -> Tensor:
        if call.recipe is None:
            raise ValueError("fp8_output needs a recipe: call the module inside autocast")
        if output.numel() == 0:
            return output
        quantizer = self._quantizer(call.recipe, "output", "input", call.device)
        quantizer = for_this_call(quantizer, False, settings.amax_group)
        return quantize_with(quantizer, output, columnwise=False)

    def _quantizers(self, call: Call, names: str) -> Quantizers | None:
        recipe = call.recipe
        if recipe is None:
            return None
        if recipe.constants is not None:
            return recipe.constants
        split = self._splits[names]
        group = f"{settings.amax_group} {split.group}" if split else settings.amax_group
        if torch.compiler.is_compiling():
            return self._scaling.linked(names, group)
        owned = {r: self._quantizer(recipe, names.format(r), r, call.device) for r in _ROLES}
        self._bind_weight(names.format("weight"))
        return Quantizers(*(for_this_call(owned[r], r == "grad_output", group) for r in _ROLES))

    def _quantizer(self, recipe: Recipe, name: str, role: str, device: torch.device) -> Quantizer:
        if recipe.constants is not None:
            quantizer: Quantizer = getattr(recipe.constants, role)
            return quantizer
        if self._scaling.adopt(recipe):
            self._weight_cache = WeightCache()
        return self._scaling.quantizer(name, role, device)

    def _bind_weight(self, name: str) -> None:
        """Have a quantised weight's updates cast by this module's quantiser, wherever it now is."""
        weight = getattr(self, name, None)
        if isinstance(weight, QuantizedTensor) and name in self._scaling.quantizers:
            quantizer = self._scaling.quantizer(name, "weight", weight.device)
            if quantizer.stores_like(weight.quantizer):
                weight.quantizer = quantizer

    def _cached(
        self, call: Call, name: str, weight: Tensor, quantizers: Quantizers | None
    ) -> list[QuantizedMatrix]:
        first = call.is_first_microbatch
        if call.recipe is None or quantizers is None:
            if first:
                self._weight_cache.forget(name)
            return []
        if isinstance(weight, QuantizedTensor):
            require_stored_by(quantizers.weight, weight, name)
            return []
        if first is None:
            return []
        return self._weight_cache.copies(name, weight, quantizers.weight, call.recipe.key, first)

    def _wgrad_sink(self, call: Call, parameter: Tensor) -> WgradSink | None:
        if not (self.fuse_wgrad_accumulation or self.delay_wgrad_compute):
            return None
        return wgrad_sink(
            parameter,
            call.dtype,
            into_main_grad=self.fuse_wgrad_accumulation,
            first_microbatch=bool(call.is_first_microbatch),
            queue=self._wgrad_queue if self.delay_wgrad_compute else None,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            # `to_empty` on the same device gives a plain tensor, of values not fit to quantise.
            lost = isinstance(tensor, QuantizedTensor) and not isinstance(result, QuantizedTensor)
            return tensor if lost else result

        super()._apply(convert, recurse)
        for name in self._quantized_weights():
            self._bind_weight(name)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        # The copy shares the process group, and owes none of the original's gradients.
        memo[id(self.fsdp_group)], memo[id(self._wgrad_queue)] = self.fsdp_group, []
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def default_device(device: torch.device | str | None) -> torch.device | str:
    if device is not None:
        return device
    if has_default_device():
        return torch.get_default_device()
    return "cuda" if torch.cuda.is_available() else "cpu"


def require_stored_by(quantizer: Quantizer, tensor: QuantizedTensor, name: str) -> None:
    if not quantizer.stores_like(tensor.quantizer):
        raise ValueError(
            f"{name} was quantised under another recipe: "
            "pass autocast the recipe that it was quantised with"
        )


def _labelled(hook: OperandHook | None, names: str) -> OperandHook | None:
    if hook is None or names == "{}":
        return hook
    label = names.format("").strip("_")
    return lambda name, tensor: hook(f"{label}.{name}", tensor)


def _to_host(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    device = tensor.device
    host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    # Both copies are queued on the stream that computes, so neither needs to block.
    host.copy_(tensor, non_blocking=True)
    return host, lambda kept: kept.to(device, non_blocking=True)
