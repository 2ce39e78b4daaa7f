"""The instances of one cell's subject, built when a check first needs them."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.dispatch_modes import OpacityWatcher
from quantcheck.harness.execution.elementwise import ElementwiseWatcher
from quantcheck.harness.execution.instance import Fit, Instance, place
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.probes import Probes
from quantcheck.harness.execution.traced_step import TracedStep
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.oracle.chain import own_spelling
from quantcheck.harness.oracle.chain.activations import Own
from quantcheck.harness.oracle.chain.graph import Choice
from quantcheck.harness.oracle.prequantized import store
from quantcheck.harness.results.records import Evidence
from quantcheck.harness.spec.axes import (
    AOT_EAGER,
    EAGER,
    STATIC,
    Mode,
    Shapes,
)
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.generations import DEFAULT_TARGET
from quantcheck.harness.spec.subject import Case, Hooked, Stored


@dataclass(frozen=True)
class CompilePolicy:
    """How to compile. A check that finds a fault lowers it, so that later ones can still judge."""

    fullgraph: bool = True
    cuda_graphs: bool = True
    compiles: bool = True
    inductor: bool = True  # or else its graph runs op by op
    uses_backend: bool = True  # or else a traced step compiles by itself, out of our sight
    # The error with which the subject declined to compile, where the cell allows that.
    refusal: Exception | None = None


@dataclass
class Retries:
    """Confirming a wrong row is slow, and a slight fault would need that on each set of inputs."""

    always: bool = False  # as where an xfail may excuse one failure, which must hide no other
    ended_by: str = ""  # the inputs of the first failure that needed any

    @property
    def note(self) -> str:
        return self.ended_by and f"; slightly wrong rows are ignored after {self.ended_by}"


@dataclass(frozen=True)
class Instances:
    config: CellConfig
    policy: CompilePolicy = field(default_factory=CompilePolicy)
    kernels: set[str] = field(default_factory=set)  # the Triton builds that they have launched
    retries: Retries = field(default_factory=Retries)
    _spellings: list[Own] = field(default_factory=lambda: [Own()])  # the last one holds
    _shared: dict[str, tuple[object, Instance]] = field(default_factory=dict)
    _usual_picks: dict[tuple[str, bool], dict[Choice, int]] = field(default_factory=dict)

    def under(self, policy: CompilePolicy) -> "Instances":
        return replace(self, policy=policy)

    def afresh(self, config: CellConfig, policy: CompilePolicy) -> "Instances":
        """New ones of the same subject, with what its first call has shown."""
        return replace(
            self,
            config=config,
            policy=policy,
            retries=Retries(self.retries.always),
            _shared={},
            _usual_picks={},
        )

    @property
    def evidence(self) -> Evidence:
        if self.config.device.type == "cuda":
            return Evidence.GPU
        return Evidence.OFFLINE if self.kernels or self.config.simulated else Evidence.CPU

    @property
    def uses_cuda_graphs(self) -> bool:
        on_gpu = self.config.device.type == "cuda"
        return self.policy.cuda_graphs and self.config.mode.cuda_graphs and on_gpu

    def noting_kernels(self) -> contextlib.AbstractContextManager[object]:
        return running_kernels(
            self.config.device, lambda launch, _: self.kernels.add(launch.specialisation)
        )

    def interpreting(self) -> contextlib.AbstractContextManager[object]:
        """On a GPU, launches are left alone wherever no check is watching them."""
        on_cpu = self.config.device.type == "cpu"
        return self.noting_kernels() if on_cpu else contextlib.nullcontext()

    def tracing_launches(self) -> contextlib.AbstractContextManager[object]:
        if self.policy.inductor:
            return contextlib.nullcontext()
        from quantcheck.harness.compat.triton.kernels import traceable

        return traceable(DEFAULT_TARGET)

    def for_its_launches(self) -> "Instances":
        """After a first call. On a CPU, Dynamo can trace a launch, and Inductor cannot emit one."""
        on_cpu = self.config.device.type == "cpu"
        shown = on_cpu and self.config.mode.compiled and self.kernels and self._shows_a_launch()
        return self.under(replace(self.policy, inductor=not shown))

    def _shows_a_launch(self) -> bool:
        """To the compiler, which does not look into a custom op."""
        instance, watcher, hidden = self.eager(), OpacityWatcher(self.config.device), []
        staged = instance.stage(self.config.inputs)
        with running_kernels(self.config.device, lambda *_: hidden.append(watcher.hidden)), watcher:
            instance.step(staged)
        return not all(hidden)

    def run_eagerly(self) -> None:
        """A first call, which also shows the subject's kernels and how it writes an activation."""
        config, watcher = self.config, ElementwiseWatcher(self.config.device)
        activation = config.op.activation(config.setting)
        with self.noting_kernels():
            instance = self.eager()
            staged = instance.stage(config.inputs)
            with watcher if activation else contextlib.nullcontext():
                results = instance.step(staged)
            instance.observe(config.inputs, results)
        if activation:
            with dispatch.unwatched():
                dtype, seen = config.setting.variant.dtype, watcher.instructions
                self._spellings.append(own_spelling.find(activation, dtype, seen))
        if self.config.mode.traces:
            self.main  # noqa: B018  (raises Unsupported for a subject that cannot trace)

    @property
    def main(self) -> Instance:
        """The subject in the cell's mode."""
        return self._once("main", self.build)

    @property
    def traced(self) -> Instance:
        """The compiler's graph run op by op, which a dispatch mode can watch."""

        def build() -> Instance:
            instance = self.build(shapes=STATIC, op_by_op=True)
            instance.run(self.config.inputs)
            return instance

        return self._once("traced", build)

    @property
    def unrewritten(self) -> Instance:
        """As `main`, without the subject's graph pass."""
        return self._once("unrewritten", lambda: self.build(rewrites=False))

    def _once(self, role: str, build: Callable[[], Instance]) -> Instance:
        """Checks share an instance for as long as the policy compiles it in the same way."""
        how = self.policy.fullgraph, self.policy.cuda_graphs, self.policy.inductor
        if role not in self._shared or self._shared[role][0] != how:
            self._shared[role] = how, build()
        return self._shared[role][1]

    def eager(self, inputs: Inputs | None = None) -> Instance:
        return self.build(inputs, mode=EAGER)

    def build(
        self,
        inputs: Inputs | None = None,
        mode: Mode | None = None,
        shapes: Shapes | None = None,
        *,
        op_by_op: bool = False,
        rewrites: bool = True,
        params: Mapping[str, torch.nn.Parameter] | None = None,
    ) -> Instance:
        """A fresh instance, with these `params`, or else with its own, shaped for `inputs`."""
        config = self.config
        mode, shapes = mode or config.mode, shapes or config.shapes
        model, op_by_op = config.op.model, op_by_op or (mode.inductor and not self.policy.inductor)
        probes = Probes(model.probed_layers(config.op.options(config.setting)) if model else [])
        case = _case(config, inputs or config.inputs, probes)
        case = replace(case, params=params or case.params)
        with config.ranks.together("the builder"):
            built = config.builder(case)
        hooks = built if isinstance(built, Hooked) else Hooked(built)
        if not callable(hooks.call):
            raise TypeError(f"the builder must return a callable, not {type(hooks.call).__name__}")
        call: Callable[..., Any] = hooks.call
        if mode.traces:
            if hooks.trace is None:
                raise Unsupported(f"mode {mode.name} needs Hooked(..., trace=...)")
            call = TracedStep(hooks.trace, mode, shapes, probes, op_by_op=op_by_op)
        elif mode.compiled:
            call = Compiled(
                call,
                AOT_EAGER if op_by_op else mode,
                shapes,
                fullgraph=self.policy.fullgraph,
                cuda_graphs=self.policy.cuda_graphs,
                dynamic_dims=config.inputs.signature.dynamic_dims,
                dynamic_ints=True,
                rewrite=hooks.rewrite if rewrites and mode.inductor else None,
            )
        spelling = self._spellings[-1]
        spelling = spelling._replace(fusible=any(spelling.programs) and mode.inductor)
        fit = Fit(spelling, self._usual_picks.setdefault((mode.name, op_by_op), {}))
        return Instance(case, hooks, call, probes, fit, config.ranks)


def _case(config: CellConfig, inputs: Inputs, probes: Probes) -> Case:
    recipe, options = config.setting.recipe, inputs.given_options
    device = torch.device("cuda", 0) if config.simulated else config.device
    written = inputs.signature.written
    params = {
        name: torch.nn.Parameter(value.to(config.device, copy=True), name not in written)
        for name, value in inputs.given_params.items()
    }
    for weight in (params[name] for name in inputs.signature.weights if name in params):
        weight.requires_grad_(not config.setting.variant.frozen_weight)
        if options.get("fuse_wgrad_accumulation"):
            vars(weight)["main_grad"] = torch.zeros_like(weight, dtype=torch.float32)
    return Case(
        op=config.cell.op,
        recipe=recipe,
        variant=config.setting.variant.declared_as,
        fallback=config.cell.fallback,
        options=options,
        params=params,
        checkpoint=_checkpoint(config, inputs) if config.fixed_weights else {},
        scales={
            name: torch.tensor(scale, dtype=torch.float32, device=config.device)
            for name, scale in config.op.scales(config.setting).items()
        },
        device=device,
        dtype=config.setting.stored_dtype,
        generation=config.generation.name,
        native=device.type != "cpu" and config.generation.has_gemm(recipe),
        probe=probes,
        mesh=config.ranks.mesh,
        timed=config.timed,
    )


def _checkpoint(config: CellConfig, inputs: Inputs) -> dict[str, list[Stored]]:
    def stored(part: torch.Tensor) -> Stored:
        with dispatch.unwatched():
            made = store(part, config.setting.recipe.weight)
        return type(made)(*(place(each, config.device) for each in made if each is not None))

    params = inputs.given_params
    return {
        name: [stored(part) for part in config.op.parts(config.setting, params[name])]
        for name in inputs.signature.weights
    }
