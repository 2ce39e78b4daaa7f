"""The options of a run, declared once for the command line and for pytest's `--qc-` flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantcheck.harness.results.records import MOST_SHARDS, Request
from quantcheck.harness.spec.axes import AXES, MODES, SHAPES
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.recipes import RECIPES

_LONGEST_BUDGET = 7 * 24 * 3600


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    metavar: str | None = None  # None for a switch
    repeats: bool = False
    kind: type = str

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


def _axis(name: str, values: str) -> Flag:
    return Flag(name, f"{values}. Repeatable.", "NAME", repeats=True)


SELECTION = (
    _axis(
        "subject",
        "reference, torchao, torch (the default three), torch_plain, torchao_inference, "
        "torchao_prototypes, transformer_engine, transformer_engine_stand_in, vllm, sglang, "
        "compressed_tensors, modelopt, quanto, torchtitan, a name that an installed package "
        "registers, a .py file "
        "or a module",
    ),
    _axis("op", "Such as quantize, linear or layernorm_mlp"),
    _axis("recipe", ", ".join([*RECIPES, "or one that the subject declares"])),
    _axis("mode", ", ".join(MODES)),
    _axis("shapes", ", ".join(SHAPES)),
    _axis("fallback", ", ".join(FALLBACKS)),
    _axis("variant", "base, or the name of one of an op's variants"),
    Flag("cell", "A cell's id, in place of those axes. Repeatable.", "ID", repeats=True),
    Flag(
        "tier",
        "smoke, quick or full. The default is quick, or full if an axis but --subject is named.",
        "TIER",
    ),
    Flag("expect", "A TOML file of xfails and skips. Repeatable.", "FILE", repeats=True),
    Flag("shard", "Only every Nth cell of the selection, from the Ith, such as 1/4.", "I/N"),
)
EXECUTION = (
    Flag(
        "target",
        "A GPU generation to simulate and build for, or none. The default is sm90 without a GPU. "
        "Repeatable.",
        "NAME",
        repeats=True,
    ),
    Flag("seed", "Draw other inputs. The default is 0.", "N", kind=int),
    Flag(
        "shape",
        "Also judge these sizes, such as 4096x7168x2048 or tokens=512,heads=32. Repeatable.",
        "SIZES",
        repeats=True,
    ),
    Flag("ranks", "For the variants that run on several: 2, the default, 4 or 8.", "N", kind=int),
    Flag("out", "The run's folder. The default is a new one under quantcheck-runs/.", "DIR"),
    Flag(
        "timeout",
        f"For each cell, and thrice that for a simulation. The default is {Request.timeout:g}.",
        "SECONDS",
        kind=float,
    ),
    Flag(
        "batch",
        "A name for the shards of one run. Without it, a report joins them by time.",
        "NAME",
    ),
    Flag("no-bench", "Do not time the cells that pass."),
    Flag("resume", "Run the missing cells of the run in --out, or of the latest one."),
    Flag(
        "require-device", "cuda, or a generation such as sm90: anything else is an error.", "NAME"
    ),
)
# Only `quantcheck run` has these, since pytest and Slurm keep their own time.
BUDGETING = (
    Flag(
        "budget",
        "Run what tells most first, on as many workers as there are cores, and stop within this "
        "time. A cell that was not reached is no failure.",
        "SECONDS",
        kind=float,
    ),
    Flag(
        "earlier",
        "A run, or a folder of runs. With --budget, what passed there comes last. Repeatable.",
        "RUN",
        repeats=True,
    ),
)


def request_from(values: Mapping[str, Any]) -> Request:
    timeout, budget = values.get("timeout"), values.get("budget")
    if budget is not None and not 0 < budget <= _LONGEST_BUDGET:
        raise UsageError(
            f"--budget must be a number of seconds above 0, up to a week, not {budget:g}"
        )
    if values.get("earlier") and budget is None:
        raise UsageError("--earlier orders the cells of a run with a --budget: give that too")
    return Request(
        axes={axis: list(values[axis]) for axis in AXES if values.get(axis)},
        cells=list(values.get("cell") or ()),
        seed=values.get("seed") or 0,
        own_shapes=list(values.get("shape") or ()),
        ranks=Request.ranks if values.get("ranks") is None else values["ranks"],
        tier=values.get("tier"),
        expect=list(values.get("expect") or ()),
        targets=list(values.get("target") or ()),
        timeout=Request.timeout if timeout is None else timeout,
        bench=not values.get("no_bench"),
        shard=_shard(values["shard"]) if values.get("shard") is not None else None,
        batch=values.get("batch"),
        budget=budget,
        earlier=list(values.get("earlier") or ()),
    )


def _shard(text: str) -> list[int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise UsageError(
            f"--shard must be I/N with 1 <= I <= N <= {MOST_SHARDS}, such as 1/4, not {text!r}"
        )
    return [int(found[1]), int(found[2])]
