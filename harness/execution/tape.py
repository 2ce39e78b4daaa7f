"""A CUDA graph's stand-in: record the operators of one call, then replay only those."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, objects, pytree
from quantcheck.harness.execution.device import generation_of
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.host_tensors import COPIED, HostTensors
from quantcheck.harness.execution.instance import Instance, Observation
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.targets.grouped_rules import reads_offsets
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.errors import calling_line

_aten = torch.ops.aten
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)
_SPOKEN = {
    _aten._local_scalar_dense.default: "a tensor's value (.item(), bool() or float())",
    _aten.lift_fresh.default: COPIED,
}
# On CPU tensors these reach no dispatch mode.
_HOST_METHODS = ("tolist", "numpy", "cpu")


class Tape(Watcher):
    """`hazards` holds what would synchronise with the host, and the subject's line where known."""

    def __init__(self, device: torch.device, *, keeps: bool = True) -> None:
        """Unless it `keeps` each operator with its tensors, it only finds the hazards."""
        super().__init__(device)
        self._keeps = keeps
        self.hazards: dict[tuple[str, str | None], None] = {}
        self.around_the_call = False
        self._steps: list[tuple[Any, ...]] = []
        self._sizes: list[tuple[torch.UntypedStorage, int]] = []
        self._hosted = HostTensors(self._note)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in _HOST_METHODS:
                stack.enter_context(mock.patch.object(Tensor, name, self._spy(name)))
            stack.enter_context(running_kernels(self.device, self._launched))
            stack.callback(self._hosted.forget)
            stack.enter_context(self)
            yield

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        follows = self.device.type == "cpu" and not self.around_the_call
        if follows and self._hosted.runs_there(operator, args, kwargs, result):
            return result  # a graph keeps the value that it was recorded with
        if self._synchronises(operator, args, kwargs, result):
            self._note(_SPOKEN.get(operator, str(operator)))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._keep(operator, args, kwargs, result)
        return result

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        if objects.is_collective(operator):
            result = _to_its_end(operator, *args, **kwargs)
            self._keep(functools.partial(_to_its_end, operator), args, kwargs, result)
            return result
        start, result = len(self._steps), run()
        if objects.has_native_body(operator, self.device):  # it can only be replayed whole
            del self._steps[start:]
            self._keep(operator, args, kwargs, result)
        return result

    def _keep(self, operator: Callable[..., Any], *call: Any) -> None:
        if not self._keeps:
            return
        self._steps.append((operator, *pytree.map_tensors(Tensor.detach, call)))
        storages = (each for t in pytree.tensors_in(call) for each in pytree.storages_of(t))
        self._sizes += ((each, each.nbytes()) for each in storages)

    @property
    def has_lost_memory(self) -> bool:
        """As FSDP frees a gathered weight in place. A replay would then crash."""
        return any(storage.nbytes() < size for storage, size in self._sizes)

    @torch.no_grad()
    def replay(self) -> None:
        for operator, args, kwargs, recorded in self._steps:
            fresh = pytree.tensors_in(operator(*args, **kwargs))
            for old, new in zip(pytree.tensors_in(recorded), fresh, strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def _launched(self, launch: Any, compiled: object) -> None:
        if any(tensor in self._hosted for _, tensor in launch.tensors):
            self._note(COPIED)
        self._steps.append((launch.interpret, (), {}, None))

    def _synchronises(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, result: Any
    ) -> bool:
        devices = {tensor.device.type for tensor in pytree.tensors_in(args)}
        if self.device.type not in devices | {t.device.type for t in pytree.tensors_in(result)}:
            return False
        if operator in (_aten._to_copy.default, _aten.copy_.default):
            return len(devices | {result.device.type}) > 1
        if operator is _aten._grouped_mm.default:
            given = {name: v for name, v, _ in dispatch.declared_arguments(operator, args, kwargs)}
            return reads_offsets(given, generation_of(self.device))
        if operator in _INDEXING:
            # One value under one mask is a `masked_fill`, in eager mode and for Inductor.
            fills = len(args) > 2 and args[2].numel() == len(args[1]) == 1
            return not fills and any(i is not None and i.dtype == torch.bool for i in args[1])
        if operator is _aten.lift_fresh.default and result.is_cpu and not result.dim():
            return not self.around_the_call  # outside the graph it never matters
        if operator is _aten.repeat_interleave.Tensor:
            return kwargs.get("output_size") is None
        return operator in _SPOKEN or bool(_SYNCING_TAGS & set(operator.tags))

    def _spy(self, name: str) -> Callable[..., Any]:
        real = getattr(Tensor, name)

        def spy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            on_device = tensor.device.type == self.device.type and tensor not in self._hosted
            if dispatch.current_dispatch_mode() is self and on_device:
                self._note(f".{name}()")
            return real(tensor, *args, **kwargs)

        return spy

    def _note(self, what: str) -> None:
        self.hazards[what, calling_line("_record")] = None


def _to_its_end(collective: dispatch.Operator, *args: Any, **kwargs: Any) -> Any:
    objects.finish(result := collective(*args, **kwargs))
    return result


class Replay:
    """A call recorded on fixed buffers. `run` refills them and replays, as a CUDA graph would."""

    def __init__(self, instance: Instance, inputs: Inputs) -> None:
        self._instance = instance
        self._staged = instance.stage(inputs)
        self.tape = Tape(instance.case.device)
        self._results = self._record()
        instance.observe(inputs, self._results)

    def _record(self) -> dict[str, Any]:
        hooks, tape = self._instance.hooks, self.tape

        def marking(function: Callable[..., Any], around: bool) -> Callable[..., Any]:
            def marked(*args: Any, **kwargs: Any) -> Any:
                with mock.patch.object(tape, "around_the_call", around):
                    return function(*args, **kwargs)

            return marked

        def around(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            assert hooks.around is not None
            return marking(hooks.around, True)(marking(call, False), *args, **kwargs)

        marked = replace(hooks, around=around) if hooks.around else hooks
        with tape.recording(), mock.patch.object(self._instance, "hooks", marked):
            return self._instance.step(self._staged)

    def _replay(self) -> None:
        self.tape.replay()

    @torch.no_grad()
    def run(self, inputs: Inputs) -> Observation:
        sample = inputs.given
        self._instance.load_params(sample)
        buffers = pytree.tensors_in((self._staged.tensors, dict(self._staged.grads)))
        values = pytree.tensors_in((sample.args, dict(sample.grads)))
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)
        self._replay()
        return self._instance.observe(inputs, self._results)
