"""Seeded property tests of the quantisers, the matrix, sharding and the stored results."""

import dataclasses
import itertools
import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantcheck
from quantcheck.harness.ops import OPS
from quantcheck.harness.oracle.cast import CastExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.results import records
from quantcheck.harness.results.records import CheckRecord, Diagnosis, Request, Row
from quantcheck.harness.results.store import RunWriter, load_run
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.tiers import axis_values
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.reference_impl.recipes import NAMED_RECIPES
from suites.unit.stored import MANIFEST

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
MEASURED = ["fp8_current", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp8_floor", "nvfp4"]
recipes, roles = st.sampled_from(MEASURED), st.sampled_from(["input", "weight"])


@st.composite
def matrices(draw):
    rng = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    shape = [32 * draw(st.integers(1, 5)) for _ in range(2)]
    octaves = torch.randn(shape, generator=rng) * draw(st.floats(0, 4)) + draw(st.integers(-20, 20))
    kept = torch.rand(shape, generator=rng) >= draw(st.sampled_from([0, 0.5, 0.99]))
    return (torch.randn(shape, generator=rng) * 2**octaves * kept).bfloat16()


def written(matrix, recipe, role):
    return next(Operand(matrix, RECIPES[recipe].casts[role]).legal())


@seeded
@given(matrices(), recipes, roles)
def test_the_reference_gives_a_legal_result_for_any_matrix(matrix, recipe, role):
    quantizer = getattr(NAMED_RECIPES[recipe].quantizers(torch.device("cpu")), role)
    expectation = CastExpectation(Operand(matrix, RECIPES[recipe].casts[role]), columnwise=False)
    assert not expectation.judge([quantizer.rowwise(matrix).dequantize().float()]).problem


@seeded
@given(matrices(), recipes, roles, st.integers(-8, 8))
def test_a_quantiser_commutes_with_signs_and_powers_of_two(matrix, recipe, role, exponent):
    factor = -(2.0**exponent)
    scaled = written(matrix * factor, recipe, role).values
    assert torch.equal(scaled, written(matrix, recipe, role).values * factor)


@seeded
@given(matrices(), recipes, roles)
def test_a_value_moves_half_a_step_at_most_unless_it_is_clipped(matrix, recipe, role):
    result = written(matrix, recipe, role)
    allowed = spacing(result.scaled, result.cast.format) * result.decode * (0.5 + 2**-16)
    inside = (result.scaled.abs() < result.cast.max) & (result.decode > 0)
    assert ((result.values - matrix).abs() <= allowed)[inside].all()
    assert (result.values * matrix >= 0).all()


def some(values):
    return st.lists(st.sampled_from(list(values)), min_size=1, max_size=3, unique=True)


@st.composite
def subjects(draw):
    subject = quantcheck.Subject("mine")
    for op in map(OPS.get, draw(some(OPS))):
        names = {
            "recipes": draw(some(op.recipes_among(RECIPES))),
            "variants": draw(some(n for n, v in op.variants.items() if not v.needs_fixed_weights)),
        }
        subject.implements(op.name, **names)(print)
    return subject


AXIS_VALUES = axis_values([])
named = st.fixed_dictionaries({}, optional={a: some(values) for a, values in AXIS_VALUES.items()})
tiers, generations = st.sampled_from(["quick", "full"]), st.sampled_from(list(GENERATIONS.values()))


@seeded
@given(subjects(), named, tiers, generations)
def test_a_selection_has_no_cell_twice_and_only_the_named_values(subject, axes, tier, generation):
    planner = Planner(Request(axes=axes, tier=tier), [subject])
    cells = planner.cells(generation)
    assert len(cells) == len(set(cells))
    assert all(getattr(cell, axis) in values for cell in cells for axis, values in axes.items())
    for cell in cells[:50]:
        assert planner.is_declared(cell) or planner.plan(cell, generation).skip


@seeded
@given(subjects(), st.fixed_dictionaries({a: some(v) for a, v in AXIS_VALUES.items()}), tiers)
def test_every_named_cell_is_planned(subject, axes, tier):
    cells = Planner(Request(axes=axes, tier=tier), [subject]).cells(GENERATIONS["cpu"])
    assert {cell[1:] for cell in cells} == set(itertools.product(*map(axes.get, AXIS_VALUES)))


@seeded
@given(subjects(), named, generations, st.integers(1, 9))
def test_shards_split_any_selection_and_its_work_evenly(subject, axes, generation, count):
    whole = Planner(Request(axes=axes, tier="quick"), [subject])
    shards = [
        Planner(Request(axes=axes, tier="quick", shard=[i + 1, count]), [subject]).cells(generation)
        for i in range(count)
    ]
    assert sorted(itertools.chain(*shards)) == sorted(whole.cells(generation))
    work = [sum(map(whole.is_declared, shard)) for shard in shards]
    assert max(work) - min(work) <= 1


texts, figures = st.text(), st.none() | st.floats(allow_nan=False, allow_infinity=False)
outcomes, evidence = st.sampled_from(records.Outcome), st.sampled_from(records.Evidence)
checks = st.builds(
    CheckRecord,
    outcome=outcomes,
    evidence=evidence,
    value=figures,
    limit=figures,
    detail=texts,
    tensor=st.none() | texts,
    symptoms=st.none() | st.lists(texts),
    diagnosis=st.none()
    | st.builds(Diagnosis, **dict.fromkeys(("operands", "map", "costs", "unmet"), st.lists(texts))),
)
rows = st.builds(
    Row,
    cell=st.builds(Cell, *[st.from_regex(r"[a-z]+", fullmatch=True)] * 7),
    outcome=outcomes,
    reason=texts,
    evidence=st.none() | evidence,
    checks=st.lists(checks, max_size=3).map(tuple),
    compile_seconds=figures,
    log=st.none() | texts,
)


@seeded
@given(st.lists(rows, max_size=4))
def test_rows_come_back_from_disk_as_they_were_and_the_last_for_an_id_wins(written_rows):
    last = {row.cell.id: row for row in written_rows}
    with tempfile.TemporaryDirectory() as folder:
        writer = RunWriter(Path(folder))
        writer.write_manifest(dataclasses.replace(MANIFEST, cells=list(last)))
        writer.append(*written_rows)
        writer.close()
        run = load_run(Path(folder))
    assert (list(run.rows), list(run.notices)) == (list(last.values()), [])
