"""One audit of a model, from its calls to its run."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.casts import FORWARD
from quantcheck.harness.audit.compiled import CompiledAudit, shows_a_launch
from quantcheck.harness.audit.divergence import device_of, divergence
from quantcheck.harness.audit.eager import EagerAudit
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import (
    expected_layers,
    linear_modules,
    parameters_of,
)
from quantcheck.harness.audit.original import MISMATCH, Original
from quantcheck.harness.audit.results import (
    is_mismatched,
    with_calibration_settled,
    without_stray_gradients,
)
from quantcheck.harness.audit.runs import Progress, model_row, new_run, subject_name
from quantcheck.harness.audit.unjudged import unjudged
from quantcheck.harness.audit.wanted import Recipes
from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.device import generation_of
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.simulation import stand_ins
from quantcheck.harness.results.records import AuditedModel, CheckRecord, Evidence, Outcome
from quantcheck.harness.results.store import Run
from quantcheck.harness.spec.axes import AOT_EAGER, Mode
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import DEFAULT_TARGET

_GRADIENTS = (
    "If it is only for inference, audit it inside torch.no_grad(), which judges no gradient."
)
_OP_BY_OP = "Inductor needs a GPU for a Triton launch, so it was compiled in aot_eager and not {}."
_NO_ORIGINAL = (
    "There was no original, so a weight that was loaded wrongly or changed before it was quantised "
    "cannot be told from the right one, and the outputs were compared with nothing."
)


def audit_model(
    given: nn.Module,
    calls: Sequence[Call],
    original: object,
    recipe: object,
    mode: Mode,
    progress: Progress = lambda step, done, total: None,
) -> Run:
    model, recipes = compiler.uncompiled(given), Recipes(recipe)
    device, target = device_of(model) or torch.device("cpu"), stand_ins.thread.target
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"an audit runs on a CPU or a CUDA device, and the model is on {device}")
    if not (expected := expected_layers(model)) and not linear_modules(model):
        raise UsageError(f"this {type(model).__name__} has no linear layer")
    names = list(dict.fromkeys([*expected, *linear_modules(model)]))
    recipes.check([*names, *parameters_of(model)])
    before = state.fingerprints(model)
    source = None if original is None else Original(original, model, names)
    context = Context(target or generation_of(device), device, recipes, source)
    evidence = (
        Evidence.OFFLINE if target else Evidence.GPU if device.type == "cuda" else Evidence.CPU
    )
    eager, done = EagerAudit(context, model, calls, keeps=mode.compiled), set[str]()

    def advance(layer: str) -> None:
        done.add(layer)
        progress("Judging layers", len(done), len({*expected, *done}))

    with running_kernels(device), contextlib.ExitStack() as stack:
        eager.run(advance)
        results, checks = with_calibration_settled(eager.results.values()), list[CheckRecord]()
        results = results if model.training else without_stray_gradients(results)
        if is_mismatched(results):
            raise UsageError(f"{MISMATCH}: no layer's weight is like the original's")
        notes, figures = [] if source else [_NO_ORIGINAL], {}
        if eager.backward_error:
            words = f"its backward pass raises {eager.backward_error}"
            if model.training and eager.has_only_masters:
                checks.append(
                    CheckRecord(
                        name="backward", outcome=Outcome.FAILED, evidence=evidence, detail=words
                    )
                )
            else:
                notes.append(f"No gradient was judged, since {words}")
        if source:
            progress("Comparing with the original", 0, 0)
            figures = divergence(context, model, calls)
        if mode.compiled and device.type == "cpu" and shows_a_launch(model, calls, device):
            from quantcheck.harness.compat.triton.kernels import traceable

            stack.enter_context(traceable(target or DEFAULT_TARGET))
            if mode.inductor:
                notes.append(_OP_BY_OP.format(mode.name))
                mode = AOT_EAGER
        if mode.compiled:
            progress(f"Compiling in mode {mode.name}", 0, 0)
            compiled = CompiledAudit(context, model, calls, mode, eager)
            checks += compiled.checks(evidence)
            if any(check.name == "numerics" for check in checks):
                results = compiled.layers(results)
        results += unjudged(context, model, calls, done, eager.seen)
    if any(each.has_failed and each.gemm != FORWARD for each in results):
        notes.append(_GRADIENTS)
    if changed := [
        name for name, value in state.fingerprints(model).items() if before.get(name) != value
    ]:
        notes.append(f"Its calls wrote to {changed[0]}, and it was too large to be put back.")
    subject = subject_name(getattr(model, "name_or_path", "") or type(model).__name__)
    rows = [each.row(subject, mode.name, evidence) for each in results]
    rows += [model_row(subject, mode.name, checks)] if checks else []
    run = new_run(subject, mode.name, rows, AuditedModel(figures=figures, notes=notes), device)
    request = replace(run.manifest.request, targets=[target.name] if target else [])
    return replace(run, manifest=replace(run.manifest, request=request))
