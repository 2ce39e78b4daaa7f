"""The smoke tier is a part of the quick one that leaves out no op, and nothing that is named."""

from quantcheck.harness.ops import OPS
from quantcheck.harness.runner.plan.tiers import quick_tier, smoke_tier
from quantcheck.suites.subjects.reference import subject


def test_it_has_each_op_once_in_a_quantised_recipe_and_compiles_a_linear_layer():
    cells = smoke_tier(subject, {}, on_gpu=False)
    assert set(cells) < set(quick_tier(subject, {}, on_gpu=False))
    assert sorted(cell.op for cell in cells) == sorted([*OPS, "linear"])
    assert {(cell.recipe == "bf16", cell.variant) for cell in cells} == {(False, "base")}
    assert [cell.mode for cell in cells if cell.op == "linear"] == ["eager", "reduce-overhead"]


def test_what_is_named_runs():
    named = {"op": ["gemm"], "recipe": ["mxfp8", "nvfp4"], "mode": ["eager", "default"]}
    cells = smoke_tier(subject, named, on_gpu=False)
    assert len({(cell.recipe, cell.mode) for cell in cells}) == len(cells) == 4
