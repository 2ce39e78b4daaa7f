"""torchtitan's GraphTrainer: its tracer and passes, unmodified, on a Llama of torchao's layers."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.fx.traceback import annotate_fn

import quantcheck
from quantcheck import Case
from quantcheck.reference_impl.llama.conversion import RECIPES
from quantcheck.reference_impl.llama.model import Llama, cross_entropy
from quantcheck.reference_impl.passes.training.provenance import quantization_of
from quantcheck.suites.subjects import reference_passes

subject = quantcheck.Subject(
    "torchtitan",
    requires=["torchtitan", "torchao"],
    expectations=Path(__file__).with_suffix(".toml"),
)

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_VARIANTS = ("experts", "two_layers", "frozen_weight", "unprobed", "activation_checkpoint")


@subject.implements("train_step", recipes=RECIPES, variants=_VARIANTS, emulates=True)
def train_step(case: Case) -> quantcheck.Hooked:
    """In eager mode nothing of torchtitan runs, so that cell is the others' control."""
    return replace(reference_passes.train_step(case), trace=functools.partial(Step, case))


class Step:
    """GraphTrainer traces once and has no guards, so the choice of a graph is made here."""

    def __init__(self, case: Case, *, mode: str, dynamic: bool | None, backend: Backend) -> None:
        self._model = _annotated(reference_passes.llama(case), regional=mode == "regional")
        case.probe(dict(self._model.named_modules()))
        self._policy = "full" if case.options["activation_checkpoint"] else "default"
        self._mode, self._dynamic, self._backend = mode, dynamic, backend
        self._runners: dict[int | None, Callable[..., Any]] = {}  # by rows, or for any number

    def __call__(self, tokens: Tensor, targets: Tensor) -> Tensor:
        rows: int | None = len(tokens)
        if rows not in self._runners:
            is_free = bool(self._runners) if self._dynamic is None else self._dynamic
            rows = None if is_free else rows
        if rows not in self._runners:
            self._runners[rows] = self._compile(tokens, targets, dynamic=rows is None)
        loss, *gradients = self._runners[rows](tokens, targets)
        _module("common_utils").accumulate_param_grads_(self._trained().values(), gradients)
        assert isinstance(loss, Tensor)
        return loss

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def _both_passes(self, tokens: Tensor, targets: Tensor) -> list[Tensor]:
        loss = _named("loss", cross_entropy)(self._model(tokens), targets)
        gradients = _module("common_utils").compute_parameter_gradients
        return [loss, *gradients(loss, self._trained().items())]

    def _compile(self, tokens: Tensor, targets: Tensor, *, dynamic: bool) -> Any:
        tracer, args = _module("make_fx_tracer"), (tokens.clone(), targets.clone())
        for arg in args if dynamic else ():
            torch._dynamo.mark_dynamic(arg, 0)
        traced = tracer.minimal_fx_tracer(self._both_passes, module=self._model)(*args)
        with _compiling_with(self._backend):
            for each in _passes(self._mode, self._policy):
                traced.gm = each(traced.gm, traced.example_inputs)
        return tracer.run_traced(traced, module=self._model)


def _passes(mode: str, policy: str) -> list[Callable[..., fx.GraphModule]]:
    """Those of its default list that act on one GPU, in that list's order.

    The module that makes the list imports the whole trainer, with its data loaders.
    """
    tidying, inductor = _module("remove_noop_passes"), _module("inductor_passes")
    config = SimpleNamespace(
        compile=SimpleNamespace(memory_policy=policy, full_recompute_save_ops=""),
        parallelism=SimpleNamespace(
            fsdp_reshard_after_forward="default", pipeline_parallel_degree=1
        ),
    )
    whole = mode == "full"
    return [
        tidying.remove_parameter_gradient_markers_pass,
        tidying.eliminate_dead_code_pass,
        tidying.canonicalize_graph_pass,
        functools.partial(_tag_what_to_recompute, config=config),
        _module("selective_activation_remat").selective_activation_remat_pass,
        inductor.full_inductor_compilation_pass if whole else inductor.regional_inductor_pass,
    ]


def _annotated(model: Llama, *, regional: bool) -> Llama:
    """torchtitan has no pass that marks FP8 regions, so each converted layer is marked as one."""
    for name, module in model.named_modules():
        if regional and quantization_of(module):
            mark = annotate_fn({"compile_with_inductor": {"inductor_region": name}})
            module.forward = mark(module.forward)
    model.head.forward = _named("lm_head", model.head.forward)
    _module("common_utils").annotate_module_fqns(model)
    return model


def _named(name: str, function: Callable[..., Any]) -> Any:
    """Its passes know the head and the loss by these names."""
    return annotate_fn({"module_fqn": name})(function)


@contextlib.contextmanager
def _compiling_with(backend: Backend) -> Iterator[None]:
    """Its Inductor passes take no backend, so the call in which they end is redirected."""
    api: Any = importlib.import_module("torch._inductor.standalone_compile")

    def compile_region(graph: fx.GraphModule, inputs: Sequence[Any], **unused: object) -> Any:
        artifact = object.__new__(api.AOTCompiledArtifact)  # the only type that torch accepts
        artifact.inner_fn = backend(graph, inputs)
        return artifact

    with mock.patch("torch._inductor.standalone_compile", compile_region):
        yield


def _tag_what_to_recompute(graph: fx.GraphModule, inputs: object, *, config: object) -> Any:
    """Its default policy saves each GPU's attention, and cannot recompute the CPU's."""
    api = _memory_policy()
    on_a_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    saved = api._get_default_save_ops() | {on_a_cpu}
    with mock.patch.object(api, "_get_default_save_ops", return_value=saved):
        return api.tag_with_memory_policy_pass(graph, inputs, config=config)


def _memory_policy() -> Any:
    """It imports a test for operators with effects that torch 2.13 lacks. This model has none."""
    name = "_is_cacheable_effect"
    test = getattr(torch.utils.checkpoint, name, lambda operator: False)
    with mock.patch.object(torch.utils.checkpoint, name, test, create=True):
        return _module("memory_policy")


def _module(name: str) -> Any:
    return importlib.import_module(f"torchtitan.experiments.graph_trainer.{name}")
