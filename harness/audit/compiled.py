"""What compiling does to a model: to its graphs, to its result, and to each layer."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import causes, passes
from quantcheck.harness.audit.casts import FORWARD, GRAD_INPUT, GRAD_WEIGHT
from quantcheck.harness.audit.eager import EagerAudit, Settled
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import linear_modules, rows_of
from quantcheck.harness.audit.products import Product, Side
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.search import Evidence
from quantcheck.harness.audit.taps import SLOTS, tapped
from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.dispatch_modes import OpacityWatcher
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.differences import beyond_rounding
from quantcheck.harness.execution.module.snapshots import Seen
from quantcheck.harness.execution.shaker import Shaker
from quantcheck.harness.execution.tape import Tape
from quantcheck.harness.judge.checks.capture import host_reads
from quantcheck.harness.judge.checks.recompiles import failed_guards
from quantcheck.harness.results.records import CheckRecord, Diagnosis, Outcome
from quantcheck.harness.results.records import Evidence as Kind
from quantcheck.harness.spec.axes import EAGER, SHAPES, Mode
from quantcheck.harness.spec.errors import describe

_SHAKEN_RUNS = 4
_ROUNDS = 3
_BREAKS_SHOWN = 3
_EAGER_ONLY = "it was judged in eager mode only"


def shows_a_launch(model: nn.Module, calls: Sequence[Call], device: torch.device) -> bool:
    """To the compiler, which does not look into a custom op."""
    watcher, hidden = OpacityWatcher(device), list[bool]()
    with (
        passes.only_forward(model, device),
        running_kernels(device, lambda *_: hidden.append(watcher.hidden)),
    ):
        for call in map(passes.staged, calls):
            with watcher:
                model(*call.args, **call.kwargs)
    return not all(hidden)


class CompiledAudit:
    def __init__(
        self,
        context: Context,
        model: nn.Module,
        calls: Sequence[Call],
        mode: Mode,
        eager: EagerAudit,
    ) -> None:
        self._context, self._model, self._calls = context, model, calls
        self._mode, self._eager, self._device = mode, eager, context.device

    def checks(self, evidence: Kind) -> list[CheckRecord]:
        """Of the model as it ships, with nothing of ours inside it."""

        def record(name: str, problems: Sequence[str], note: str = "", **more: Any) -> CheckRecord:
            outcome, detail = Outcome.FAILED if problems else Outcome.PASSED, "\n".join(problems)
            return CheckRecord(
                name=name, outcome=outcome, evidence=evidence, detail=detail or note, **more
            )

        with self._afresh():
            compiled = self._compiled(cuda_graphs=self._mode.cuda_graphs)
            try:
                results = self._results(compiled, backward=self._eager.has_backward)
            except Exception as error:
                return [
                    record(
                        "graph_breaks",
                        [f"it runs eagerly, but compiled it raises {describe(error)}"],
                    )
                ]
            breaks = compiler.graph_breaks()
            for _ in range(_ROUNDS - 1):
                for call in self._calls:
                    self._step(compiled, call, backward=self._eager.has_backward)
            log, missed = list(compiled.calls), compiler.captures_missed()
            hazards = self._hazards(compiled) + ["Inductor left it out of its CUDA graph"] * bool(
                missed
            )
        broken = [
            f"expected one graph, saw {count} break(s) at: {why}" for why, count in breaks.items()
        ]
        broken += ["expected a compiled graph to run, but none did"] * (not log[-1].graphs_run)
        again = sum(bool(call.graphs_built) for call in log[len(self._calls) :])
        repeats = (
            f"expected no compile when a call is made again, saw {again}; {failed_guards(log)}"
        )
        graphs = sum(call.graphs_built for call in log)
        capture = record("capture", hazards, "no exchange with the host")
        if hazards and not self._mode.cuda_graphs:
            why = f"this mode uses no CUDA graph, and one would not work: {capture.detail}"
            capture = replace(capture, outcome=Outcome.SKIPPED, detail=why)
        return [
            record(
                "numerics",
                self._differences(results),
                "its outputs are eager mode's, but for rounding",
            ),
            record(
                "graph_breaks", broken[:_BREAKS_SHOWN], "none", value=sum(breaks.values()), limit=0
            ),
            record(
                "recompiles",
                [repeats] * bool(again),
                f"{graphs} graph(s) in all",
                value=again,
                limit=0,
            ),
            capture,
        ]

    def layers(self, results: Sequence[Judged]) -> list[Judged]:
        """Holds each layer inside the compiled model to the recipe that it has in eager mode."""
        found: dict[tuple[str, str], list[Judged]] = defaultdict(list)
        by_gemm = {(each.layer, each.gemm): each for each in results}
        for key, gemm, product in self._products():
            if (eager := by_gemm.get((key[1], gemm))) and not eager.has_failed:
                found[key[1], gemm].append(
                    self._judged(eager, self._eager.settled[key, gemm], product)
                )
        # A parameter's whole gradient is the layer's only if nothing else uses that parameter.
        if any(gemm == GRAD_WEIGHT and r.has_failed for (_, gemm), rs in found.items() for r in rs):
            for key, gemm, product in self._products(eagerly=True):
                if (
                    gemm == GRAD_WEIGHT
                    and product.verdict(self._eager.settled[key, gemm].pair).problem
                ):
                    found.pop((key[1], gemm), None)
        return [
            max(found[key], key=lambda each: each.has_failed)
            if key in found
            else replace(eager, mode=EAGER.name, notes=[*eager.notes, _EAGER_ONLY])
            if eager.verdict and not eager.has_failed
            else eager
            for key, eager in by_gemm.items()
        ]

    def _judged(self, eager: Judged, settled: Settled, product: Product) -> Judged:
        verdict = product.verdict(settled.pair)
        if verdict.problem:
            evidence = Evidence(eager.gemm, [product], ())
            diagnosis = causes.of_the_result(product, settled.pair)
            diagnosis = diagnosis or self._context.flaws(evidence, settled.pair)
            diagnosis = diagnosis or Diagnosis(detail="unknown")
            detail = f"only when it is compiled: {diagnosis.detail}"
            eager = replace(
                eager, diagnosis=replace(diagnosis, detail=detail, layer=self._mode.name)
            )
        settled.b.forget()
        assert eager.verdict
        is_graver = verdict.problem or verdict.share > eager.verdict.share
        return replace(eager, verdict=verdict) if is_graver else eager

    def _products(self, *, eagerly: bool = False) -> Iterator[tuple[passes.Key, str, Product]]:
        modules = linear_modules(self._model)
        modules = {n: m for n, m in modules.items() if (n, FORWARD) in self._eager.results}
        with (
            self._afresh(),
            passes.left_as_it_was(self._model, self._device),
            tapped(modules, eagerly=eagerly) as seen,
        ):
            compiled = self._model if eagerly else self._compiled(cuda_graphs=False)
            for index, call in enumerate(self._calls):
                seen.clear()
                found = self._step(compiled, call, backward=self._eager.has_backward)[1]
                for place, name in enumerate(modules):
                    tensors = [seen[place, slot] for slot in SLOTS]
                    settled = self._eager.settled.get(((index, name, 0), GRAD_WEIGHT))
                    grad_weight = found.get(id(settled.weight.held)) if settled else None
                    yield from self._of_layer(index, name, tensors, grad_weight)

    def _of_layer(
        self, index: int, name: str, tensors: list[list[Tensor]], grad_weight: Tensor | None
    ) -> Iterator[tuple[passes.Key, str, Product]]:
        """Gradients are matched to their call only where there is one."""
        inputs, outputs, grad_inputs, grad_outputs = tensors
        calls = []
        if len(inputs) == len(outputs):
            pairs = enumerate(zip(inputs, outputs, strict=True))
            calls += [(count, FORWARD, x.to(y), y) for count, (x, y) in pairs]
        if len(inputs) == len(grad_outputs) == 1:
            calls += [(0, GRAD_INPUT, grad_outputs[0], each) for each in grad_inputs]
            calls += (
                [(0, GRAD_WEIGHT, grad_outputs[0].t(), grad_weight)]
                if grad_weight is not None
                else []
            )
        for count, gemm, a, result in calls:
            settled = self._eager.settled.get((key := (index, name, count), gemm))
            if settled and a.isfinite().all():
                _, b, bias, arithmetic, weight = settled
                if gemm == GRAD_WEIGHT:
                    b, result = Side(inputs[0].to(a).t()), weight.as_matrix(result)
                yield (
                    key,
                    gemm,
                    Product(f"real, {self._mode.name}", Side(a), b, result, bias, arithmetic),
                )

    @contextlib.contextmanager
    def _afresh(self) -> Iterator[None]:
        compiler.reset_compiler()
        with (
            compiler.without_cached_graphs(),
            compiler.without_captured_traces(),
            compiler.eager_randomness(),
            passes.left_as_it_was(self._model, self._device),
        ):
            yield

    def _compiled(self, *, cuda_graphs: bool) -> Compiled:
        on_gpu = self._device.type == "cuda"
        return Compiled(
            self._model,
            self._mode,
            SHAPES["auto"],
            fullgraph=False,
            cuda_graphs=cuda_graphs and on_gpu,
        )

    def _step(
        self, function: Callable[..., Any], call: Call, *, backward: bool
    ) -> tuple[Seen, dict[int, Tensor | None]]:
        result = passes.called(function, call)
        values = {
            n: rows_of(t[None]).detach().clone() for n, t in passes.floating_tensors(result).items()
        }
        outputs, seeds = passes.backward_seeds(result)
        leaves = [each for each in self._model.parameters() if each.requires_grad]
        found = (
            torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
            if backward and outputs
            else ()
        )
        return {"results": {**values}}, dict(zip(map(id, leaves), found, strict=False))

    def _results(self, function: Callable[..., Any], *, backward: bool = False) -> list[Seen]:
        return [self._step(function, call, backward=backward)[0] for call in self._calls]

    def _differences(self, results: Sequence[Seen]) -> list[str]:
        def eagerly(mode: contextlib.AbstractContextManager[Any]) -> list[Seen]:
            def call(*args: Any, **kwargs: Any) -> Any:
                with mode:
                    return self._model(*args, **kwargs)

            with (
                passes.left_as_it_was(self._model, self._device),
                torch.compiler.set_stance("force_eager"),
            ):
                return self._results(call, backward=self._eager.has_backward)

        expected = eagerly(contextlib.nullcontext())
        shaken = [
            eagerly(Shaker(self._device, n)) for n in range(_SHAKEN_RUNS * self._mode.inductor)
        ]
        return [
            f"expected what eager mode gives, but in call {index} {text}"
            for index, (got, wanted) in enumerate(zip(results, expected, strict=True))
            for text in beyond_rounding(got, wanted, [run[index] for run in shaken])
        ]

    def _hazards(self, compiled: Compiled) -> list[str]:
        def _record(function: Callable[..., Any]) -> Tape:  # a tape knows its caller by this name
            own = passes.staged(self._calls[0])
            with (tape := Tape(self._device, keeps=False)).recording():
                function(*own.args, **own.kwargs)
            return tape

        return host_reads(_record(compiled), functools.partial(_record, self._model))
