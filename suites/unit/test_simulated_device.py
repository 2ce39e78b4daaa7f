"""What code sees inside `quantcheck.simulate`, and that nothing of it is left afterwards."""

import concurrent.futures
import copy
import io
import sys

import pytest
import torch
from torch import nn

import quantcheck

GPU = torch.device("cuda", 0)


def by_device(x):
    on_gpu = x.is_cuda and not x.is_cpu and x.device.type == "cuda" and torch.cuda.is_available()
    hopper = on_gpu and torch.cuda.get_device_capability(x.device) == (9, 0)
    return x + torch.full_like(x, 1 + on_gpu + hopper, device=x.device).to(x.device)


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors"),
    [
        ("sm89", (8, 9), 142),
        ("H100", (9, 0), 132),
        ("sm100", (10, 0), 148),
        ("gfx942", (9, 4), 304),
    ],
)
def test_the_device_answers_as_the_target(name, capability, multiprocessors):
    older = torch.ones(2)
    with quantcheck.simulate(name):
        assert (older.is_cuda, older.is_cpu, older.device) == (True, False, GPU)
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.get_device_properties(0).multi_processor_count == multiprocessors
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert bool(torch.version.hip) == (name == "gfx942") != bool(torch.version.cuda)
        assert not torch.ones(2, device="meta").is_cuda


def test_the_ways_to_put_a_tensor_on_the_gpu():
    with quantcheck.simulate("sm90"):
        x, saved = torch.ones(2), io.BytesIO()
        torch.save(x, saved)
        saved.seek(0)
        made = [x.cuda(), x.cuda(0), x.to("cuda:0"), x.to(0), x.to(device=GPU, dtype=torch.half)]
        made += [x.new_ones(2, device=x.device), torch.ones(2, device=0), copy.deepcopy(x)]
        made += [torch.tensor([1, 1], device="cuda"), torch.load(saved, map_location="cuda")]
        made += [torch.ones(2, pin_memory=True), x.pin_memory()]
        made += [torch.ops.aten._to_copy(x, device=GPU), nn.LayerNorm(2, device="cuda").weight]
        made += [nn.LayerNorm(2).to(0).weight, x.new(2, device=GPU).fill_(1)]
        with torch.random.fork_rng(devices=[0]), torch.cuda.nvtx.range("step"):
            assert torch.cuda.current_stream() == torch.cuda.default_stream()
        made += [nn.LayerNorm(2).cuda().weight, nn.LayerNorm(2).to("cuda").weight]
        with torch.device("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            made.append(torch.ones(2))
        torch.cuda.current_stream().wait_event(torch.cuda.Event())
        torch.cuda.synchronize()
        assert [(each.device, each.tolist()) for each in made] == [(GPU, [1, 1])] * len(made)
        rng = torch.Generator(device="cuda").manual_seed(3)
        assert isinstance(rng, torch.Generator)
        drawn = torch.randn(4, device="cuda", generator=rng)
    assert torch.equal(drawn, torch.randn(4, generator=torch.Generator().manual_seed(3)))


def test_a_parameters_data_and_the_accelerators_memory():
    class Loadable(nn.Parameter):
        pass

    with quantcheck.simulate("sm90"):
        for weight in (nn.Parameter(torch.ones(2)), Loadable(torch.ones(2))):
            weight.data.mul_(2)
            assert (weight.data.is_cuda, weight.detach().tolist()) == (True, [2, 2])
        torch.accelerator.empty_cache()
        assert torch.accelerator.get_memory_info() == torch.cuda.mem_get_info()


def test_operators_that_only_cuda_has():
    x = torch.tensor([[256, 1]], dtype=torch.bfloat16)
    with quantcheck.simulate("sm90"):
        assert torch.mm(x, x.t(), out_dtype=torch.float32).item() == 65537
        total = torch.addmm(torch.ones(1, 1), x, x.t(), out_dtype=torch.float32, beta=2)
        assert total.item() == 65539
        with pytest.raises(RuntimeError, match="cannot multiply"):
            torch.mm(x, x.t(), out_dtype=torch.float16)
        counts = torch.histc(torch.tensor([0, 2, 2]), bins=3, min=0, max=3)
        assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 0, 2])


def test_autocast_and_training():
    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            seen.append(grad.is_cuda)
            return grad * 2

    seen = []
    with quantcheck.simulate("sm90"):
        layer, x = nn.Linear(4, 4, device="cuda"), torch.ones(2, 4)
        with torch.autocast("cuda"):
            assert layer(x).dtype == torch.float16
        with torch.autocast(x.device.type, torch.bfloat16):
            assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")) == (
                True,
                torch.bfloat16,
            )
            y = Doubled.apply(layer(x))
        y.sum().backward()
        torch.optim.AdamW(layer.parameters()).step()
    assert (y.dtype, seen, layer.bias.grad.tolist()) == (torch.float32, [True], [4] * 4)


def test_a_loss_is_scaled_and_a_copy_on_the_host_is_a_copy():
    with quantcheck.simulate("sm90"):
        scaler, weight = torch.amp.GradScaler("cuda"), nn.Parameter(torch.ones(1, device="cuda"))
        before = weight.detach().cpu()
        scaler.scale(weight.sum()).backward()
        scaled = weight.grad.item()
        scaler.step(torch.optim.SGD([weight], lr=1))
        scaler.update()
    assert (scaled, before.item(), weight.item()) == (2**16, 1, 0)


def test_a_custom_op_runs_its_gpu_kernel():
    @torch.library.custom_op("test_simulated::marked", mutates_args=(), device_types="cuda")
    def marked(x: torch.Tensor) -> torch.Tensor:
        return by_device(x)

    marked.register_kernel("cpu", lambda x: -x)
    with quantcheck.simulate("sm90"):
        assert marked(torch.ones(())) == 4
    assert marked(torch.ones(())) == -1


def test_compiled_code_takes_the_path_of_the_gpu_that_it_is_called_on():
    compiled, x = torch.compile(by_device, backend="aot_eager", fullgraph=True), torch.zeros(())
    seen = [compiled(x).item()]
    for name in ("sm90", "sm100"):
        with quantcheck.simulate(name):
            seen.append(compiled(x).item())
    assert [*seen, compiled(x).item()] == [1, 3, 2, 1]


def test_simulations_nest_and_other_threads_keep_their_cpu():
    x = torch.zeros(())
    with quantcheck.simulate("sm90"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with quantcheck.simulate("sm100"):
            inner = by_device(x)
        assert (inner, by_device(x), pool.submit(by_device, x).result()) == (2, 3, 1)


def everything():
    modules = [
        module for name, module in sys.modules.items() if name.startswith(("torch", "triton"))
    ]
    classes = [torch.Tensor, torch.autocast, torch.cuda.Stream, torch.cuda.device]
    return {
        (id(owner), name): value
        for owner in (*modules, *classes)
        for name, value in {**vars(owner), "class": type(owner)}.items()
        if callable(value) or hasattr(type(value), "__get__")
    }


def test_nothing_is_left_even_after_an_error():
    with quantcheck.simulate("sm90"):  # which imports modules
        kept = torch.cuda.is_available, torch.ones
    before = everything(), torch.get_autocast_dtype("cpu"), torch.get_rng_state()
    with pytest.raises(KeyError), quantcheck.simulate("gfx942"):
        raise KeyError
    after = everything()
    assert [
        name for (owner, name), value in before[0].items() if after[owner, name] is not value
    ] == []
    assert (after.keys(), torch.get_autocast_dtype("cpu")) == (before[0].keys(), before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert (kept[0](), kept[1](1).is_cuda) == (torch.cuda.is_available(), False)
    assert {torch.ones: "found"}[kept[1]] == "found"


@pytest.mark.parametrize(("name", "words"), [("sm91", "Did you mean"), ("cpu", "must be a GPU")])
def test_a_wrong_generation(name, words):
    with pytest.raises(quantcheck.UsageError, match=words):
        quantcheck.simulate(name)
