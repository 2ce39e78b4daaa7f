"""`structure`: a graph pass did what it should, and a model's GEMMs are all quantised."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.execution import graph_pass
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.gemm_trace import FORWARD, RECOMPUTED, Gemm, GemmTrace
from quantcheck.harness.execution.instance import same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.traced_step import TracedStep
from quantcheck.harness.judge.checks import recomputation
from quantcheck.harness.judge.checks.base import (
    Check,
    CheckResult,
    Finding,
    counted,
    failed,
    skipped,
)
from quantcheck.harness.judge.gemm_search import Found, GemmSearch
from quantcheck.harness.judge.verdicts import judge_calls, problems
from quantcheck.harness.ops.base import Probed
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT


def applies(config: CellConfig, instances: Instances) -> bool:
    has_quantised_layers = config.op.model is not None and config.recipe.quantizes
    return has_quantised_layers or _has_a_pass(config, instances)


def run(config: CellConfig, instances: Instances) -> CheckResult:
    return (
        _judge_pass(config, instances)
        if _has_a_pass(config, instances)
        else _judge_gemms(config, instances)
    )


def _has_a_pass(config: CellConfig, instances: Instances) -> bool:
    if config.mode.traces or not config.mode.inductor:
        return False
    return config.op.needs_a_pass or (
        instances.policy.compiles and instances.main.hooks.rewrite is not None
    )


def _judge_pass(config: CellConfig, instances: Instances) -> CheckResult:
    rewrite, call = instances.main.hooks.rewrite, instances.main.call
    if rewrite is None:
        return failed("expected the builder to return Hooked(..., rewrite=...)")
    options, declared = config.op.options(config.setting), config.op.graph_pass
    if options.get("needs_marked_shapes") and not config.shapes.marked:
        return skipped("unless they are marked dynamic, sizes that coincide are rightly equal")
    matches = declared.matches(options) if declared else rewrite.matches
    if matches is None:
        return failed(f"expected Rewrite(matches=...), which {config.op.name} lacks")
    counts = config.setting.token_counts[1:] if config.shapes.varies else ()
    found, same = list[str](), True
    for inputs in (replace(config.inputs, tokens=tokens) for tokens in (None, *counts)):
        if not _is_unchanged(instances, inputs):
            same = False
            found += _legal_both_ways(instances, inputs)
    assert isinstance(call, Compiled)
    compilations = call.pass_runs()
    for runs in compilations or [[]]:
        found = [*graph_pass.problems(rewrite, runs, matches), *found]
    runs = compilations[0] if compilations else []
    results = "the same bits" if same else "other bits, both legal,"
    seen = graph_pass.counted(runs)
    note = "the pass gives no count" if seen is None else f"{matches} match(es)"
    note += f"{graph_pass.explained(runs)}; {results} with the pass on and off"
    unique = list(dict.fromkeys(found))
    return CheckResult([Finding(problems=unique, value=seen, limit=matches, note=note)])


def _is_unchanged(instances: Instances, inputs: Inputs) -> bool:
    results = []
    for instance in (instances.main, instances.unrewritten):
        torch.manual_seed(0)
        results.append(dict(instance.run(inputs).results))
    return same_bits(*results)


def _legal_both_ways(instances: Instances, inputs: Inputs) -> Iterator[str]:
    """A fusion may skip a rounding, so results count as equal if the oracle accepts both."""
    for state, instance in (("on", instances.main), ("off", instances.unrewritten)):
        for problem in problems(judge_calls(instance.run, inputs), f"{inputs.label}, pass {state}"):
            yield f"expected equal results with the pass on and off, saw {problem}"


def _judge_gemms(config: CellConfig, instances: Instances) -> CheckResult:
    model, options = config.op.model, config.op.options(config.setting)
    assert model is not None
    instance = instances.traced if config.mode.compiled else instances.eager()
    step = instance.call if isinstance(instance.call, TracedStep) else None
    staged, layers = instance.stage(config.inputs), model.quantized_layers(options)
    params = instance.case.params
    weights: dict[str, Tensor] = {layer: params[f"{layer}.weight"] for layer in layers}
    trace = GemmTrace(
        config.device, params.values(), weights, lambda: bool(step and step.in_a_region)
    )
    with running_kernels(config.device, trace.launched), trace:
        results = instance.step(staged)
    gradients = {layer: results.get(f"grad_{layer}.weight") for layer in layers}
    flows = {layer: trace.of_layer(layer, results[OUTPUT], gradients[layer]) for layer in layers}
    if config.inputs.sharding:  # a rank's GEMMs have whole weights, and its own tokens
        weights = {layer: config.inputs.sample.params[f"{layer}.weight"] for layer in layers}
        gradients = {layer: _own_gradient(results[layer], weights[layer]) for layer in layers}
    tokens = staged.tensors[0].numel()
    search = functools.cache(lambda: GemmSearch(config.setting, trace.memory.written(tokens)))
    found, narrow = [], f"FP{config.setting.recipe.input.format.bits}"
    for layer, roles in flows.items():
        for role, gemms in roles.items():
            by_values = None
            if not (trace.saw_everything and _are_quantised(gemms)):
                counts = model.rows(options, layer, tokens, results)
                sought = FORWARD if role == RECOMPUTED else role
                by_values = search().find(sought, weights[layer], gradients[layer], counts)
            if problem := _gemm_problem(gemms, by_values, narrow, in_regions=step is not None):
                found.append(f"expected the {role} GEMM of {layer}{problem}")
    if config.mode.whole and (eager := sum(not gemm.compiled for gemm in trace.gemms)):
        found.append(f"expected the whole step to be compiled, but {eager} GEMM(s) ran eagerly")
    count, where = sum(map(len, flows.values())), ", in compiled regions" if step else ""
    note = f"all {count} GEMMs of its converted layers are {narrow}{where}"
    if blocks := model.checkpoints(options):
        found += recomputation.problems(config, instances, blocks)
        note += f"; {len(blocks)} blocks drop their activations, and recompute the same bits"
    return counted(found, note)


def _own_gradient(seen: Probed, weight: Tensor) -> Tensor:
    """Unquantised, which is near enough to find the real one. `numerics` reports a blind probe."""
    if seen.input is None or seen.grad_output is None:
        return torch.zeros_like(weight)
    return seen.grad_output.flatten(0, -2).float().t() @ seen.input.flatten(0, -2).float()


def _are_quantised(gemms: list[Gemm]) -> bool:
    """A kernel that is given two layers' weights may do anything between their GEMMs."""
    return bool(gemms) and not any(gemm.unquantised or len(gemm.weights) > 1 for gemm in gemms)


def _gemm_problem(
    gemms: list[Gemm], by_values: Found | None, narrow: str, *, in_regions: bool
) -> str | None:
    """`gemms` are those that following the flow has found. Values overrule it where they fit."""
    if _are_quantised(gemms) and not (by_values and by_values.unquantised):
        compiled = all(gemm.compiled for gemm in gemms)
    elif by_values and not (by_values.unquantised or by_values.illegal):
        compiled = by_values.compiled
    elif wide := next((g.unquantised for g in gemms if g.unquantised and not g.presumed), None):
        return f" in {narrow}, saw an operand in {wide}"
    elif by_values is None:
        return (
            f", saw none: no kernel was given both its operands in {narrow}, and no tensor that "
            f"the step wrote is their product. Pass them to a custom op in {narrow}, or have it "
            "return the product"
        )
    elif by_values.unquantised:
        return f" in {narrow}, saw a result that fits best with {by_values.unquantised}"
    else:
        return f" in {narrow}, saw a result that the recipe does not give: {by_values.illegal}"
    return " in a compiled region, but it ran eagerly" if in_regions and not compiled else None


STRUCTURE = Check("structure", run, applies, watches_graphs=True)
