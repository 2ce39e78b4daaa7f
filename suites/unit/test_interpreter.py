"""The corrected interpreter, against ml_dtypes and float64."""

import ml_dtypes
import numpy as np
import pytest
import torch

from quantcheck.harness.compat.triton.accesses import Accesses, OverrunError
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.oracle.prequantized import read
from quantcheck.harness.spec import formats
from quantcheck.harness.spec.errors import Unsupported, describe
from quantcheck.harness.spec.generations import GENERATIONS

triton = pytest.importorskip("triton")
tl = triton.language

from triton.language.extra import libdevice  # noqa: E402

from quantcheck.harness.compat.triton import interpreter, kernels  # noqa: E402

EVERY_BFLOAT16 = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)


@pytest.fixture(autouse=True)
def interpreted():
    with running_kernels(torch.device("cpu")):
        yield


@triton.jit
def convert(source, target, count, size: tl.constexpr):
    index = tl.arange(0, size)
    values = tl.load(source + index, index < count)
    tl.store(target + index, values.to(target.dtype.element_ty), index < count)


def converted(values, dtype):
    target = torch.empty(len(values), dtype=dtype)
    convert[(1,)](values, target, len(values), triton.next_power_of_2(len(values)))
    return target


def assert_same(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_every_bfloat16_value_saturates_and_rounds_to_nearest_even_fp8(name):
    dtype, peer = getattr(torch, f"float8_{name}"), getattr(ml_dtypes, f"float8_{name}")
    top = float(ml_dtypes.finfo(peer).max)
    expected = EVERY_BFLOAT16.float().clamp(-top, top).numpy().astype(peer).astype(np.float32)
    codes = converted(EVERY_BFLOAT16, dtype)
    assert_same(codes.float(), torch.from_numpy(expected))
    assert_same(converted(codes, torch.float32), torch.from_numpy(expected))


def test_bfloat16_is_rounded_and_not_truncated():
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 2 - 2**-10])
    assert converted(values, torch.bfloat16).tolist() == [1, 1 + 2**-6, 1 + 2**-7, 2]
    assert converted(torch.tensor([3, -5]), torch.bfloat16).tolist() == [3, -5]


@triton.jit
def arithmetic(source, target, gain):
    x = tl.load(source + tl.arange(0, 4))
    tl.store(target + tl.arange(0, 4), tl.where(x > -1, x * x + x, 0.5) * gain.to(x.dtype))
    tl.store(target + 4, x.sum())


def test_bfloat16_arithmetic_and_float_arguments():
    target = torch.empty(5, dtype=torch.bfloat16)
    arithmetic[(1,)](torch.tensor([1, 2, -3, 4]).bfloat16(), target, 0.5)
    assert target.tolist() == [1, 3, 0.25, 10, 4]


@triton.jit
def tile(pointer, columns: tl.constexpr):
    return tl.load(pointer + tl.arange(0, 128)[:, None] * columns + tl.arange(0, columns)[None, :])


@triton.jit
def product(a, b, out, a_scales, b_scales, fmt: tl.constexpr, run: tl.constexpr):
    if a_scales is None:
        total = tl.dot(tile(a, 64), tile(b, 64).T)
    else:
        scales = tile(a_scales, 64 // run), tile(b_scales, 64 // run)
        total = tl.dot_scaled(tile(a, 64), scales[0], fmt, tile(b, 64).T, scales[1], fmt)
    tl.store(out + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], total)


def assert_product(out, a, b):
    assert ((out - a @ b.t()).abs() <= 64 * 2**-24 * (a.abs() @ b.abs().t())).all()


@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1), (torch.float8_e5m2, 2**-15)])
def test_dot_on_bfloat16_and_on_subnormals(dtype, gain):
    a, b, out = *(torch.randn(2, 128, 64) * gain).to(dtype), torch.empty(128, 128)
    product[(1,)](a, b, out, None, None, "", 0)
    assert_product(out, a.double(), b.double())


@pytest.mark.parametrize(
    ("fmt", "scale_format", "run"),
    [(formats.E4M3, formats.E8M0, 32), (formats.E2M1, formats.E4M3, 8)],
)
def test_dot_scaled_on_mxfp8_and_nvfp4(fmt, scale_format, run):
    if fmt.bits == 8:
        data = torch.randn(2, 128, 64).to(torch.float8_e4m3fn)
        scales = torch.randint(120, 134, (2, 128, 2), dtype=torch.uint8)
    else:
        data = torch.randint(256, (2, 128, 64), dtype=torch.uint8)
        scales = (torch.rand(2, 128, 8) * 9).to(torch.float8_e4m3fn)
    out = torch.empty(128, 128)
    product[(1,)](*data, out, *scales, fmt.name, run)
    factors = read(scales, scale_format).repeat_interleave(run * 8 // fmt.bits, dim=-1)
    assert_product(out, *(read(data, fmt) * factors))


@pytest.mark.parametrize("access", [Accesses.read, Accesses.write])
def test_a_wide_access_that_begins_inside_is_an_overrun(access):
    held = torch.zeros(6, dtype=torch.uint8)
    accesses, start = Accesses([("held", held)]), np.array([held.data_ptr()], dtype=np.uint64)
    access(accesses, start + 2, 4)
    with pytest.raises(OverrunError, match="'held'"):
        access(accesses, start + 4, 4)


@triton.jit
def filled(target, size: tl.constexpr):
    tl.store(target + tl.arange(0, 4), tl.full([size], 1, tl.float32))


def test_a_remembered_type_excuses_no_shape_that_triton_refuses():
    target = torch.zeros(4)
    filled[(1,)](target, 4)
    assert target.tolist() == [1] * 4
    with pytest.raises(kernels.BuildError, match=r"constexpr\[int\]"):
        filled[(1,)](target, 4.0)


def test_a_kernel_still_compiles_after_it_was_interpreted():
    arguments = *torch.zeros(2, 128, 64, dtype=torch.float8_e4m3fn), torch.empty(128, 128)
    launch = kernels.Launch(product, (*arguments, None, None, "", 0), {}, (1,))
    launch.interpret()
    assert "wgmma" in launch.compile(GENERATIONS["sm90"]).asm["ptx"]
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        tile(None, 1)


@pytest.mark.parametrize(("short", "verb"), [(0, "reads"), (1, "writes")])
def test_an_overrun_is_stopped_and_named(short, verb):
    tensors = [torch.zeros(32), torch.zeros(32)]
    tensors[short] = torch.zeros(31)
    with pytest.raises(
        IndexError, match=f"{verb} outside .* '{('source', 'target')[short]}'"
    ) as caught:
        convert[(1,)](*tensors, 32, 32)
    place = describe(caught.value).splitlines()[-1]
    assert "test_interpreter.py:" in place
    assert ("tl.load(source", "tl.store(target")[short] in place


@triton.jit
def copy_rows(source, target, limit):
    columns = tl.arange(0, 4)
    for row in range(3):
        mask = (row < limit) & (columns < 3)
        tl.store(target + row * 3 + columns, tl.load(source + row * 3 + columns, mask), mask)


@pytest.mark.parametrize("limit", [2, 1.5])
def test_a_mask_with_a_scalar_comparison_hides_what_it_says(limit):
    source = torch.arange(1.0, 7)
    for _ in range(2):  # the second launch is repeated from memory
        target = torch.zeros(6)
        copy_rows[(1,)](source, target, limit)
        assert torch.equal(target, source)
    with pytest.raises(OverrunError):
        copy_rows[(1,)](source[:5].clone(), target, limit)


@triton.jit
def fetch(source, target, index: tl.int64, through_integer: tl.constexpr):
    if through_integer:
        source = tl.load(source).to(target.dtype)
    tl.store(target, tl.load(source + index * 65536 * 65536 // (1 << 32)))


def test_an_access_wholly_outside_is_stopped_unless_it_follows_a_table_of_pointers():
    values, target = torch.arange(4.0), torch.zeros(1)
    with pytest.raises(IndexError, match="reads outside"):
        fetch[(1,)](values, target, 4, False)
    for expected in (3, 7):
        values[3] = expected
        fetch[(1,)](torch.tensor([values.data_ptr()]), target, 3, True)
        assert target.item() == expected
    assert target.untyped_storage().resizable()


def multiplying_by(factor):
    factor = tl.constexpr(factor)

    @triton.jit
    def activation(x):
        return x * factor

    return activation


@triton.jit
def styled(target, gain, activation: tl.constexpr, steps: tl.constexpr):
    tl.static_assert(steps > 1)
    total = 0.0
    for step in range(steps):
        total += activation(step.to(tl.float32)) * gain
    tl.store(target, total)


def test_closures_loop_variables_numpy_scalars_and_a_configuration_that_asserts():
    tuned = triton.autotune([triton.Config({"steps": n}) for n in (1, 3)], [])(styled)
    for factor in (2, 3):
        tuned[(1,)](target := torch.zeros(1), np.float64(0.5), multiplying_by(factor))
        assert target.item() == 1.5 * factor


@triton.jit
def squash(values):
    tl.store(values, libdevice.j0(tl.load(values)))


def test_what_the_interpreter_lacks_is_a_skip():
    with pytest.raises(Unsupported, match="cannot interpret squash"):
        squash[(1,)](torch.zeros(1))


def test_a_kernel_that_the_compiler_refuses_too_is_an_error_at_its_line():
    with pytest.raises(kernels.BuildError, match="compiles for no GPU") as caught:
        convert[(1,)](torch.zeros(3), torch.zeros(3), 3, 3)
    assert describe(caught.value).endswith("index = tl.arange(0, size)")


def test_a_launch_that_does_not_compile_is_told_by_its_innermost_error():
    error = triton.compiler.CompilationError("a\n" * 30, None)
    error.__cause__ = ValueError("arange's range must be a power of 2")
    assert "caused by ValueError: arange's range" in describe(error)


def test_an_override_that_no_longer_fits_triton_is_no_skip(monkeypatch):
    monkeypatch.setattr(interpreter._Builder, "create_masked_load", interpreter._Builder.get_bf16)
    with pytest.raises(TypeError, match="get_bf16"):
        convert[(1,)](torch.rand(4), torch.zeros(4), 4, 4)


@triton.jit
def count_up(counter):
    tl.atomic_add(counter, 1)


def test_a_launch_is_repeated_from_memory_only_when_it_reads_the_same_bytes(monkeypatch):
    runs = []

    def counting(*arguments):
        runs.append(1)
        interpreter.interpret(*arguments)

    monkeypatch.setattr(kernels, "interpret", counting)
    source = torch.tensor([1.5, 2.5, 3.5, 4.5])
    for unwritten, count, expected_runs in ((7, 3, 1), (8, 3, 1), (8, 2, 2)):
        target = torch.full((4,), float(unwritten))
        convert[(1,)](source, target, count, 4)
        assert target.tolist() == source[:count].tolist() + [unwritten] * (4 - count)
        assert len(runs) == expected_runs
    convert[(1,)](source.neg_(), target, 2, 4)
    assert target[:2].tolist() == [-1.5, -2.5]
    counter = torch.zeros(1, dtype=torch.int32)
    for _ in range(2):
        count_up[(3,)](counter)
    assert counter.item() == 6
