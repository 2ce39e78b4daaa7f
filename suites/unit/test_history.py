"""Finding runs, joining shards, comparing nights, and the site's files."""

import json
import random
import shutil
import subprocess
import sys

import pytest

import quantcheck
from benchmarks.made_up_runs import row
from quantcheck.harness.history.model import History
from quantcheck.harness.report.dashboard.overview import Overview, is_flaky
from quantcheck.harness.results.snapshots import find_snapshots
from suites.unit.helpers import ROOT
from suites.unit.nights import CELLS, agreed, cli, run_of, timed, write_week

A, B = CELLS["steady"], CELLS["breaks"]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return write_week(tmp_path_factory.mktemp("week"))


def verdicts(folder, *nights, **last):
    """The last night against all before it."""
    for night, made in enumerate(nights):
        run_of(folder / str(night), made, night=night, **(last if night == len(nights) - 1 else {}))
    return [finding.change.verdict for finding in History.of([folder]).findings]


@pytest.mark.parametrize(
    ("outcomes", "verdict", "status"),
    [
        ("passed passed", None, 0),
        ("skipped skipped", None, 0),
        ("passed failed", "new failure", 1),
        ("xfailed xpassed", "new failure", 1),
        ("skipped crashed", "new failure", 1),
        ("passed missing timeout", "new failure", 1),
        ("passed failed failed", "broken earlier", 1),
        ("failed failed", "never passed", 0),
        ("failed passed", "fixed", 0),
        ("passed skipped", "new skip or xfail", 1),
        ("failed skipped", "new skip or xfail", 1),
        ("passed xfailed", "new skip or xfail", 1),
        ("failed xfailed", "new skip or xfail", 1),
        ("skipped failed failed", "broken earlier", 1),
        ("passed skipped skipped", "new skip or xfail", 1),
        ("passed failed skipped skipped", "new skip or xfail", 1),
        ("passed skipped passed", "fixed", 0),
        ("passed xfailed xfailed", None, 0),
        ("passed failed xfailed", "accepted", 0),
        ("passed failed missing", "lost", 1),
        ("passed failed missing failed", "broken earlier", 1),
        ("passed missing passed", None, 0),
        ("passed" + " failed" * 9, "broken earlier", 1),
        ("failed", "new failure", 1),
        ("passed missing", "lost", 1),
    ],
)
def test_a_change_of_outcome(outcomes, verdict, status, tmp_path):
    nights = [row(A, outcome) for outcome in outcomes.split()]
    assert verdicts(tmp_path, *nights) == [verdict] * bool(verdict)
    assert cli("compare", tmp_path, tmp_path / str(len(nights) - 1)).exit_code == status


@pytest.mark.parametrize(
    ("nights", "last", "verdict"),
    [
        ([timed(100), timed(108)], {}, None),
        ([timed(100), timed(125)], {}, "slower"),
        ([timed(100), timed(70)], {}, "faster"),
        ([timed(100), timed(125, control=62)], {}, "the environment changed"),
        ([timed(100), timed(125, method="2 threads")], {}, "the environment changed"),
        ([timed(100), timed(125)], {"versions": {"torch": "2.14.0"}}, "slower"),
        ([timed(100), timed(125, rounds=3)], {}, "too little data"),
        ([timed(100, spread=0.2), timed(125, spread=0.2)], {}, "too little data"),
        ([timed(t) for t in (100, 130, 80, 115, 90, 135)], {}, "too little data"),
        ([timed(t) for t in (100, 101, 99, 200, 201, 100)], {}, "faster"),
        ([timed(t) for t in (100, 99, 101, 70, 71, 69, 100)], {}, "slower"),
        ([timed(t) for t in (100, 101, 60, 99, 102)], {}, None),
        ([timed(100)], {}, "too little data"),
    ],
)
def test_a_change_of_speed(nights, last, verdict, tmp_path):
    assert verdicts(tmp_path, *nights, **last) == [verdict] * bool(verdict)


def test_a_window_gives_the_last_good_and_first_bad_versions(week):
    result = cli("compare", *(week / str(night) for night in range(7)))
    assert result.exit_code == 1
    assert (
        "last good 2030-01-04 02:00 UTC, first bad 2030-01-05 02:00 UTC: mylib 1.0 → 1.1"
        in result.output
    )
    assert "shard 2/2 never reported" in result.output
    assert "sm89, torch 2.13 has no new matrix run" in result.output
    assert "\x1b" not in result.output
    assert cli("compare", week / "3", week / "3").exit_code == 0


def test_a_cell_is_lost_only_if_the_same_selection_no_longer_has_it(tmp_path):
    base = run_of(tmp_path / "base", row(A), row(B))
    assert cli("compare", base, run_of(tmp_path / "same", row(A), night=1)).exit_code == 1
    result = cli("compare", base, run_of(tmp_path / "quick", row(A), night=1, tier="quick"))
    assert (result.exit_code, "leaves out 1 cell" in result.output) == (0, True)


@pytest.mark.parametrize(
    ("tonight", "beside"),
    [
        ([row(A), row(B, "failed")], {"night": 1.1, "axes": {"mode": ["eager"]}}),
        ([row(A)], {"night": 0.9, "axes": {"mode": ["eager"]}}),
        ([row(A, "failed"), row(B)], {"night": 1.01, "device": "another card"}),
        ([row(A), row(B, path="emulated")], None),
        ([row(A), row(B, evidence="offline")], None),
    ],
)
def test_no_narrow_run_other_card_or_copy_hides_a_regression(tonight, beside, tmp_path):
    runs = tmp_path / "runs"
    run_of(runs / "0", row(A), row(B))
    shutil.copytree(run_of(runs / "1/main", *tonight, night=1), runs / "copy")
    if beside:
        rows = [row(A), row(B)] if "device" in beside else [row(A)]
        run_of(runs / "1/beside", *rows, **beside)
    assert agreed(runs, runs / "1")[0] == 1


@pytest.mark.parametrize("damaged", [False, True])
def test_a_generation_that_is_absent_from_a_night_is_lost(damaged, tmp_path):
    for night, generation in ((0, "sm90"), (0, "sm100"), (1, "sm90")):
        run_of(tmp_path / f"{night}/{generation}", row(A), night=night, generation=generation)
    if damaged:
        (run_of(tmp_path / "1/sm100", row(A)) / "run.json").write_text("")
    result = cli("compare", tmp_path, tmp_path / "1")
    assert (result.exit_code, "silent: 1\n  sm100" in result.output) == (1, True)
    assert cli("compare", tmp_path, tmp_path / "1/sm90").exit_code == 0


def test_a_pull_request_is_held_against_its_base_whatever_their_dates_and_cards(tmp_path):
    base = run_of(tmp_path / "base", row(A), row(B, "failed"), night=3)
    for night in (3, 4):
        run_of(tmp_path / f"history/{night}/other", row(A), night=night, generation="sm89")
    run_of(tmp_path / "history/3/own", row(A), night=3)
    assert cli("compare", tmp_path / "history", run_of(tmp_path / "early", row(A))).exit_code == 0
    for name, made in (("card", {"device": "another"}), ("torch", {"versions": {"torch": "2.12"}})):
        assert (
            cli(
                "compare", base, run_of(tmp_path / name, row(A), row(B, "failed"), **made)
            ).exit_code
            == 0
        )
        assert (
            cli("compare", base, run_of(tmp_path / f"{name}-lost", row(B), **made)).exit_code == 1
        )


def test_another_generation_or_kind_is_no_baseline(tmp_path):
    base = run_of(tmp_path / "base", row(A))
    result = cli("compare", base, run_of(tmp_path / "ada", row(A, "skipped"), generation="sm89"))
    assert (result.exit_code, "the environment changed: 1" in result.output) == (0, True)
    assert cli("compare", base, run_of(tmp_path / "bench", timed(1), kind="bench")).exit_code == 2


def test_shards_are_joined_by_night_or_by_batch(tmp_path):
    def shards(name, *given, **options):
        for number, (night, index) in enumerate(given):
            folder = tmp_path / name / str(number)
            run_of(folder, row([A, B][index - 1]), night=night, shard=[index, 2], **options)
        return [snapshot.absent_shards for snapshot in find_snapshots([tmp_path / name], [])]

    assert shards("whole", (0, 2), (0.1, 1), (1, 1), (1.1, 2)) == [[], []]
    assert shards("alternating", (0, 1), (1, 2)) == [["2/2"], ["1/2"]]
    assert shards("queued", (0, 1), (1, 2), (1.5, 1), batch="friday") == [[], ["2/2"]]
    for number, (index, card) in enumerate([(1, "a"), (1, "b"), (2, "a"), (2, "b")]):
        own = {"night": number / 100, "shard": [index, 2], "device": card}
        run_of(tmp_path / f"cards/{number}", row([A, B][index - 1]), **own)
    for folders, count in (("0123", 2), ("03", 1)):
        found = find_snapshots([tmp_path / "cards" / name for name in folders], [])
        assert [snapshot.absent_shards for snapshot in found] == [[]] * count
    assert shards("retried", (0, 1), (0, 2), (0.2, 1), batch="friday") == [[]]


def test_what_the_board_knows_of_a_week(week):
    overview = Overview(history := History.of([week]))
    ada, hopper, cpu = history.tracks
    assert [each.name for each in history.tracks] == [
        f"{g}, torch 2.13" for g in ("sm89", "sm90", "cpu")
    ]
    assert [overview.age(each) for each in (ada, hopper)] == [4, None]
    assert [cell for cell, each in hopper.timelines.items() if is_flaky(each)] == [CELLS["flaky"]]
    assert overview.gaps() == (
        ["sm80", "sm100", "sm120", "gfx942", "gfx950"],
        [CELLS["nowhere"]],
        [],
    )
    ages = [(each.outcome, each.nights, each.from_the_start) for each in overview.waivers()]
    assert ages == [("xfailed", 5, False), ("skipped", 7, True)]
    assert {each.change.verdict for each in history.findings if each.track is cpu} == {"lost"}


def test_a_cpu_s_benchmark_is_on_the_machine_of_its_usual_run(tmp_path):
    run_of(tmp_path / "matrix", row(A), generation="cpu", targets=["sm90"])
    run_of(tmp_path / "bench", timed(1), generation="cpu", kind="bench")
    assert [track.name for track in History.of([tmp_path]).tracks] == ["cpu, torch 2.13"]


def test_a_recipe_that_was_only_ever_emulated_is_a_gap(tmp_path):
    run_of(tmp_path / "run", row(A), row(CELLS["nowhere"], path="emulated"))
    assert Overview(History.of([tmp_path])).gaps().only_emulated == ["nvfp4"]


def spoil(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def test_damage_is_reported_and_the_rest_still_loads(tmp_path):
    names = "good", "cut", "newer", "broken", "headless", "ids"
    runs = {n: run_of(tmp_path / "runs" / n, row(A), row(B), night=i) for i, n in enumerate(names)}
    (rows := runs["cut"] / "cells.jsonl").write_bytes(rows.read_bytes()[:-40])
    spoil(runs["newer"] / "run.json", {"format": 2})
    spoil(runs["ids"] / "run.json", {"cells": ["no/cell"]})
    (runs["broken"] / "run.json").write_text("{")
    (runs["headless"] / "run.json").unlink()
    result = cli("report", tmp_path / "runs", "--out", tmp_path / "site")
    page = (tmp_path / "site/index.html").read_text()
    assert result.exit_code == 0
    for words in (
        "line(s): 2 (cut short)",
        "newer/run.json has format 2",
        "broken/run.json is damaged",
        "headless",
        "not the id",
    ):
        assert words in result.output
        assert words in page
    with pytest.warns(UserWarning, match="run.json|cells.jsonl"):
        assert quantcheck.load_results(tmp_path / "runs")["outcome"].tolist() == ["passed"] * 3 + [
            "missing"
        ]
    alone = cli("report", runs["newer"], "--out", tmp_path / "site")
    assert (
        alone.exit_code,
        "has format 2, and this quantcheck reads format 1" in alone.output,
    ) == (2, True)
    assert (tmp_path / "site/index.html").read_text() == page


def mangled(value, rng):
    """With one value, anywhere in it, replaced by one of another type."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mangled(value[key], rng)
        return value
    return rng.choice([None, -1, 0, "", "text", [], [1], {}, {"a": 1}, float("nan"), True])


def test_no_value_of_the_wrong_type_ends_a_command(tmp_path):
    good = run_of(tmp_path / "good", row(A), timed(100))
    for seed in range(150):
        rng = random.Random(seed)
        run = run_of(tmp_path / str(seed), row(A, rng.choice(["passed", "failed"])), night=1)
        path = run / rng.choice(["run.json", "cells.jsonl"])
        path.write_text(json.dumps(mangled(json.loads(path.read_text()), rng)) + "\n")
        commands = [
            ("export", run, "--format", name) for name in ("junit", "markdown", "csv", "pytorch-v3")
        ]
        commands += [("compare", good, run), ("report", run, "--out", tmp_path / "site")]
        for command in commands:
            assert cli(*command).exit_code in (0, 1, 2), (seed, command)


def test_a_site_replaces_only_a_site(week, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "is not from a report" in cli("report", week / "0/sm90", "--out", tmp_path).output
    assert (tmp_path / "index.html").read_text() == "mine"
    assert "no run in or under" in cli("report", tmp_path, "--out", tmp_path / "site").output
    assert (
        "is not a folder" in cli("report", tmp_path / "absent", "--out", tmp_path / "site").output
    )


def test_the_stored_runs_are_reported_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = sys.modules['rich'] = None\n"
    script += "from quantcheck.harness.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "report",
        ROOT / "results/h200-full",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, check=True, cwd=ROOT)
    assert "NVIDIA H200" in (tmp_path / "index.html").read_text()


def test_only_real_runs_are_stored():
    for snapshot in find_snapshots([ROOT / "results"], []):
        assert snapshot.manifest.environment.device_name.split()[0] in ("NVIDIA", "AMD", "Intel(R)")
