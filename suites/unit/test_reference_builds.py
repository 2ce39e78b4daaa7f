"""Each of the reference's tile configurations builds for each generation that claims it."""

import pytest
import torch

from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.targets.meta_device import META, GemmAudit, posing_as
from quantcheck.harness.judge.checks.build import watch_call
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.attention_backends import layer_attention
from quantcheck.reference_impl.kernels.tuning import TUNINGS
from quantcheck.suites.subjects.reference import subject
from suites.unit.helpers import config_of, slow

pytest.importorskip("triton")

# Between them, these reach every list of tiles and every kind of main loop.
EVERYWHERE = [
    ("gemm", "fp8_rowwise", "base"),
    ("gemm", "fp8_rowwise", "fast_accumulation"),
    ("gemm", "fp8_block", "base"),
    ("gemm", "mxfp8", "base"),
    ("gemm", "nvfp4", "base"),
    ("grouped_gemm", "bf16", "weight_gradient"),
    ("attention", "fp8_static", "output_scale"),
    ("quantize", "fp8_rowwise", "columnwise"),
    ("norm_quant", "w8a8_fp8", "layernorm_residual"),
    ("paged_attention", "fp8_static", "sinks"),
]
ON_THE_MAIN_TARGETS = [
    ("grouped_gemm", "fp8_rowwise", "fast_accumulation"),
    ("grouped_gemm", "fp8_block", "weight_gradient"),
    ("attention", "bf16", "head_size_128"),
    ("norm_quant", "mxfp8", "layernorm"),
    ("activation_quant", "w8a8_fp8_block", "clamped_swiglu"),
    ("activation_quant", "w8a8_int8", "geglu"),
    ("paged_attention", "fp8_static", "fp8_queries"),
    ("paged_attention", "w8a8_int8", "base"),
    ("paged_attention", "nvfp4", "base"),
    ("moe", "w8a8_fp8_block", "base"),
    ("linear", "fp8_delayed", "base"),
    ("linear", "fp8_block", "ragged"),
    ("linear", "nvfp4", "ragged"),
]
CASES = [(target, *case) for target in TUNINGS for case in EVERYWHERE] + [
    (target, *case) for target in ("sm90", "sm100") for case in ON_THE_MAIN_TARGETS
]


@pytest.mark.parametrize(
    ("target", "op", "recipe", "variant"),
    [case if case[0] == "sm90" else slow(*case) for case in CASES],
)
def test_every_configuration_builds(target, op, recipe, variant):
    builder = find_implementation(subject, op, recipe).build
    config = config_of(builder, op, recipe, variant, generation=target, device=torch.device("meta"))
    watched = watch_call(config)
    assert (watched.broken_rules, watched.stopped) == ([], None)
    launches = watched.launches
    # gfx942 has no type for the values of the block recipes, so their twins run.
    assert bool(launches) == (target != "gfx942" or recipe not in ("fp8_block", "mxfp8", "nvfp4"))
    decoded = recipe in ("mxfp8", "nvfp4") and recipe not in GENERATIONS[target].recipes
    for name, kernel_launches in launches.items():
        for build in (build for alternatives in kernel_launches for build in alternatives):
            assert not build.problem, build
            assert build.native == ("gemm" in name and recipe != "bf16" and not decoded), build
            assert target not in ("sm90", "sm100") or not build.binary.spilled_bytes, build


@pytest.mark.parametrize("target", ["sm89", "sm90", "sm100", "gfx950"])
def test_attention_builds_with_an_nvfp4_output(target):
    def builder(case):
        def call(query, *cache):
            packed = query.new_empty(*query.shape[:2], 32, dtype=torch.uint8)
            scales = query.new_empty(*query.shape[:2], 4, dtype=torch.float8_e4m3fn)
            with hardware.targeting(target):
                layer_attention(query, *cache, packed, "", "triton", case.scales["output"], scales)

        return call

    meta = torch.device("meta")
    watched = watch_call(
        config_of(builder, "attention_quant", "nvfp4", generation=target, device=meta)
    )
    ((builds,),) = watched.launches.values()
    assert [build.problem for build in builds] == [None] * len(builds)
    assert target not in ("sm90", "sm100") or not any(b.binary.spilled_bytes for b in builds)


@pytest.mark.parametrize(
    ("op", "recipe"), [("gemm", "fp8_rowwise"), ("grouped_gemm", "bf16"), ("attention", "bf16")]
)
def test_each_of_hoppers_tiles_copies_asynchronously(op, recipe):
    from quantcheck.harness.compat.triton.kernels import driver_for, intercepted

    copies, target = set(), GENERATIONS["sm90"]

    def note(alternatives):
        for launch in alternatives:
            ptx = launch.compile(target).asm["ptx"]
            copies.add(
                (launch.kwargs["DESCRIBED"], "cp.async.bulk.tensor" in ptx, "cp.async" in ptx)
            )

    builder = find_implementation(subject, op, recipe).build
    config = config_of(builder, op, recipe, generation="sm90", device=META)
    with posing_as(target), driver_for(target), intercepted(note, autotune=False):
        instance = Instances(config).eager()
        staged = instance.stage(config.inputs)
        with GemmAudit(target):
            instance.step(staged)
    assert copies == {(True, True, True), (False, False, True)}


def test_every_generation_with_fp8_has_kernels():
    assert set(TUNINGS) == {name for name, known in GENERATIONS.items() if known.gemms}
