"""Tiers, named axes, and what is planned for each generation."""

import itertools
import sys

import pytest

from quantcheck.harness.cli.list import listing
from quantcheck.harness.ops import OPS
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.subjects import DEFAULT_SUBJECTS
from quantcheck.harness.runner.plan.tiers import axis_values
from quantcheck.harness.spec.axes import DYNAMO_MODES, SHAPES, Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.generations import GENERATIONS, find_generation
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.reference_impl.modules.serving_linear import SCHEMES
from suites.unit.helpers import ROOT, write

EXAMPLE = str(ROOT / "examples" / "my_subject.py")
NEEDS_HARDWARE = """
    import quantcheck
    subject = quantcheck.Subject("mine", requires={requires})
    subject.implements("linear", recipes=["fp8_rowwise", "mxfp8"], variants=["no_bias"])(print)
"""


def planned(generation="cpu", tier=None, **axes):
    planner = Planner(Request(axes=axes, tier=tier))
    target = GENERATIONS[generation]
    return [planner.plan(cell, target) for cell in planner.cells(target)]


def running(*args, **axes):
    return [entry.cell for entry in planned(*args, **axes) if not entry.skip]


@pytest.mark.parametrize("source", [*DEFAULT_SUBJECTS, EXAMPLE])
def test_the_quick_tier_runs_every_value_that_a_subject_has(source):
    quick, full = running(subject=[source]), running(tier="full", subject=[source])
    assert {cell.mode for cell in quick} == {cell.mode for cell in full} >= set(DYNAMO_MODES)
    assert {cell.shapes for cell in quick} == set(SHAPES)
    assert {(c.op, c.recipe) for c in quick} == {(c.op, c.recipe) for c in full}
    assert len(quick) < len(full)


@pytest.mark.parametrize("tier", ["quick", "full"])
def test_no_cell_is_planned_twice_and_only_the_undeclared_are_left_out(tier):
    planner, cpu = Planner(Request(tier=tier)), GENERATIONS["cpu"]
    cells, left_out = planner.cells(cpu), planner.undeclared_cells(cpu)
    assert len(cells) == len(set(cells))
    assert all(map(planner.is_declared, cells))
    assert not any(map(planner.is_declared, left_out))
    assert {cell[:3] for cell in (*cells, *left_out)} == {
        (subject, op.name, recipe)
        for subject, op in itertools.product(DEFAULT_SUBJECTS, OPS.values())
        for recipe in op.recipes_among(RECIPES)
    }


def test_the_full_tier_is_a_product_for_base_but_autotunes_once_on_a_cpu():
    axes = {"subject": ["reference"], "op": ["linear"], "variant": ["base"], "fallback": ["none"]}
    on_gpu = {entry.cell[2:5] for entry in planned("sm90", **axes)}
    assert on_gpu == set(
        itertools.product(RECIPES.keys() - {"nvfp4_torchao"}, DYNAMO_MODES, SHAPES)
    )
    assert [c.recipe for c in running(**axes) if c.mode == "max-autotune"] == ["fp8_current"]


def test_each_op_has_its_own_modes_and_a_named_one_that_it_lacks_says_so():
    modes = {cell.mode for cell in running(op=["train_step"])}
    assert modes == {"eager", "regional", "full"}
    assert {entry.cell.op for entry in planned(mode=["regional"])} == {"train_step"}
    skips = {entry.skip for entry in planned(op=["linear"], mode=["regional"])}
    assert skips == {"linear has no mode regional"}


@pytest.mark.parametrize("count", [1, 3, 7])
def test_shards_share_the_cells_and_the_work_evenly(count):
    whole, shards = planned(), []
    for index in range(1, count + 1):
        planner = Planner(Request(shard=[index, count]))
        shards.append(planner.cells(GENERATIONS["cpu"]))
    assert sorted(itertools.chain(*shards)) == sorted(entry.cell for entry in whole)
    work = [len(set(shard) & {entry.cell for entry in whole if not entry.skip}) for shard in shards]
    assert max(work) - min(work) <= 1


def test_a_variant_runs_alone_in_two_modes():
    cells = running(subject=["reference"], variant=["no_bias"])
    expected = itertools.product(["fp8_current", "mxfp8"], ["eager", "default"], ["static"])
    assert {cell[2:5] for cell in cells} == set(expected)


def test_a_fallback_runs_alone_in_the_ops_that_have_it():
    cells = running(subject=["reference"], fallback=["fp8_output"])
    ops, recipes = ["linear", "layernorm_linear"], ["fp8_current", "mxfp8"]
    expected = itertools.product(ops, recipes, ["eager", "default"], ["base"])
    assert {(c.op, c.recipe, c.mode, c.variant) for c in cells} == set(expected)
    full = running(tier="full", subject=["reference"])
    assert not [cell for cell in full if cell.fallback != "none" and cell.variant != "base"]


def test_the_reference_has_every_variant_and_fallback_and_the_quick_tier_every_fallback():
    full = planned(tier="full", subject=["reference"])
    assert {e.cell.variant for e in full if not e.skip} == set(axis_values([])["variant"]) - {
        "past_int32"
    }
    left_out = Planner(Request(tier="full"), ["reference"]).undeclared_cells(GENERATIONS["cpu"])
    # Its layer for inference has `merged`, and only the op `linear`.
    lacking = {(cell.op, cell.recipe) for cell in left_out if cell.variant != "merged"}
    assert {recipe for op, recipe in lacking if op == "linear"} == {"nvfp4_torchao"}
    lacking.remove(("train_step", "bf16"))  # its passes refuse a model with nothing converted
    serving = "norm_quant", "activation_quant", "paged_attention", "moe"
    assert {recipe for op, recipe in lacking if op not in serving} == {"nvfp4_torchao", *SCHEMES}
    assert {cell.fallback for cell in running(subject=["reference"])} == set(FALLBACKS)


def test_a_named_fallback_that_cannot_hold_is_skipped_with_the_reason():
    axes = {"subject": ["reference"], "op": ["linear"], "mode": ["eager"], "recipe": ["bf16"]}
    entries = planned(fallback=["fp8_output", "checkpoint", "debug"], variant=["no_bias"], **axes)
    assert [entry.skip for entry in entries] == [
        "linear in bf16, variant no_bias, has no fallback fp8_output",
        "linear in bf16, variant no_bias, has no fallback checkpoint",
        None,
    ]


def test_transformer_engine_is_skipped_where_it_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    skips = {entry.skip for entry in planned(subject=["transformer_engine"])}
    assert skips == {"transformer_engine is not installed"}


@pytest.mark.parametrize("tier", [None, "quick", "full"])
def test_a_named_cell_always_runs(tier):
    cell = Cell("reference", "linear", "fp8_block", "max-autotune", "auto", "none", "no_bias")
    assert running(tier=tier, **{axis: [value] for axis, value in cell._asdict().items()}) == [cell]


def test_a_variant_runs_in_a_recipe_that_the_subject_has():
    assert {
        cell.recipe for cell in running(subject=["torch"], op=["linear"], variant=["no_bias"])
    } == {"fp8_static"}


@pytest.mark.parametrize(
    ("generation", "skips"),
    [
        ("cpu", [None, None]),
        ("sm80", ["sm80 has no row-wise FP8 GEMM", "sm80 has no MXFP8 GEMM"]),
        ("sm89", [None, "sm89 has no MXFP8 GEMM"]),
        ("sm100", [None, None]),
    ],
)
def test_a_generation_without_the_gemm_skips_unless_the_subject_emulates(
    generation, skips, tmp_path
):
    source = write(tmp_path / "mine.py", NEEDS_HARDWARE.format(requires=[]))
    axes = {"op": ["linear"], "recipe": ["fp8_rowwise", "mxfp8"], "mode": ["eager"]}
    axes |= {"shapes": ["static"], "variant": ["base"], "fallback": ["none"]}
    assert [e.skip for e in planned(generation, subject=[str(source)], **axes)] == skips
    assert [e.skip for e in planned(generation, subject=["reference"], **axes)] == [None, None]


def test_an_absent_library_skips_every_cell(tmp_path):
    source = write(tmp_path / "mine.py", NEEDS_HARDWARE.format(requires=["no_such_library"]))
    assert {e.skip for e in planned(subject=[str(source)])} == {"no_such_library is not installed"}


def test_the_listing_names_the_gemms_once_for_a_generation_of_two_cards():
    lines = list(listing(Planner(Request(axes={"op": ["quantize"]})), GENERATIONS["sm90"]))
    assert [line.split()[0] for line in lines[1:4]] == ["Hardware", "Data-sheet", "Data-sheet"]


def test_the_listing_tells_run_xfail_skip_and_emulation_apart():
    lines = [" ".join(line.split()) for line in listing(Planner(Request()), GENERATIONS["sm89"])]
    assert "fp8_delayed, fp8_rowwise, fp8_static, w8a8_fp8, w8a8_int8, w8a16_fp8" in lines[1]
    assert "run reference/linear/fp8_current/eager/static/none/base" in lines
    assert "run reference/linear/mxfp8/eager/static/none/base emulated" in lines
    assert any(line.startswith("xfail torchao/quantize/nvfp4_torchao/") for line in lines)
    assert any(
        line.startswith("skip torch/gemm/mxfp8/") and "sm89 has no" in line for line in lines
    )
    assert not any(line.startswith("Warning") for line in lines)


@pytest.mark.parametrize("spelling", ["sm90", "SM90", "sm_90", "H100"])
def test_spellings_of_a_generation(spelling):
    assert find_generation(spelling).name == "sm90"


def test_a_checkout_beside_a_subject_wins_but_an_adapter_never_hides_its_library(
    tmp_path, monkeypatch
):
    for folder in ("installed", "checkout", "adapters"):
        (tmp_path / folder).mkdir()
    for name in ("first_library", "second_library"):
        write(tmp_path / "installed" / f"{name}.py", "WHERE = 'installed'")
    write(tmp_path / "checkout/first_library.py", "WHERE = 'checkout'")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    text = (
        NEEDS_HARDWARE.format(requires=[])
        + "    import {} as library; subject.name = library.WHERE"
    )
    beside = write(tmp_path / "checkout/adapter.py", text.format("first_library"))
    namesake = write(tmp_path / "adapters/second_library.py", text.format("second_library"))
    names = {entry.cell.subject for entry in planned(subject=[str(beside), str(namesake)])}
    assert names == {"checkout", "installed"}


def test_two_subjects_may_not_share_a_name(tmp_path):
    files = [str(write(tmp_path / n, NEEDS_HARDWARE.format(requires=[]))) for n in ("a.py", "b.py")]
    with pytest.raises(UsageError, match="both named 'mine'"):
        planned(subject=files)
    assert planned(subject=[files[0]] * 2) == planned(subject=files[:1])
