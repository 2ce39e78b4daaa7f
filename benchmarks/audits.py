"""`python -m benchmarks.audits`: real models under real libraries, clean and with planted faults.

Each audit has a process of its own. `./nox -s audits` installs what it needs.
"""

import argparse
import contextlib
import copy
import dataclasses
import json
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import quantcheck
from benchmarks.quantized_models import CONFIGS, MODELS, is_taken, quantized

_BLOCKS = 4  # of SmolLM2, in which faults are planted
_LAYER, _NEIGHBOUR = "model.layers.2.mlp.up_proj", "model.layers.2.mlp.gate_proj"


class Fault(NamedTuple):
    configs: tuple[str, ...]
    plant: Callable[[Any, Any], object]  # in the quantised model, given the original
    before: bool = False  # it is quantised
    mode: str = "eager"


def _unquantised(model: Any, original: Any) -> None:
    model.set_submodule(_LAYER, copy.deepcopy(original.get_submodule(_LAYER)))


def _neighbours_scales(model: Any, original: Any) -> None:
    def scale(name: str) -> Any:
        layer = model.get_submodule(name)
        held = (getattr(layer.weight, each, None) for each in ("scale", "_scale"))
        return next(
            each for each in (getattr(layer, "weight_scale", None), *held) if each is not None
        )

    scale(_LAYER).data.copy_(scale(_NEIGHBOUR))


def _permuted(model: Any, original: Any) -> None:
    weight = model.get_submodule(_LAYER).weight.data
    weight.copy_(weight.roll(1, dims=0))


def _gain(model: Any, original: Any, when: Callable[[], bool] = lambda: True) -> None:
    model.get_submodule(_LAYER).register_forward_hook(lambda m, x, y: y * 1.02 if when() else y)


def _gradient_format(model: Any, original: Any) -> None:
    layer = model.get_submodule(_LAYER)
    is_e4m3 = layer.config.cast_config_grad_output.target_dtype == torch.float8_e4m3fn
    dtype = torch.float8_e5m2 if is_e4m3 else torch.float8_e4m3fn
    names = "cast_config_grad_output", "cast_config_grad_output_for_grad_weight"
    casts = {n: dataclasses.replace(getattr(layer.config, n), target_dtype=dtype) for n in names}
    layer.config = dataclasses.replace(layer.config, **casts)


_SERVED = ("torchao INT8", "quanto FP8", "compressed-tensors W4A16")
FAULTS = {
    "left unquantised": Fault(("torchao rowwise", *_SERVED), _unquantised),
    "a neighbour's scales": Fault((*_SERVED, "compressed-tensors FP8"), _neighbours_scales),
    "rows permuted": Fault(("torchao rowwise", *_SERVED), _permuted, before=True),
    "a 2% gain": Fault(("torchao rowwise", *_SERVED), _gain),
    "a stale static scale": Fault(
        ("compressed-tensors FP8",), lambda m, _: m.get_submodule(_LAYER).input_scale.data.div_(8)
    ),
    "a wrong gradient format": Fault(("torchao tensorwise", "torchao rowwise"), _gradient_format),
    "a gain only when compiled": Fault(
        ("torchao tensorwise", "torchao FP8 weights"),
        lambda model, original: _gain(model, original, torch.compiler.is_compiling),
        mode="default",
    ),
}


def _memory(field: str) -> float:
    """In GB."""
    line = next(
        each for each in Path("/proc/self/status").read_text().splitlines() if field in each
    )
    return int(line.split()[1]) * 1024 / 1e9


def audited(
    model_name: str, config_name: str, fault_name: str | None, threads: int
) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    config, fault = CONFIGS[config_name], FAULTS.get(fault_name or "")
    original, call, calibration = MODELS[model_name]()
    with quantcheck.simulate(config.target) if config.target else contextlib.nullcontext():
        if fault:
            del original.model.layers[_BLOCKS:]
        model = copy.deepcopy(original)
        if fault and fault.before:
            fault.plant(model, original)
        quantized(model, config, calibration)
        taken = {name for name, module in model.named_modules() if is_taken(module, name)}
        if fault and not fault.before:
            fault.plant(model, original)
        recipe = {"*": config.recipe, "lm_head": "unquantised"} if fault else None
        Path("/proc/self/clear_refs").write_text("5")  # so the peak is the audit's own
        before, started = _memory("VmRSS"), time.perf_counter()
        with torch.set_grad_enabled(model.training):
            report = quantcheck.audit(
                model, call, original=original, recipe=recipe, mode=fault.mode if fault else "eager"
            )
    rows = report.layers
    wrong = rows[rows.outcome != "passed"]
    wanted = rows.layer.map(lambda name: config.recipe if name in taken else "unquantised")
    is_exact = (rows.recipe == wanted) & rows.distance.isna()
    return {
        "model": model_name,
        "config": config_name,
        "fault": fault_name,
        "as_expected": bool(
            set(wrong.layer) == {_LAYER} if fault else report.ok and is_exact.all()
        ),
        "layers": int(rows.layer.nunique()),
        "gemms": len(rows),
        "causes": sorted(set(wrong.cause)),
        "others": [] if fault else sorted(set(rows.recipe[~is_exact])),
        "first_failure": next(iter(wrong.layer + ": " + wrong.detail), None),
        "seconds": round(time.perf_counter() - started, 1),
        "more_gb": round(_memory("VmHWM") - before, 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=list(MODELS))
    parser.add_argument("--config", action="append", choices=list(CONFIGS))
    parser.add_argument(
        "--faults", action="store_true", help="Plant them, in place of clean audits."
    )
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    configs = given.config or list(CONFIGS)
    jobs: list[tuple[str, str, str | None]] = [
        (m, c, None) for m in given.model or MODELS for c in configs
    ]
    if given.faults:
        jobs = [
            ("SmolLM2-135M", c, name)
            for name, f in FAULTS.items()
            for c in f.configs
            if c in configs
        ]
    unexpected = 0
    for job in jobs:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            record = pool.apply(audited, (*job, given.threads))
        print(json.dumps(record), flush=True)
        unexpected += not record["as_expected"]
    return int(unexpected > 0)


if __name__ == "__main__":
    sys.exit(main())
