"""One forward and one backward function, reached through custom ops or, eagerly, directly."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from quantcheck.reference_impl.compat import saved_unversioned, without_autocast
from quantcheck.reference_impl.custom_op.plan import Packed, Plan, Reader, links_in, plan_for
from quantcheck.reference_impl.custom_op.spec import spec_like
from quantcheck.reference_impl.quantizers.delayed import advance
from quantcheck.reference_impl.tensor import QuantizedTensor


class _Backward(Protocol):
    grad_outputs: list[Tensor]


_Args = TypeVar("_Args")
_Saved = TypeVar("_Saved", bound=_Backward)
Gradients = Sequence[Tensor | None]
# Takes a saved activation, and gives what to keep in its place and the way back from that.
Stash = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], Tensor]]]

_SCHEMA = "(Tensor[] tensors, SymInt[] sizes, str layout) -> Tensor[]"


@dataclass
class _Gradient:
    """A gradient has its input's shape and dtype, so backward needs no fake of its own."""

    shape: list[int]
    dtype: torch.dtype

    def conform(self, gradient: Tensor) -> Tensor:
        return gradient.to(self.dtype).contiguous().view(self.shape)


_GRADIENTS = plan_for(list[_Gradient | None])
# Saved tensors travel flat, beside their shapes. A dimension such as ceil(tokens / 128) would
# otherwise need one graph for when it is 1 and another for when it is not.
_SHAPES = plan_for(list[list[int]])


class CustomOp(Generic[_Args, _Saved]):
    """Registers `quantcheck::<name>` and `quantcheck::<name>_backward`.

    `forward(args)` returns its outputs, which are new contiguous tensors, and backward's dataclass
    with `grad_outputs` left empty. An input or an output that it saves is not stored again.
    `fake` does the same on `TensorSpec`s. `backward(saved)` returns a gradient for each
    `Differentiable` input, which may be None if that input does not require one.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[[_Args], tuple[list[Tensor], _Saved]],
        fake: Callable[[_Args], tuple[list[Tensor], _Saved]],
        backward: Callable[[_Saved], Gradients],
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        self.forward, self.fake, self.backward = forward, fake, backward
        self.args_plan, self.saved_plan = _plan_of_argument(forward), _plan_of_argument(backward)
        self.forward_op = torch.library.custom_op(
            f"quantcheck::{name}", self._forward_kernel, mutates_args=(), schema=_SCHEMA, tags=tags
        )
        self.forward_op.register_fake(self._forward_fake)
        self.forward_op.register_autograd(self._differentiate, setup_context=self._setup_context)
        self.forward_op.register_torch_dispatch(QuantizedTensor, self._open_quantized)
        # Gradients may be rounded stochastically, so the compiler must not merge or repeat calls.
        self.backward_op = torch.library.custom_op(
            f"quantcheck::{name}_backward",
            self._backward_kernel,
            mutates_args=(),
            schema=_SCHEMA,
            tags=[torch.Tag.nondeterministic_seeded, *tags],
        )
        self.backward_op.register_fake(self._backward_fake)

    def traced(self, args: _Args, outputs: int = 1) -> list[Tensor]:
        """The call to make while compiling.

        After its `outputs` the op returns what it saves, and then the amax for each link. Autograd
        takes no op that writes to its arguments, so `advance` writes those to the histories.
        """
        packed = pack(self.args_plan, args)
        results: list[Tensor] = self.forward_op(packed.tensors, packed.sizes, packed.layout())
        for index, link in enumerate(packed.links):
            if not link.is_for_backward:
                advance(*link, results[index - len(packed.links)])
        return results[:outputs]

    def eager(
        self,
        args: _Args,
        stashes: Sequence[Stash] = (),
        epilogue: Callable[[], None] | None = None,
    ) -> list[Tensor]:
        """The same call without the dispatcher, which lets `args` hold any object.

        `epilogue` is called at the end of the op's backward.
        """
        packed = pack(self.args_plan, args)
        inputs = [None if slot is None else packed.tensors[slot] for slot in packed.differentiable]
        with without_autocast(packed.tensors[0].device):
            if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
                return list(_Eager.apply(self, args, stashes, epilogue, *inputs))
            with torch.no_grad():
                return self.forward(args)[0]

    def run_backward(self, saved: _Saved, grad_outputs: Sequence[Tensor]) -> Gradients:
        # A sum's order, and so its last bit, would otherwise depend on who made the gradient.
        saved.grad_outputs = [gradient.contiguous() for gradient in grad_outputs]
        with without_autocast(saved.grad_outputs[0].device):
            return self.backward(saved)

    def _forward_kernel(self, tensors: list[Tensor], sizes: list[int], layout: str) -> list[Tensor]:
        with without_autocast(tensors[0].device):
            outputs, new, _ = self._results(self.forward, tensors, sizes, layout)
        return _unshared([*outputs, *(tensor.contiguous().view(-1) for tensor in new)], tensors)

    def _forward_fake(self, tensors: list[Tensor], sizes: list[int], layout: str) -> list[Tensor]:
        specs = [spec_like(tensor) for tensor in tensors]
        outputs, new, _ = self._results(self.fake, specs, sizes, layout)
        return [spec.allocate() for spec in outputs] + [spec.allocate(flat=True) for spec in new]

    def _results(
        self, function: Callable[[_Args], Any], inputs: list[Any], sizes: list[int], layout: str
    ) -> tuple[list[Any], list[Any], Packed]:
        """The outputs, the other tensors that the op must return, and all that backward takes."""
        outputs, saved = function(self.args_plan.unpack(source := Reader(inputs, sizes, layout)))
        packed = pack(self.saved_plan, saved, opened=True)
        # An op may return neither an input nor one tensor twice.
        known = {id(tensor) for tensor in (*inputs, *outputs)}
        new = {id(tensor): tensor for tensor in packed.tensors if id(tensor) not in known}
        amaxes: list[Any] = [each.amax_history for each in source.recorders]
        if function is self.fake:
            amaxes = [spec_like(each, (1,)) for each in amaxes]
        return outputs, [*new.values(), *amaxes], packed

    def _opened(self, tensors: list[Tensor], sizes: list[int], layout: str) -> Packed:
        args = self.args_plan.unpack(Reader(tensors, sizes, layout))
        return pack(self.args_plan, args, opened=True)

    def _open_quantized(self, cls: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Autograd has seen the subclass by now. The compiler and the kernel see its parts."""
        opened = self._opened(*args)
        return op(opened.tensors, opened.sizes, opened.layout())

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        # The fake says where each saved tensor is: among the results, or among the inputs.
        opened = self._opened(*inputs)
        specs = [spec_like(tensor) for tensor in opened.tensors]
        outputs, new, saved = self._results(self.fake, specs, opened.sizes, opened.layout())
        tensor_for = dict(zip([*specs, *outputs, *new], [*opened.tensors, *output], strict=True))
        # Another microbatch's backward pass may write to a link, which autograd would refuse.
        ctx.state = {s: saved_unversioned(tensor_for[s]) for link in saved.links for s in link[:2]}
        ctx.save_for_backward(*(tensor_for[s] for s in saved.tensors if s not in ctx.state))
        ctx.mark_non_differentiable(*output[len(outputs) :])
        ctx.set_materialize_grads(False)
        ctx.saved, ctx.outputs = saved, outputs

        tensors, sizes, _ = inputs
        slots = pack(self.args_plan, self.args_plan.unpack(Reader(*inputs))).differentiable
        ctx.wanted = [_gradient_for(None if slot is None else tensors[slot]) for slot in slots]
        ctx.slots = [slot for slot, wanted in zip(slots, ctx.wanted, strict=True) if wanted]
        # torch takes an empty list for a list of tensors, and expects one back.
        ctx.tensor_count, ctx.sizes_gradient = len(tensors), None if sizes else []

    def _differentiate(self, ctx: Any, grad_results: Gradients) -> tuple[Any, ...]:
        grad_outputs = [
            spec.allocate().zero_() if gradient is None else gradient
            for spec, gradient in zip(ctx.outputs, grad_results, strict=False)
        ]
        packed = Packed()
        _GRADIENTS.pack(ctx.wanted, packed)
        _SHAPES.pack([spec.shape for spec in ctx.saved.tensors], packed)
        packed.sizes += ctx.saved.sizes
        packed.tokens += ctx.saved.tokens
        rest = iter(ctx.saved_tensors)
        tensors = [ctx.state[s] if s in ctx.state else next(rest) for s in ctx.saved.tensors]
        gradients = self.backward_op([*tensors, *grad_outputs], packed.sizes, packed.layout())
        for scale, history, settings in reversed(ctx.saved.links):
            advance(ctx.state[scale], ctx.state[history], settings, gradients.pop())
        by_slot = dict(zip(ctx.slots, gradients, strict=True))
        return [by_slot.get(slot) for slot in range(ctx.tensor_count)], ctx.sizes_gradient, None

    def _backward_kernel(
        self, tensors: list[Tensor], sizes: list[int], layout: str
    ) -> list[Tensor]:
        source = Reader([], sizes, layout)
        wanted, shapes = _GRADIENTS.unpack(source), _SHAPES.unpack(source)
        source.tensors = map(Tensor.view, tensors, shapes)
        gradients = self.run_backward(self.saved_plan.unpack(source), tensors[len(shapes) :])
        pairs = zip(wanted, gradients, strict=True)
        results = [form.conform(gradient) for form, gradient in pairs if form]
        return _unshared([*results, *(each.amax_history for each in source.recorders)], tensors)

    def _backward_fake(self, tensors: list[Tensor], sizes: list[int], layout: str) -> list[Tensor]:
        wanted = _GRADIENTS.unpack(Reader([], sizes, layout))
        forms = [*filter(None, wanted), *[_Gradient([1], torch.float32)] * links_in(layout)]
        return [tensors[-1].new_empty(form.shape, dtype=form.dtype) for form in forms]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        op: CustomOp[Any, Any],
        args: object,
        stashes: Sequence[Stash],
        epilogue: Callable[[], None] | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        outputs, saved = op.forward(args)
        packed = pack(op.saved_plan, saved, opened=True)
        ctx.ways_back = []
        for stash in stashes:
            for slot in packed.activations:
                packed.tensors[slot], way_back = stash(packed.tensors[slot])
                ctx.ways_back.append((slot, way_back))
        ctx.save_for_backward(*packed.tensors)
        ctx.op, ctx.sizes, ctx.tokens, ctx.epilogue = op, packed.sizes, packed.tokens, epilogue
        ctx.wanted = [_gradient_for(tensor) for tensor in inputs]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        for slot, way_back in reversed(ctx.ways_back):
            tensors[slot] = way_back(tensors[slot])
        saved = ctx.op.saved_plan.unpack(Reader(tensors, ctx.sizes, ctx.tokens))
        computed = ctx.op.run_backward(saved, grad_outputs)
        gradients = [
            wanted.conform(gradient) if wanted and gradient is not None else None
            for wanted, gradient in zip(ctx.wanted, computed, strict=True)
        ]
        if ctx.epilogue is not None:
            ctx.epilogue()
        return None, None, None, None, *gradients


def pack(plan: Plan, value: object, *, opened: bool = False) -> Packed:
    packed = Packed(opened=opened)
    plan.pack(value, packed)
    return packed


def _plan_of_argument(function: Callable[..., object]) -> Plan:
    (annotation,) = (hint for n, hint in typing.get_type_hints(function).items() if n != "return")
    return plan_for(annotation)


def _gradient_for(tensor: Tensor | None) -> _Gradient | None:
    if tensor is None or not tensor.requires_grad:
        return None
    return _Gradient(list(tensor.shape), tensor.dtype)


def _unshared(results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Copy each result that shares memory with an input or another result: the schema says none."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    for index, result in enumerate(results):
        address = result.untyped_storage().data_ptr()
        if address in taken or result.storage_offset():
            results[index] = result.clone()
        taken.add(address)
    return results
