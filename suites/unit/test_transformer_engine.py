"""TransformerEngine's adapter, and the stand-in's own arithmetic, without the library.

The reference takes its place here. `nox -s transformer_engine` runs its real modules.
"""

import dataclasses
import importlib.metadata
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import quantcheck
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.suites.subjects import reference, te_stand_in, transformer_engine
from quantcheck.suites.subjects.te_stand_in import casts, loading, pointwise
from suites.unit.helpers import ON_CPU, assert_passes, config_of, judge, only

QUESTIONS = ("fp8", "fp8_block_scaling", "mxfp8", "nvfp4")


@pytest.fixture
def library(monkeypatch):
    """It has every recipe and the fused path, and notes how its grouped layer is used."""
    made = types.ModuleType("transformer_engine.pytorch")
    vars(made).update({n: getattr(quantcheck.reference, n) for n in quantcheck.reference.__all__})
    vars(made).update({f"is_{q}_available": lambda return_reason: (True, "") for q in QUESTIONS})
    made.is_module_grouped_tensor_path_supported = lambda recipe, dtype: True
    made.fused, made.groups = [], set()

    class GroupedLinear(quantcheck.reference.GroupedLinear):
        __module__ = "transformer_engine.pytorch"

        def __init__(self, *sizes, use_grouped_tensor=False, **arguments):
            made.fused.append(use_grouped_tensor)
            super().__init__(*sizes, use_grouped_tensor=False, **arguments)

        def forward(self, x, splits, **keywords):
            made.groups.update(map(int, splits))
            return super().forward(x, splits, **keywords)

    made.GroupedLinear = GroupedLinear
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", made)
    monkeypatch.setitem(sys.modules, "transformer_engine.common.recipe", quantcheck.reference)
    return made


def judged(library, *cell, **options):
    return judge(lambda case: transformer_engine.built(case, library), *cell, **options)


def case_of(op, recipe):
    return Instances(config_of(reference.module, op, recipe, **ON_CPU)).main.case


def test_the_library_itself_needs_a_gpu():
    assert judge(transformer_engine.module, **ON_CPU).reason == "TransformerEngine needs a GPU"


@only("numerics")
def test_the_adapter_drives_a_library_with_its_signatures(library):
    assert_passes(judged(library, "linear", "nvfp4", variant="nearest_rounding"))


def test_a_recipe_that_the_library_refuses_is_skipped_with_its_reason(library):
    library.is_mxfp8_available = lambda return_reason: (False, "not on this GPU")
    row = judged(library, "linear", "mxfp8")
    assert row.outcome == "skipped"
    assert row.reason.endswith("not on this GPU")


def test_a_disabled_context_still_gets_a_recipe(library):
    adapter = transformer_engine._TransformerEngine(case_of("linear", "bf16"), library, None)
    given = adapter.autocast_arguments()
    assert not given["enabled"]
    assert given["recipe"] is not None


def test_the_group_for_fsdp_is_the_default_one(library):
    case = dataclasses.replace(case_of("linear", "bf16"), fallback="fsdp_group")
    try:
        adapter = transformer_engine._TransformerEngine(case, library, None)
        assert dist.get_rank(adapter.module.fsdp_group) == 0
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("recipe", "variant", "padded"),
    [
        ("nvfp4", "nearest_rounding", True),
        ("mxfp8", "return_bias", True),
        ("mxfp8", "host_splits", False),
    ],
)
@only("numerics")
def test_groups_are_padded_where_the_library_needs_it(library, recipe, variant, padded):
    assert_passes(judged(library, "grouped_linear", recipe, variant=variant, shapes="static"))
    assert all(rows % 128 == 0 for rows in library.groups) == padded


@pytest.mark.parametrize("lack", ["the path", "the question"])
def test_base_does_not_judge_the_hosts_path_in_place_of_the_fused_one(library, lack):
    case = case_of("grouped_linear", "fp8_current")
    transformer_engine.built(case, library)
    library.is_module_grouped_tensor_path_supported = lambda recipe, dtype: False
    if lack == "the question":
        del library.is_module_grouped_tensor_path_supported
    with pytest.raises(quantcheck.Unsupported, match="no fused path"):
        transformer_engine.built(case, library)
    transformer_engine.built(dataclasses.replace(case, variant="no_input_grad"), library)
    transformer_engine.built(case_of("grouped_linear", "fp8_delayed"), library)
    assert library.fused == [True, False, False]


def test_the_adapter_reads_each_operands_column_of_the_history():
    case = case_of("layernorm_mlp", "fp8_delayed")
    adapter = transformer_engine._TransformerEngine(case, quantcheck.reference, None)
    adapter.module.fp8_meta = {
        key: types.SimpleNamespace(amax_history=start + torch.arange(width)[None])
        for key, start, width in (("scaling_fwd", 0, 6), ("scaling_bwd", 10, 4))
    }
    assert {name: int(column) for name, column in adapter.amax_histories().items()} == {
        "fc1_input": 0,
        "fc1_weight": 1,
        "fc1_output": 2,
        "fc1_grad_output": 10,
        "fc2_input": 3,
        "fc2_weight": 4,
        "fc2_output": 5,
        "fc2_grad_output": 12,
    }


@pytest.mark.parametrize("name", ["transformer_engine", "transformer_engine_stand_in"])
def test_each_xfail_names_a_cell(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", dict)
    planner = Planner(Request(axes={"subject": [name]}))
    planner.subjects[name] = dataclasses.replace(planner.subjects[name], absent=())
    monkeypatch.setattr(planner, "_version_of", lambda *names, **subject: "2.22.0")
    assert planner.unmatched_entries([]) == []


def test_blackwell_is_given_the_blocks_that_the_library_emulates(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", types.ModuleType("transformer_engine"))
    planner = Planner(Request(axes={"subject": ["transformer_engine"]}))

    def skip(recipe, generation):
        cell = Cell.from_id(f"transformer_engine/linear/{recipe}/eager/static/none/base")
        return planner.plan(cell, GENERATIONS[generation]).skip

    assert skip("fp8_block", "sm100") is None
    assert skip("mxfp8", "sm90")


def test_the_stand_in_gives_no_verdict_for_a_gpu():
    case = dataclasses.replace(case_of("linear", "bf16"), generation="sm90")
    with pytest.raises(quantcheck.Unsupported, match="says nothing of a GPU"):
        te_stand_in.module(case)


def test_a_function_that_the_stand_in_lacks_can_be_named_and_not_called():
    absent = loading._extension().fused_attn_fwd
    with pytest.raises(NotImplementedError, match=r"no transformer_engine_torch\.fused_attn_fwd"):
        absent()


def test_an_amax_history_moves_on_only_where_the_step_had_an_amax():
    history, scale = torch.tensor([[2.0, 0.0], [8.0, 8.0], [4.0, 4.0]]), torch.full((2,), 3.0)
    casts.fused_amax_and_scale_update_after_reduction(
        history[0].clone(), [history], [scale], "max", casts.DType.kFloat8E4M3, 0
    )
    assert history.t().tolist() == [[0, 4, 2], [0, 8, 4]]
    assert scale.tolist() == [448 / 8, 3]


def test_the_norms_gradients_are_autograds():
    torch.manual_seed(0)
    x, gamma, beta = (torch.randn(s, requires_grad=True) for s in ((4, 8), (8,), (8,)))
    grad, functions = torch.randn(4, 8), pointwise.FUNCTIONS
    expected = F.layer_norm(x, (8,), gamma + 1, beta, 1e-5)
    settings = 1e-5, None, None, casts.DType.kFloat32, 0, True
    y, mean, rsigma = functions["layernorm_fwd"](x, gamma, beta, *settings)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        functions["layernorm_bwd"](grad, x, mean, rsigma, gamma, 0, True),
        torch.autograd.grad(expected, (x, gamma, beta), grad),
    )
