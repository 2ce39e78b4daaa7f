"""Loading a Hugging Face checkpoint, and `quantcheck llama`, on a tiny random one."""

import json
import random
import shutil
import sys

import pytest
import torch
from click.testing import CliRunner

from quantcheck import reference
from quantcheck.harness.cli.main import main
from quantcheck.reference_impl.llama import model as llama_model
from quantcheck.suites.serving import measuring
from suites.unit.pretrained import WORDS, save

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.txt", "b.txt")):
        (tmp_path / name).write_text(" ".join(random.Random(seed).choices(WORDS, k=100)))
    return save(tmp_path / "tiny")


def llama(*changes, model="./tiny"):
    texts = "--calibrate", "a.txt", "--evaluate", "b.txt"
    usual = *texts, "--window", "32", "--new-tokens", "6", "--out", "out"
    return CliRunner().invoke(main, ["llama", model, *usual, *changes], catch_exceptions=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "num_hidden_layers": 2},
        {"rope_parameters": LLAMA3, "head_dim": 32, "rms_norm_eps": 1e-2},
    ],
)
def test_the_logits_are_those_of_transformers_with_and_without_a_cache(changes, tmp_path):
    model, error, _ = reference.load_pretrained(save(tmp_path, **changes))
    assert error < 1e-5
    assert (model.head.weight is model.embedding.weight) == ("tie_word_embeddings" in changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens, decoder = torch.randint(64, (20,)), reference.Decoder(model.float(), 32)
    with torch.no_grad():
        steps = [decoder(tokens[part], part) for part in torch.arange(20).split([17, 1, 1, 1])]
        got, expected = decoder.model.head(torch.cat(steps)), theirs(tokens[None]).logits[0]
    assert (got - expected).norm() < 1e-5 * expected.norm()


def test_logits_that_differ_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_model, "rotate", lambda heads, *angles: heads)
    with pytest.raises(ValueError, match="our logits differ from those of transformers"):
        reference.load_pretrained(save(tmp_path))


@pytest.mark.slow
def test_the_command(files, tmp_path):
    (tmp_path / "q.jsonl").write_text(
        "".join(f'{{"question": "w1 {w}", "answer": "w3"}}\n' for w in WORDS[:4])
    )
    result = llama("--questions", "q.jsonl", "--shots", "1", "--answer-tokens", "40")
    assert result.exit_code == 0, result.output
    record = json.loads((tmp_path / "out/llama.json").read_text())
    plain, unfused, fused = record["forms"].values()
    assert [(f["graphs"], f["fused_layers"]) for f in (plain, unfused, fused)] == [
        (2, 0),
        (2, 0),
        (2, 1),
    ]
    assert fused["perplexity"] == pytest.approx(unfused["perplexity"], rel=1e-3)
    assert 0 < abs(fused["perplexity"] / plain["perplexity"] - 1) < 0.2
    assert plain["same_next_token"] == 1 > fused["same_next_token"] > 0.5
    assert (record["model"], record["evaluation"]["windows"]) == ("tiny", 3)
    assert record["questions"] == {"asked": 3, "shots": 1}
    assert {form["accuracy"] for form in (plain, fused)} <= {0, 1 / 3, 2 / 3, 1}
    assert "Right answers" in result.output
    assert "Inter-token latency" in result.output
    assert (tmp_path / "out/llama.png").stat().st_size
    assert "exists already" in llama().output


def test_recompiling_and_unfused_layers_exit_with_1(files, monkeypatch):
    monkeypatch.setattr(measuring, "Compiled", lambda decoder, *args, **kwargs: decoder)
    monkeypatch.setattr(measuring.Served, "graphs", 7)
    monkeypatch.setattr(measuring.Served, "fused_layers", 0)
    result = llama()
    assert result.exit_code == 1
    assert "bfloat16: expected at most 2 graphs, saw 7" in result.output
    assert "FP8 fused: expected 1 fused layers, saw 0" in result.output


def edit_config(**changes):
    def edit(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


def lose_a_weight(folder):
    weights = safetensors.load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.save_file({n: w.clone() for n, w in weights.items()}, folder / "model.safetensors")


def write(name, contents):
    return lambda folder: (folder.parent / name).write_bytes(contents)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "cannot load the model of ./tiny"),
        (edit_config(model_type="gpt2"), "is a gpt2 model, and only llama is supported"),
        (edit_config(attention_bias=True), "has attention_bias=True"),
        (edit_config(rope_parameters={"rope_type": "linear", "factor": 2.0}), "linear rotary"),
        (edit_config(max_position_embeddings=16), "has 16 positions, and this needs 32"),
        (lose_a_weight, "lacks 1 weight(s), such as model.norm.weight"),
        (write("tiny/model.safetensors", b"cut off"), "cannot load the weights of ./tiny"),
        (write("tiny/tokenizer.json", b"{"), "cannot load the tokenizer of ./tiny"),
        (write("b.txt", b"w1 w2"), "b.txt has 2 tokens, and one --window needs 32"),
        (write("a.txt", "w1".encode("utf-16")), "a.txt is not UTF-8 text"),
        (lambda folder: (folder.parent / "a.txt").unlink(), "cannot read a.txt"),
        (lambda folder: shutil.copy("a.txt", "b.txt"), "hold the same text"),
        (write("out", b""), "cannot write under out"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(files, spoil, message, tmp_path):
    spoil(files)
    result = llama()
    assert (result.exit_code, (tmp_path / "out").is_dir()) == (2, False)
    assert message in result.output


def test_without_transformers_the_extra_is_named(files, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "install quantcheck[llama]" in llama().output
