"""`quantcheck audit` on checkpoints that are written here, with torch's own casts."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner

import quantcheck
from quantcheck.harness.cli.main import main
from quantcheck.harness.results.store import load_run
from suites.unit.audits import failed, recipes
from suites.unit.pretrained import WORDS, save

safetensors = pytest.importorskip("safetensors.torch")
LAYER, NEIGHBOUR = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.gate_proj"
FORWARD = LAYER, "forward"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8_blocks(weight):
    blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64, 0, -len(weight) % 64))
    scales = blocks.unflatten(1, (-1, 64)).unflatten(0, (-1, 64)).abs().amax(dim=(1, 3)) / 448
    spread = scales.repeat_interleave(64, 0).repeat_interleave(64, 1)[
        : len(weight), : weight.shape[1]
    ]
    return {"weight": (weight / spread).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def int4_groups(weight, moved=0.0):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(dim=2) / 7.5).bfloat16()
    codes = (groups / scales[..., None] + moved * torch.randn_like(groups)).round().clamp(-8, 7)
    words = ((codes.flatten(1).long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(
        dim=2
    )
    shape = torch.tensor(weight.shape)
    return {"weight_packed": words.int(), "weight_scale": scales, "weight_shape": shape}


def nvfp4(weight):
    whole, blocks = weight.abs().max() / (448 * 6), weight.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(dim=2) / 6 / whole).to(torch.float8_e4m3fn)
    scaled = (blocks / (scales.float() * whole)[..., None]).flatten(1)
    codes = ((scaled.abs()[..., None] - E2M1).abs().argmin(dim=2) + 8 * (scaled < 0)).byte()
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}


_GROUPS = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
FORMATS = {
    "e4m3-64+e4m3-64x64": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "unquantised+int4-32": (
        int4_groups,
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": _GROUPS}},
    ),
    "w4a16_nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
}
INT4 = "unquantised+int4-32"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tmp_path_factory.mktemp("original"), num_hidden_layers=2)


@pytest.fixture
def write(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(recipe=INT4, plant=lambda tensors, weights: None, quantize=None):
        weights = safetensors.load_file(original / "model.safetensors")
        tensors = dict(weights)
        for name in [each for each in weights if each.endswith("proj.weight")]:
            parts = (quantize or FORMATS[recipe][0])(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        plant(tensors, weights)
        (folder := tmp_path / "quantised").mkdir(exist_ok=True)
        places = {n: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, n in enumerate(tensors)}
        for file in set(places.values()):
            shard = {n: t.contiguous().clone() for n, t in tensors.items() if places[n] == file}
            safetensors.save_file(shard, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        (folder / "config.json").write_text(json.dumps({"quantization_config": FORMATS[recipe][1]}))
        return folder

    return written


def quantcheck_(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def audited(folder, *arguments, out="out"):
    result = quantcheck_("audit", folder, *arguments, "--out", out)
    report = quantcheck.AuditReport(load_run(folder.parent / out))
    assert result.exit_code == (not report.ok), result.output
    return report


def of_layer(tensors, layer, part):
    return next(name for name in sorted(tensors) if name.startswith(f"{layer}.{part}"))


def neighbours_scales(tensors, weights):
    own, other = (of_layer(tensors, each, "weight_scale") for each in (LAYER, NEIGHBOUR))
    tensors[own] = tensors[other]


def gain(tensors, weights):
    name = f"{LAYER}.weight_scale_2"
    name = name if name in tensors else of_layer(tensors, LAYER, "weight_scale")
    tensors[name] = tensors[name].float() * 1.02


def swapped_rows(tensors, weights):
    data = tensors[of_layer(tensors, LAYER, "weight")]
    data.view(torch.uint8)[[5, 6]] = data.view(torch.uint8)[[6, 5]]


def left_unquantised(tensors, weights):
    for name in [each for each in tensors if each.startswith(LAYER)]:
        del tensors[name]
    tensors[f"{LAYER}.weight"] = weights[f"{LAYER}.weight"]


def without_its_scale(tensors, weights):
    del tensors[of_layer(tensors, LAYER, "weight_scale")]


def nan_scale(tensors, weights):
    tensors[of_layer(tensors, LAYER, "weight_scale")][0, 0] = torch.nan


@pytest.mark.parametrize("recipe", FORMATS)
def test_each_format_is_read_and_passes(recipe, write, original):
    report = audited(write(recipe), "--original", original, "--recipe", f"*_proj={recipe}")
    assert report.ok, report
    assert sorted(recipes(report).values()) == sorted([recipe] * 14 + ["unquantised"])
    assert report.layers.error.max() < 0.15
    assert report.layers.distance.isna().all()


@pytest.mark.parametrize("recipe", FORMATS)
@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (neighbours_scales, "scales"),
        (gain, "gain"),
        (swapped_rows, "permuted"),
        (left_unquantised, "unquantised"),
        (without_its_scale, "layout"),
        (nan_scale, "scale_range"),
    ],
)
def test_a_fault_is_found_in_its_layer_alone(recipe, plant, cause, write, original):
    assert failed(audited(write(recipe, plant), "--original", original)) == {FORWARD: cause}


def test_one_wrong_code_among_all_fails(write, original):
    def plant(tensors, weights):
        tensors[f"{LAYER}.weight_packed"][40, 3] ^= 4

    report = audited(write(plant=plant), "--original", original)
    assert failed(report) == {FORWARD: "not_nearest"}
    assert "at [40, 24] expected the code nearest to" in str(report)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (dict.pop, "missing"),
        (lambda tensors, name: tensors.update({name: 0 * tensors[name]}), "changed"),
    ],
)
def test_a_norm_that_was_lost(plant, cause, write, original):
    name = "model.layers.1.input_layernorm.weight"
    report = audited(write(plant=lambda tensors, _: plant(tensors, name)), "--original", original)
    assert failed(report) == {(name, "forward"): cause}
    assert "unknown" not in report.flops


def test_calibrated_weights_get_their_distance_and_gross_faults_still_fail(write, original):
    def calibrated(weight):
        return int4_groups(weight, moved=0.3)

    report = audited(write(quantize=calibrated), "--original", original)
    assert report.ok
    assert report.layers.distance.dropna().between(1.2, 1.6).sum() == 14
    report = audited(write(plant=swapped_rows, quantize=calibrated), "--original", original)
    assert failed(report) == {FORWARD: "permuted"}


def test_a_gain_among_calibrated_weights(write, original):
    def twice(tensors, weights):  # these layers are too small to show 2%
        gain(tensors, weights)
        gain(tensors, weights)

    folder = write(plant=twice, quantize=lambda weight: int4_groups(weight, moved=0.3))
    report = audited(folder, "--original", original)
    assert failed(report) == {FORWARD: "gain"}


def test_shards_that_are_only_numbered(write):
    folder = write()
    (folder / "model.safetensors.index.json").unlink()
    for number, shard in enumerate(sorted(folder.glob("*.safetensors"))):
        shard.rename(folder / f"{number}.safetensors")
    assert len(audited(folder).layers) == 15


def test_without_an_original_it_says_what_would_pass(write):
    report = audited(write(plant=neighbours_scales))
    assert report.ok
    assert "another layer's scale would pass" in str(report)


def test_the_run_goes_into_compare_report_and_export(write, original, tmp_path):
    audited(write(), "--original", original, out="before")
    audited(write(plant=gain), "--original", original, out="after")
    audited(write(), "--original", original, out="again")
    assert quantcheck_("compare", "before", "again").exit_code == 0
    compared = quantcheck_("compare", "before", "after")
    assert compared.exit_code == 1
    assert LAYER in compared.output
    assert quantcheck_("report", "before", "after", "--out", "site").exit_code == 0
    for name in ("junit", "csv", "markdown"):
        assert LAYER in quantcheck_("export", "after", "--format", name).output
    page = (tmp_path / "after/report.html").read_text()
    assert page.count('class="layer bad"') == 1
    assert "1 of 15 layers failed" in page
    assert f"quantcheck audit {tmp_path / 'quantised'} --original" in page


def test_a_layers_name_stays_text_on_the_page(write, tmp_path):
    def plant(tensors, weights):
        tensors['<img src="x">/a.weight'] = weights[f"{LAYER}.weight"]

    audited(write(plant=plant))
    assert "<img" not in (tmp_path / "out/report.html").read_text()


def configured(**keys):
    return lambda folder, _: (folder / "config.json").write_text(
        json.dumps({"quantization_config": keys})
    )


def another_original(folder, original):
    shutil.rmtree(original)
    save(original, num_hidden_layers=2, initializer_range=0.1)


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder, _: (folder / SHARD).unlink(), f"lacks the shard {SHARD}"),
        (lambda f, _: [(f / n).unlink() for n in (SHARD, "model.safetensors.index.json")], SHARD),
        (
            lambda f, _: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]),
            "damaged or cut short",
        ),
        (lambda folder, _: (folder / "config.json").write_text("{"), "as UTF-8 JSON"),
        (configured(quant_method="gptq"), "unknown format 'gptq'"),
        (configured(quant_method="compressed-tensors"), "is not known"),
        (another_original, "embed_tokens.weight has other values"),
        (lambda _, original: save(original), "has no model.layers.1."),
        (lambda folder, _: shutil.rmtree(folder), "there is no folder"),
    ],
)
def test_bad_input_gets_one_message(damage, words, write, original, tmp_path):
    damage(folder := write(), own := shutil.copytree(original, tmp_path / "original"))
    result = quantcheck_("audit", folder, "--original", own, "--out", "out")
    assert (result.exit_code, result.output.count("\n")) == (2, 1), result.output
    assert words in result.output
    assert not (tmp_path / "out").exists()


def test_quantising_and_running_a_model_with_a_text_and_questions(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(original, tmp_path / "tiny")
    (model / "modeling_llama.py").write_text("raise SystemExit('its own code ran')")
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_llama.Own"}
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text(" ".join(WORDS))
    (tmp_path / "q.jsonl").write_text('{"question": "w1 w2", "answer": "none"}\n')
    flags = "--text", "text.txt", "--questions", "q.jsonl", "--answer-tokens", 3
    report = audited(
        model, "--quantize", "Float8WeightOnlyConfig(weight_dtype=torch.float8_e5m2)", *flags
    )
    assert report.ok, report
    assert set(recipes(report).values()) == {"unquantised+e5m2-row", "unquantised"}
    figures = report.figures
    assert 0 < abs(figures["perplexity"] / figures["original_perplexity"] - 1) < 0.5
    assert figures["accuracy"] == figures["original_accuracy"] == 0 < figures["kl_divergence"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("Int8WeightOnly", "Did you mean 'Int8WeightOnlyConfig'"),
        ("Int8WeightOnlyConfig(size=2)", "unexpected keyword argument 'size'"),
        ("Int8WeightOnlyConfig(print('ran'))", "cannot make"),
    ],
)
def test_a_bad_configuration(config, words, original, tmp_path):
    result = quantcheck_("audit", original, "--quantize", config, "--out", tmp_path)
    assert result.exit_code == 2
    assert words in result.output


@pytest.mark.parametrize("gain", [1.0, 1.05])
def test_factors_that_were_moved_from_a_layer_that_is_read_later(write, original, gain):
    def as_awq(tensors, weights):
        torch.manual_seed(0)
        for block in ("model.layers.0.", "model.layers.1."):
            names = [f"{block}mlp.{each}_proj.weight" for each in ("gate", "up", "down")]
            gate, up, down = (weights[name].float() for name in names)
            first, second = (2 ** (torch.rand(size) - 0.5) for size in down.shape)
            norm = f"{block}post_attention_layernorm.weight"
            tensors[norm] = weights[norm].float() / first
            moved = gate * first, up * first / second[:, None], down * second
            for name, weight in zip(names, moved, strict=True):
                parts = int4_groups(weight).items()
                tensors |= {name.removesuffix("weight") + key: part for key, part in parts}
        tensors[f"{LAYER}.weight_scale"] *= gain

    report = audited(write(plant=as_awq), "--original", original)
    assert failed(report) == (
        {} if gain == 1 else {("model.layers.1.mlp.down_proj", "forward"): "gain"}
    )
