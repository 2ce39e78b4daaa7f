"""Visiting each layer while a model runs, with the products of bare parameters among them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantcheck.harness.audit import state
from quantcheck.harness.audit.activations import Activations
from quantcheck.harness.audit.bare import BareProduct, Reference
from quantcheck.harness.audit.engine_modules import Experts, Normed
from quantcheck.harness.audit.fused.module import op_of
from quantcheck.harness.audit.fused_casts import FusedCasts
from quantcheck.harness.audit.grids import lies_on_a_grid
from quantcheck.harness.audit.layers import (
    Visit,
    is_master,
    is_named_like_a_weight,
    is_no_gemm,
    linear_modules,
)
from quantcheck.harness.audit.modules import ModuleLayer
from quantcheck.harness.audit.operands import Operands, operands_of
from quantcheck.harness.audit.origins import Origin, Origins
from quantcheck.harness.audit.routes import is_alike
from quantcheck.harness.audit.tape import Kind, Step, Tape
from quantcheck.harness.audit.taped_casts import cast_of
from quantcheck.harness.audit.writes import Again, Writer, Writes, encodes, repeater
from quantcheck.harness.compat import dispatch, functions, pytree
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.simulation import stand_ins

if TYPE_CHECKING:
    from quantcheck.harness.compat.triton.kernels import Launch

# It may give other rows for the output, with which the model then goes on.
Visitor = Callable[[Visit], Tensor | None]


@dataclass
class Sightings:
    """Of what has run, and was not visited."""

    called: set[str] = field(default_factory=set)  # modules that say that they are layers
    multiplied: set[str] = field(default_factory=set)  # parameters that have reached a product
    mixed: set[str] = field(default_factory=set)  # and those that have met other values elsewhere


class Watcher(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        visitor: Visitor,
        seen: Sightings,
        reference: Reference,
    ) -> None:
        super().__init__()
        self.visitor, self.seen, self._device = visitor, seen, device
        self.products = 0  # that were visited
        self.is_busy = False  # inside a layer, or its visit
        self.activations = Activations()
        self.layer_tape: Tape | None = None  # of a module's call
        self._model, self._origins, self._reference = model, Origins(model, seen.mixed), reference
        self._tape = Tape(model, self._origins.of)
        self._fused_casts = FusedCasts(self._tape)
        self._unfinished: dict[Step, BareProduct] = {}  # by their ends so far
        self._is_in_a_call = False  # of torch's, as when a tensor subclass handles it
        self._is_in_a_body = False  # of a custom operator with several layers
        self._put_off: list[Visit] | None = None  # inside an `autograd.Function` with a weight

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in linear_modules(self._model).items():
                ModuleLayer(name, module, self).hook(stack)
            for name, module in self._model.named_modules():
                if hasattr(module, "num_gemms") and hasattr(module, "weight0"):
                    Experts(name, module, self).hook(stack)
                elif op_of(module):
                    Normed(name, module, self).hook(stack)
            stack.enter_context(functions.around_autograd_functions(self._autograd_function))
            stack.enter_context(running_kernels(self._device, around=self._launch))
            stack.callback(self._tape.close)
            yield

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_busy:
            result = self.activations.run(func, args, kwargs)
            if self.layer_tape:
                self.layer_tape.record(func, _name_of(func), args, kwargs, result)
            return result
        if func is F.multi_head_attention_forward:  # which would hide its two layers
            with mock.patch.object(F, "has_torch_function", return_value=False), self:
                return func(*args, **kwargs)
        operator = dispatch.custom_operator(func)
        if operator and self._holds_layers(operator, args, kwargs):
            return self._body_of(operator, args, kwargs)
        self._is_in_a_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_in_a_call = False
        with self._busy():
            if operator and (written := dispatch.written_by(operator, args, kwargs)):
                given = pytree.tensors_in((args, kwargs))
                writes = Writes(self._tape, self._origins, given, written)
                self._written(writes, repeater(func, args, kwargs))
                return result
            return self._followed(func, _name_of(func), args, kwargs, result)

    def _holds_layers(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> bool:
        with self._busy():
            parameters = {each.parameter for each in self._parameters_in((args, kwargs))}
        return len(parameters) > 1 and dispatch.is_written_in_python(operator)

    def _body_of(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        is_simulated = stand_ins.thread.target and dispatch.has_python_body(operator)
        device = torch.device("cuda") if is_simulated else self._device
        outer, self._is_in_a_body = self._is_in_a_body, True
        try:
            with torch.no_grad(), self:
                return dispatch.run_body(operator, device, args, kwargs)
        finally:
            self._is_in_a_body = outer

    @contextlib.contextmanager
    def _launch(self, launch: "Launch") -> Iterator[None]:
        if self.is_busy or self._is_in_a_call:
            yield
            return
        with self._busy():
            given = [tensor for _, tensor in launch.tensors]
            writes = None if launch.is_timed else Writes(self._tape, self._origins, given)
            yield
            if writes:
                self._written(writes, launch.repeater())

    def _written(self, writes: Writes, again: Again) -> None:
        for function, name, args, result in writes.calls(again):
            self._followed(function, name, tuple(args), {}, result)

    def _followed(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        is_custom = dispatch.namespace_of(func) not in (None, "aten") or isinstance(func, Writer)
        is_a_product = Kind.of(name) is Kind.GEMM and isinstance(result, Tensor)
        if not is_a_product:
            self._origins.follow(name, args, kwargs, result)
        is_a_cast = is_custom and not isinstance(func, Writer) and encodes(args, result)
        self._tape.record(func, "quantise" if is_a_cast else name, args, kwargs, result)
        for each in pytree.tensors_in((args, kwargs)) if is_a_product else ():
            self._origins.trace(each, self._tape.step_of(each))
        weights = list(self._parameters_in((args, kwargs))) if is_custom or is_a_product else []
        if is_custom and not weights:
            self._fused_casts.unfuse((args, kwargs), result)
        if isinstance(result, Tensor) and result.numel():
            bare = self._begun(args, kwargs, result, is_custom) if weights else self._moved(result)
            if bare and (found := self._visited(bare, result)) is not None:
                return found
        elif is_a_product:
            return result
        ran = (each for each in weights if is_a_product or not is_no_gemm(each.owner))
        if isinstance(func, Writer):  # which may as well be a scan, with a matrix of decay rates
            ran = (each for each in ran if is_named_like_a_weight(each.parameter.split(".")[-1]))
        self.seen.multiplied.update(each.parameter for each in ran)
        return result

    def _autograd_function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """One that is a layer's product is judged whole, and so with its own backward pass."""
        if self.is_busy or self._is_in_a_call:
            return apply(*args, **kwargs)
        with self._busy():
            has_a_weight = any(self._parameters_in((args, kwargs)))
        outer, put_off = self._put_off, list[Visit]()
        self._put_off = put_off if has_a_weight else outer
        try:
            with self._tape.inside() as inner:
                result = apply(*args, **kwargs)
        finally:
            self._put_off = outer
        with self._busy():
            self._tape.record(apply, "apply", args, kwargs, result, inner)
            found = None
            if not has_a_weight:
                self._fused_casts.unfuse((args, kwargs), result)
            elif isinstance(result, Tensor) and result.numel():
                bare = self._begun(args, kwargs, result, is_opaque=True)
                if bare and _stands_for(bare, result, put_off, inner):
                    found = self._visited(replace(bare, was_seen_inside=bool(put_off)), result)
            for visit in (each for each in put_off if found is None or each.fault):
                self._visit(replace(visit, hides_gradients=True))
            return result if found is None else found

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def _parameters_in(self, arguments: object) -> Iterator[Origin]:
        matrices = (each for each in pytree.tensors_in(arguments) if each.squeeze().dim() > 1)
        return filter(None, map(self._origins.behind, matrices))

    def _begun(self, args: Any, kwargs: Any, result: Tensor, is_opaque: bool) -> BareProduct | None:
        product = self._tape.step_of(result)
        if not product.function:
            return None
        operands = operands_of(product, args, kwargs, self._origins, is_opaque=is_opaque)
        if operands is None or (is_opaque and is_no_gemm(operands.origin.owner)):
            return None
        if cast := cast_of(operands.input):
            self._tape.keep(operands.input.behind(cast.start))
        elif _was_quantised_unseen(operands):
            return None
        self._origins.forget(result)
        return BareProduct.of(operands, cast, product)

    def _moved(self, result: Tensor) -> BareProduct | None:
        """The unfinished product that this result continues."""
        if not self._unfinished:
            return None
        step = self._tape.step_of(result)
        ends = (each for each in step.parents if each in self._unfinished)
        end = next(ends, None)
        if end is None or not (bare := self._unfinished[end].followed(step)):
            return None
        del self._unfinished[end]
        return bare

    def _visited(self, bare: BareProduct, result: Tensor) -> Tensor | None:
        """What the model goes on with, or None if the product has not ended."""
        is_simple = bare.operands.is_plain and not bare.cast
        with contextlib.ExitStack() as stack:
            if not is_simple:
                stack.enter_context(state.random_state_kept(result.device))
                stack.callback(state.saved(bare.operands.origin.owner).restore)
            if not (visits := bare.visits(result, self._reference)):
                self._unfinished[bare.end] = bare
                return None
            outputs = before = bare.rows_of(result)
            for rows, visit, factors in visits:
                if (changed := self._visit(visit)) is not None:
                    changed = changed[: len(rows)]
                    changed = (changed if factors is None else changed * factors).to(outputs)
                    outputs = outputs.index_copy(0, rows.to(outputs.device), changed)
        self._tape.forget(result)
        if outputs is before:
            return result
        changed = bare.shaped_like(result, outputs)
        return result.copy_(changed) if bare.end.is_in_place else changed

    def _visit(self, visit: Visit) -> Tensor | None:
        if self._put_off is not None:
            self._put_off.append(visit)
            return None
        self.products += 1
        return self.visitor(replace(visit, hides_gradients=True) if self._is_in_a_body else visit)


def _name_of(func: Any) -> str:
    name = str(getattr(func, "__name__", ""))
    return func.__self__.__name__ if name == "__get__" else name.removesuffix(".default")


def _was_quantised_unseen(operands: Operands) -> bool:
    """Of an input with no cast on the tape. A kernel of the weight's owner may have made it."""
    x = operands.input.alive()
    if x is None or not (is_master(x) or operands.is_plain):
        return True
    return operands.origin.source is not None and lies_on_a_grid(x.reshape(-1, x.shape[-1]))


def _stands_for(
    bare: BareProduct, result: Tensor, visits: Sequence[Visit], inner: Sequence[Step]
) -> bool:
    """Whether an `autograd.Function` does nothing but the product that was seen inside it."""
    if not visits:  # it was in a kernel, unless the weight is used in another way
        weight = bare.operands.weight.alive()
        uses = (s for s in inner if any(each.alive() is weight for each in s.parents))
        others = (s for s in uses if s.reach and not isinstance(s.function, Writer))
        return any(s.kind is Kind.GEMM for s in inner) or not any(others)
    rows = bare.rows_of(result).detach().float()
    if bare.operands.is_routed and all(v.output.shape[1] == rows.shape[1] for v in visits):
        outputs = torch.cat([each.output for each in visits]).float()
        return is_alike(outputs.norm(dim=0), rows.norm(dim=0))  # in whatever order
    if len(visits) > 1 or visits[0].output.shape != rows.shape:
        return False
    bias = bare.operands.bias.alive() if bare.operands.bias and visits[0].bias is None else None
    return is_alike(visits[0].output.float() + (0.0 if bias is None else bias), rows)
