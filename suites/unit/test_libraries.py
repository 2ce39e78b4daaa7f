"""The subjects that only `nox -s libraries` runs, on a machine without their libraries."""

import importlib.metadata
import sys
from dataclasses import replace

import pytest

from benchmarks import undeclared
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.subjects import DEFAULT_SUBJECTS
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.operand_keys import keys_of
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.harness.spec.subject import recipes_of

MODULES = {
    "vllm": "vllm",
    "sglang": "sglang",
    "compressed_tensors": "compressed_tensors",
    "modelopt": "modelopt",
    "quanto": "optimum.quanto",
}
ALL_MODULES = MODULES | {"torchtitan": "torchtitan"}


@pytest.mark.parametrize("name", ALL_MODULES)
def test_it_is_planned_and_skipped_and_each_of_its_xfails_names_a_cell(name, monkeypatch):
    monkeypatch.setitem(sys.modules, module := ALL_MODULES[name], None)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", dict)
    planner, cpu = Planner(Request(axes={"subject": [name]})), GENERATIONS["cpu"]
    cells = planner.cells(cpu)
    assert {planner.plan(cell, cpu).skip for cell in cells} == {f"{module} is not installed"}
    assert name not in DEFAULT_SUBJECTS

    planner.subjects[name] = replace(planner.subjects[name], absent=())
    assert planner.unmatched_entries(cells) == []


def test_the_subjects_that_measure_the_diagnosis_declare_no_convention():
    for name in MODULES:
        for recipe in recipes_of(getattr(undeclared, name)).values():
            if recipe.name not in RECIPES:
                keys = [keys_of(cast) for cast in recipe.casts.values()]
                assert all(
                    k == "unquantised" or set(k) <= {"format", "scale", "block"} for k in keys
                )
