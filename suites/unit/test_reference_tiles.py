"""Every tile that the autotuner may choose, alone, before the oracle: on a GPU if there is one."""

import dataclasses
import functools

import pytest

from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels import tuning
from quantcheck.suites.subjects.reference import subject
from suites.unit.helpers import DEVICE, ON_GPU, wrong_tensors

pytest.importorskip("triton")

PATH = hardware.architecture(DEVICE) if ON_GPU else "sm90"
PRODUCTS = ("unlike_blocks", "nan")
CACHES = ("gaussian", "empty_caches", "rising_scores")
USES = {
    "fp8": [
        ("gemm", "fp8_rowwise", "fast_accumulation", PRODUCTS),
        ("grouped_gemm", "fp8_rowwise", "fast_accumulation", ("odd_experts_empty",)),
    ],
    "two_sums": [
        ("gemm", "fp8_current", "ragged", PRODUCTS),
        ("gemm", "fp8_block", "base", PRODUCTS),
        ("grouped_gemm", "fp8_block", "ragged", ("odd_experts_empty",)),
    ],
    "wide": [("gemm", "bf16", "ragged", PRODUCTS)],
    "fp8_cache": [("attention", "fp8_static", "decode", CACHES)],
    "attention": [
        ("attention", "fp8_static", "output_scale", CACHES),
        ("attention", "bf16", "decode", CACHES),
        ("attention", "bf16", "head_size_80", CACHES[:1]),
    ],
}


def _alone(tile, kind):
    return {"fp8_cache": (), "attention" if kind == "fp8_cache" else kind: (tile,)}


def judged_in(tile, kind, use, monkeypatch):
    """The launches, once their results have passed."""
    op, recipe, variant, families = use
    alone = dataclasses.replace(tuning.TUNINGS[PATH], **_alone(tile, kind))
    monkeypatch.setattr(tuning, "TUNINGS", {PATH: alone})

    def builder(case):
        context = functools.partial(hardware.targeting, PATH)
        built = find_implementation(subject, op, recipe).build(case)
        return dataclasses.replace(built, context=context)

    launches = []
    with running_kernels(DEVICE, lambda launch, _: launches.append(launch)):
        for family in families:
            assert not wrong_tensors(builder, op, recipe, variant, family=family)
    return [launch for launch in launches if "BLOCK_N" in launch.kwargs]


def tiles_of(kind):
    return getattr(tuning.TUNINGS.get(PATH), kind, ())


@pytest.mark.parametrize(
    ("tile", "kind", "use"),
    [
        pytest.param(tile, kind, use, id="-".join(map(str, (kind, index, *use[:3]))))
        for kind, uses in USES.items()
        for index, tile in enumerate(tiles_of(kind))
        for use in uses
    ],
)
def test_each_tile(tile, kind, use, monkeypatch):
    launches = judged_in(tile, kind, use, monkeypatch)
    assert {(each.kwargs["BLOCK_N"], each.kwargs["DESCRIBED"]) for each in launches} == {
        (tile.n, tile.described)
    }


@pytest.mark.parametrize(
    "use",
    [
        ("attention", "fp8_static", "decode", CACHES),
        ("attention", "bf16", "base", CACHES),
        ("paged_attention", "bf16", "sinks", CACHES[:1]),
        ("paged_attention", "fp8_static", "sliding_window", CACHES[:1]),
    ],
    ids=lambda use: "-".join(use[:3]),
)
def test_keys_that_are_shared_between_programs(use, monkeypatch):
    from quantcheck.reference_impl.kernels import split_keys_triton

    monkeypatch.setattr(split_keys_triton, "_FEWEST_KEYS", 32)
    monkeypatch.setattr(hardware, "multiprocessors", lambda device: 10_000)
    for tile in (tile for tile in tiles_of("attention") if tile.resident):
        launches = judged_in(tile, "attention", use, monkeypatch)
        assert min(launch.programs[1] for launch in launches) > 1
