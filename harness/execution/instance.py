"""One built subject, and the calls made to it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantcheck.harness.compat import collectives, dispatch, pytree
from quantcheck.harness.execution.probes import Probes
from quantcheck.harness.execution.ranks import Ranks
from quantcheck.harness.ops.base import Sample
from quantcheck.harness.ops.real_sizes import sampled
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.sharding import Sharding
from quantcheck.harness.oracle.chain.activations import Own
from quantcheck.harness.oracle.chain.graph import Choice, Picks
from quantcheck.harness.oracle.verdict import Encoded
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.subject import Case, Hooked, Scaled

# Each output and gradient by name. A subject may return anything, or leave a gradient unset.
Results = dict[str, Any]


@dataclass
class Fit:
    """Where an instance rounded in its last call that passed. A chain's next search starts here."""

    spelling: Own = Own()  # noqa: RUF009  (of its activation)
    # The first that any instance of its kind has shown, which holds until it shows its own.
    usual: dict[Choice, int] = field(default_factory=dict)
    _own: Picks | None = None

    @property
    def picks(self) -> Picks:
        return dict(self.usual) if self._own is None else self._own

    def settle(self, picks: Picks) -> None:
        self._own = picks
        if not self.usual:
            self.usual.update(picks)


@dataclass(frozen=True, eq=False)
class Observation:
    """One call's results, on the CPU."""

    inputs: Inputs
    results: Mapping[str, Any]
    previous: "Observation | None" = None  # the last step that delayed scaling has recorded
    earlier: tuple[Inputs, ...] = ()  # of every call that its instance had before
    fit: Fit = field(default_factory=Fit)  # its instance's
    places: str = ""  # at a real size: words for the part of the results that is kept
    clears_history: bool = False  # for later steps, those before this one have left the window
    ranks: Ranks = field(default_factory=Ranks)
    # By rank: its copies of the results that all ranks have, where those differ from the first's.
    replicas: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Staged:
    """A sample on the device, and the call's arguments that are made from it."""

    inputs: Inputs
    tensors: tuple[Tensor, ...]
    grads: Mapping[str, Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Instance:
    def __init__(
        self,
        case: Case,
        hooks: Hooked,
        call: Callable[..., Any],
        probes: Probes,
        fit: Fit,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self.case, self.hooks, self.call, self._probes = case, hooks, call, probes
        self._last_step: Observation | None = None
        self._calls: list[Inputs] = []
        self._fit = fit

    def run(self, inputs: Inputs) -> Observation:
        """Update the parameters in place, then run forward and backward."""
        return self.observe(inputs, self.step(self.stage(inputs)))

    def stage(self, inputs: Inputs) -> Staged:
        sample = inputs.given
        self.load_params(sample)
        if isinstance(self.hooks.call, torch.nn.Module):
            self.hooks.call.train(inputs.trains)
        return staged_on(self.case.device, inputs, sample)

    @torch.no_grad()
    def load_params(self, sample: Sample) -> None:
        """Only real updates are written, so that a subject's weight cache does get used."""
        for name, value in sample.params.items():
            held = self.case.params[name]
            if not held.is_meta and not same_bits(held.cpu(), value):
                held.copy_(value)

    def step(self, staged: Staged) -> Results:
        return self.backward(staged, self.forward(staged))

    def forward(self, staged: Staged, *, checkpointed: bool = False) -> Results:
        for tensor in self._differentiable(staged).values():
            tensor.grad = None
        call, setting = self.call, staged.inputs.setting
        if checkpointed:
            call = functools.partial(checkpoint, call, use_reentrant=False)
        if self.hooks.around:
            call = functools.partial(self.hooks.around, call)
        with torch.set_grad_enabled(staged.inputs.trains), contextlib.ExitStack() as stack:
            stack.enter_context(self.ranks.together("the forward pass"))
            stack.enter_context(self.hooks.context())
            stack.enter_context(self._probes.recording())
            if setting.variant.autocast:
                stack.enter_context(torch.autocast(self.case.device.type, setting.dtype))
            returned = collectives.plain(call(*staged.args, **staged.kwargs))
        if self.ranks.mesh and collectives.is_a_dtensor(returned):
            raise TypeError("the call must return this rank's share: end it with .to_local()")
        names = staged.inputs.signature.results
        outputs = (
            pytree.leaves(returned, lambda x: isinstance(x, Encoded))
            if len(names) > 1
            else [returned]
        )
        if len(outputs) != len(names):
            raise TypeError(f"the call must return {', '.join(names)}, not {len(outputs)} values")
        results = dict(zip(names, outputs, strict=True))
        if {results[name] is None for name in names if names[name].view} == {True}:
            raise Unsupported("it refuses every view")
        return results

    def backward(self, staged: Staged, outputs: Results) -> Results:
        self.differentiate(staged, outputs)
        return outputs | self.gradients(staged)

    def differentiate(self, staged: Staged, outputs: Results) -> None:
        pairs = [
            (output, grad.to(output.dtype))
            for name, grad in staged.grads.items()
            if isinstance(output := outputs[name], Tensor)
            and output.requires_grad
            and output.shape == grad.shape
        ]
        with self.ranks.together("the backward pass"):
            if pairs:
                with self.hooks.context(), self._probes.recording():
                    torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])

    def gradients(self, staged: Staged) -> Results:
        """Take them from where the subject left them, so that the next step starts from none."""
        if not staged.grads:
            return {}
        if self.hooks.after_backward:
            with self.ranks.together("after_backward"), self.hooks.context():
                self.hooks.after_backward()
        results: Results = self._probes.take()
        for name, tensor in self._differentiable(staged).items():
            results[f"grad_{name}"], tensor.grad = collectives.plain(tensor.grad), None
            if (main_grad := getattr(tensor, "main_grad", None)) is not None:
                results[f"grad_{name}"] = main_grad.clone()
                main_grad.zero_()
        return results

    def saved_bytes(self, staged: Staged) -> int:
        """Runs a step. Gives what it keeps for its backward pass, beside the parameters."""
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved.update({each.data_ptr(): each.nbytes() for each in pytree.storages_of(tensor)})
            return tensor.detach()

        with torch.enable_grad():
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                outputs = self.forward(staged)
            self.backward(staged, outputs)
        held = {param.untyped_storage().data_ptr() for param in self.case.params.values()}
        return sum(size for address, size in saved.items() if address not in held)

    def observe(self, inputs: Inputs, results: Results) -> Observation:
        """Copy a call's results before a graph replay overwrites them, and count it as a step."""
        real, params = inputs.real_size, self.case.params
        caches = inputs.signature.caches.items()
        results = results | {name: Scaled(*(params[n] for n in held)) for name, held in caches}
        results, places = sampled(real, inputs.signature, results) if real else (results, "")
        copies, earlier = copy_to_cpu(results), tuple(self._calls)
        observation = Observation(inputs, copies, self._last_step, earlier, self._fit, places)
        if inputs.sharding:
            observation = self._of_all_ranks(observation, inputs.sharding)
        self._calls.append(inputs)
        if inputs.setting.recipe.stateful and inputs.trains:
            self._last_step = observation
        return observation

    def go_on_from(self, other: "Instance") -> None:
        """For the oracle, once it has loaded the other's state."""
        self._last_step = other._last_step

    def _of_all_ranks(self, own: Observation, sharding: Sharding) -> Observation:
        each = self.ranks.gathered("a call's results", own.results)
        with dispatch.unwatched():
            first, *others = sharding.joined(own.inputs.sample, each)
            differing = (
                {n: copy for n, copy in copies.items() if not same_bits(copy, first.get(n))}
                for copies in others
            )
            replicas = {rank: copies for rank, copies in enumerate(differing, 1) if copies}
        return replace(own, results=first, replicas=replicas, ranks=self.ranks)

    def _differentiable(self, staged: Staged) -> dict[str, Tensor]:
        tensors = {"input": staged.tensors[0], **self.case.params}
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


def staged_on(device: torch.device, inputs: Inputs, sample: Sample) -> Staged:
    tensors = tuple(place(arg, device) for arg in sample.args)
    grads = {name: place(grad, device) for name, grad in sample.grads.items()}
    args, kwargs = inputs.op.arguments(inputs.setting, sample, tensors, cached=inputs.cached)
    if grads and tensors[0].is_floating_point():
        tensors[0].requires_grad_(inputs.setting.variant.input_grad)
    return Staged(inputs, tensors, grads, args, kwargs)


def place(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides and offset, and the same values around a sliced view."""
    source = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    whole = torch.empty_like(source, device=device).copy_(source)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return whole.new_empty(0, dtype=tensor.dtype).set_(whole.untyped_storage(), *layout)


def raw_bytes(tensor: Tensor) -> Tensor:
    """For comparisons in which NaN equals NaN, and which work for every dtype."""
    tensor = tensor.int_repr() if tensor.is_quantized else tensor  # a view of one crashes torch
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def same_bits(first: object, second: object) -> bool:
    ours, theirs = pytree.tensors_in(first), pytree.tensors_in(second)
    return len(ours) == len(theirs) and all(
        torch.equal(raw_bytes(a), raw_bytes(b)) for a, b in zip(ours, theirs, strict=True)
    )


def copy_to_cpu(result: Any) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        if tensor.element_size() == 1:  # packed FP4 has no copy kernel
            return tensor.detach().view(torch.uint8).to("cpu", copy=True).view(tensor.dtype)
        return tensor.detach().to("cpu", copy=True)

    return pytree.map_tensors(copy, result)
