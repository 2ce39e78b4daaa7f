"""Histories as a team really has them. `compare` and the page must both give the right answer."""

import datetime
import json
import random
import re
from dataclasses import replace

import pytest

from benchmarks.made_up_runs import row
from quantcheck.harness.history.model import History
from quantcheck.harness.report.dashboard.trends import relative_time
from quantcheck.harness.results.records import Outcome
from suites.unit.nights import BENCHED, agreed, cli, run_of, timed

TEN = [f"mine/linear/recipe{n}/eager/static/none/base" for n in range(10)]
TIMED = [BENCHED.replace("fp8_current", f"recipe{n}") for n in range(10)]
NEW_TORCH = {"versions": {"torch": "2.14.0"}}


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def rows(bad=0, outcome="failed", **changes):
    return [row(c, outcome, **changes) if n < bad else row(c) for n, c in enumerate(TEN)]


def times(slow=0, factor=2.0):
    return [timed(100 * (factor if n < slow else 1), cell=c) for n, c in enumerate(TIMED)]


def assert_both_say(runs, night, count, *phrases):
    found, said, page = agreed(runs, runs / str(night))
    assert found == count, said
    for phrase in phrases:
        assert phrase in said
        assert phrase.lower() in page.lower()
    return said, page


def test_what_an_upgrade_broke_or_slowed_is_still_open_nights_later(runs):
    for night in range(8):
        made = {"night": night, **(NEW_TORCH if night >= 5 else {})}
        run_of(runs / f"{night}/matrix", *rows(5 * (night >= 5)), **made)
        run_of(runs / f"{night}/bench", *times(5 * (night >= 5)), kind="bench", **made)
    since = "last good 2030-01-05 02:00 UTC, first bad 2030-01-06 02:00 UTC: torch 2.13.0 → 2.14.0"
    said, _ = assert_both_say(runs, 7, 10, since, "broken earlier", "slower")
    assert "silent" not in said
    (track,) = History.of([runs]).tracks
    assert [round(each) for each in relative_time(track).values()] == [100] * 5 + [141] * 3


def test_each_card_has_its_own_timeline(runs):
    for night in range(8):
        made = {"versions": {"mylib": "1.1" if night >= 4 else "1.0"}}
        run_of(runs / f"{night}/a", *rows(5 * (night >= 4)), night=night, device="H100", **made)
        run_of(runs / f"{night}/b", *rows(), night=night + 0.01, device="H200", **made)
    _, page = assert_both_say(runs, 7, 5, "H100", "first bad 2030-01-05 02:00 UTC: mylib 1.0 → 1.1")
    assert not re.search(r"\d flaky", page)


@pytest.mark.parametrize("other", [{"targets": ["sm100"]}, {"seed": 1}, {"own_shapes": ["8x8"]}])
def test_a_run_with_other_inputs_hides_no_failure(runs, other):
    run_of(runs / "0/first", *rows(1), **other)
    run_of(runs / "0/second", *rows(), night=0.01)
    assert_both_say(runs, 0, 1, "new failure")
    assert 'failures="1"' in cli("export", runs, "--format", "junit").stdout.splitlines()[1]


def test_a_slowdown_stays_open_past_any_window(runs):
    for night in range(20):
        run_of(runs / str(night), *times(10 * (night >= 3)), night=night, kind="bench")
    assert_both_say(runs, 19, 10, "first bad 2030-01-04", "100 → 200 µs")
    assert 'failures="10"' in cli("export", runs, "--format", "junit").stdout.splitlines()[1]


@pytest.mark.parametrize("nightly", [1.02, 1.08])
def test_a_drift_is_no_noise(runs, nightly):
    for night in range(31):
        run_of(
            runs / str(night), timed(100 * nightly ** max(night - 6, 0)), night=night, kind="bench"
        )
        if night >= 15:
            assert cli("compare", runs, runs / str(night)).exit_code == 1
    assert_both_say(runs, 30, 1, "gradually, where 10% would count")


def test_a_rerun_of_one_benchmark_does_not_flatten_the_trend(runs):
    for night in range(6):
        run_of(runs / str(night), *times(10 * (night >= 4), 1.5), night=night, kind="bench")
    run_of(runs / "rerun", times()[0], night=3.4, kind="bench", cells=TIMED[:1])
    assert_both_say(runs, 5, 10, "first bad 2030-01-05")
    assert round([*relative_time(History.of([runs]).tracks[0]).values()][-1]) == 150


def test_missing_cells_are_lost_since_their_first_night(runs):
    for night in range(6):
        run_of(runs / str(night), *rows(2 * (night >= 3), "missing"), night=night)
    assert_both_say(runs, 5, 2, "lost", "first bad 2030-01-04")


def test_checks_that_became_skips_stay_weaker_evidence(runs):
    usual = row(TEN[0])
    skipped = [replace(c, outcome=Outcome.SKIPPED, detail="no compiler") for c in usual.checks[-2:]]
    for night in range(4):
        checks = (*usual.checks[:-2], *skipped) if night >= 2 else usual.checks
        run_of(runs / str(night), replace(usual, checks=checks), night=night)
    assert_both_say(runs, 3, 1, "weaker evidence", "state, contract passed, and now are skipped")


@pytest.mark.parametrize(
    ("silent", "name"),
    [
        ({"generation": "sm100"}, "sm100"),
        ({"device": "H200"}, "H200"),
        ({"versions": {"torch": "2.12.0"}}, "torch 2.12"),
        ({"kind": "bench"}, "bench"),
    ],
)
@pytest.mark.parametrize("nights", [1, 4])
def test_a_job_that_did_not_report_is_in_the_headline(runs, silent, name, nights):
    for night in range(3 + nights):
        run_of(runs / f"{night}/usual", *rows(), night=night)
        if night < 3:  # hours after the other, as one that waits for it does
            own = times() if name == "bench" else rows()
            run_of(runs / f"{night}/other", *own, night=night + 0.3, **silent)
    _, page = assert_both_say(runs, 2 + nights, 1, "silent", name, "last heard 2030-01-03")
    assert "Not reported" in page.partition("Overview")[0]
    assert name == "bench" or re.search(rf"Jan 3, {nights} days? old", page)
    assert 'errors="1"' in cli("export", runs, "--format", "junit").stdout.splitlines()[1]


def test_a_weekly_job_and_a_run_by_hand_are_not_silent(runs):
    for night in range(12):
        run_of(runs / f"{night}/quick", *rows()[:2], night=night, tier="quick")
        if night % 7 == 0:
            run_of(runs / f"{night}/full", *rows(), night=night, generation="sm100")
    run_of(runs / "by-hand", *rows(), night=4.5, generation="cpu")
    assert_both_say(runs, 11, 0)


def test_a_lost_shard_s_cells_are_lost_on_every_night_until_it_is_run_again(runs):
    for night in range(4):
        for shard in (1, 2) if night < 2 else (1,):
            run_of(
                runs / f"{night}/{shard}", *rows()[shard - 1 :: 2], night=night, shard=[shard, 2]
            )
    assert_both_say(
        runs, 3, 5, "first bad 2030-01-03", "--tier full --shard 2/2 --require-device sm90"
    )
    assert "MMMMM" in (runs.with_name("site") / "data.js").read_text()
    run_of(runs / "again", *rows()[1::2], night=3.6, shard=[2, 2])
    assert_both_say(runs, "again", 0)


@pytest.mark.parametrize(
    ("later", "made", "count"),
    [
        (rows(), {"generation": "cpu", "night": 2 + 20 / 24}, 5),
        (rows(1)[:1], {"cells": TEN[:1], "night": 2.3}, 5),
        (rows()[:1], {"cells": TEN[:1], "night": 2.3}, 4),
        (rows()[:5], {"cells": TEN[:5], "night": 2.3}, 0),
    ],
)
def test_a_later_run_changes_only_its_own_cells(runs, later, made, count):
    for night in range(3):
        run_of(runs / str(night), *rows(5 * (night == 2)), night=night)
    run_of(runs / "later", *later, **made)
    assert_both_say(runs, "later", count)


@pytest.mark.parametrize("hours", [26, 36])
def test_compare_notes_an_old_newest_run(runs, hours):
    manifest = run_of(runs / "0", *rows()) / "run.json"
    started = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=hours)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"started": str(started)}))
    assert ("the newest run is 36 hours old" in agreed(runs, runs / "0")[1]) == (hours == 36)


def test_a_skip_is_as_old_as_its_reason(runs):
    for night in range(7):
        reason = "a new reason" if night == 6 else "an old one"
        run_of(runs / str(night), *rows(1, "skipped", reason=reason), night=night)
    assert "a new reason 1 on sm90 1 night " in assert_both_say(runs, 6, 0)[1]


def test_a_new_line_of_torch_beside_the_old_is_held_against_it(runs):
    for night in range(5):
        run_of(runs / f"{night}/old", *rows(), night=night + 0.01)
        if night >= 2:
            run_of(runs / f"{night}/new", *rows(3), night=night, **NEW_TORCH)
    assert_both_say(runs, 4, 3, "first bad 2030-01-03 02:00 UTC: torch 2.13.0 → 2.14.0")


def test_an_unreadable_run_of_the_last_night_is_lost_in_both(runs):
    for night in range(3):
        run_of(runs / f"{night}/good", *rows(), night=night)
        (run_of(runs / f"{night}/cut", *rows()) / "run.json").write_text("{")
    assert_both_say(runs, 2, 1, "2/cut/run.json is damaged")


@pytest.mark.parametrize("layout", ["{}/{}", "{}-{}"])
def test_yesterday_s_late_shard_does_not_stand_for_tonight_s(runs, layout):
    for night, shard in ((0, 1), (0.35, 2), (1, 1), (1.35, 2), (2, 1)):
        new = layout.format(int(night), shard)
        run_of(runs / new, *rows()[shard - 1 :: 2], night=night, shard=[shard, 2])
    assert_both_say(runs, new.partition("/")[0], 5, "shard 2/2 never reported")


@pytest.mark.parametrize(
    "lines", ["13 13 14 13 13 14 14", "13 13 13 14 14 14 14"], ids=["undone", "at once"]
)
@pytest.mark.parametrize("hours", [24, 14])
def test_an_upgrade_leaves_no_silent_job_and_hides_no_slowdown(runs, lines, hours):
    for run, line in enumerate(lines.split()):
        made = {"night": run * hours / 24, "versions": {"torch": f"2.{line}.0"}}
        run_of(runs / f"{run}/matrix", *rows(), own_shapes=["8x8"], **made)
        run_of(runs / f"{run}/bench", *times(run >= 5), kind="bench", **made)
    assert_both_say(runs, 6, 1, "slower")


def test_a_slowdown_is_open_on_every_night_also_after_another_way_of_timing(runs):
    for night in range(8):
        method = "another" if night >= 6 else "usual"
        run_of(runs / str(night), timed(150 if night else 100, method=method), night=night)
        assert_both_say(runs, night, int(night > 0))


def test_a_job_that_began_a_minute_after_the_compared_one_is_not_silent(runs):
    for night in range(3):
        run_of(runs / f"{night}-sm90", *rows(), night=night)
        run_of(runs / f"{night}-sm100", *rows(), night=night + 0.001, generation="sm100")
    assert_both_say(runs, "2-sm90", 0)
    run_of(runs / "3-sm90", *rows(), night=3)
    assert cli("compare", *runs.iterdir(), runs / "3-sm90").exit_code == 1


def planted(runs, seed):
    """Writes a history, and returns its last night and what must be open: since when, by cell."""
    rng = random.Random(seed)
    nights, expected = rng.randint(14, 22), {}
    for card in ("H100", "H200"):
        upgrade, stop = rng.randrange(1, nights), nights - rng.choice([0, 0, 2]) * (card == "H200")
        begins = {cell: rng.randrange(5, stop - 3) for cell in (*TEN, *TIMED)}
        fates = {cell: rng.choice(["passed", "failed", "skipped", "mended"]) for cell in TEN}
        fates |= {cell: rng.choice(["steady", "step", "drift", "undone"]) for cell in TIMED}
        lost_from = rng.choice([stop - 1, stop - 2, stop])

        for night in range(stop):
            made = {"night": night + rng.random() / 20, "device": card}
            made |= NEW_TORCH if night >= upgrade else {}
            matrix, bench = [], []
            for cell, fate in fates.items():
                age = night - begins[cell]
                if cell in TEN:
                    outcome = "failed" if age == 0 else "passed"
                    matrix.append(
                        row(cell, "passed" if age < 0 else outcome if fate == "mended" else fate)
                    )
                    continue
                factor = {"step": 1.4, "undone": 1 + (age < 2), "steady": 1}.get(fate)
                factor = factor or 1.5 ** ((age + 1) / (stop - begins[cell]))
                bench.append(timed(rng.gauss(100, 1) * (factor if age >= 0 else 1), cell=cell))
            run_of(runs / f"{night}/{card}-bench", *bench, kind="bench", **made)
            for shard in (1, 2) if night < lost_from else (1,):
                run_of(
                    runs / f"{night}/{card}-{shard}",
                    *matrix[shard - 1 :: 2],
                    shard=[shard, 2],
                    **made,
                )
            if rng.random() < 0.3:
                again = rng.choice(matrix[::2])
                made |= {"night": night + 0.4, "cells": [again.cell.id]}
                run_of(runs / f"{night}/{card}-again", again, **made)

        for cell, fate in fates.items():
            if cell in TEN[1::2] and lost_from < stop:
                expected[card, cell] = "lost", lost_from
            elif verdict := {"failed": "broken earlier", "skipped": "new skip or xfail"}.get(fate):
                expected[card, cell] = verdict, begins[cell]
            elif fate in ("step", "drift"):
                expected[card, cell] = "slower", begins[cell] if fate == "step" else None
        if stop < nights:
            expected |= {(card, kind): ("silent", None) for kind in ("matrix", "bench")}
    return nights - 1, expected


@pytest.mark.parametrize("seed", range(10))
def test_a_generated_history_gets_its_planted_answer(runs, seed):
    last, expected = planted(runs, seed)
    found = {}
    for change, track, timeline, job in History.of([runs]).regressions:
        key = track.machine.card, timeline.cell if timeline else job.last.manifest.kind
        is_dated = expected.get(key, (None, None))[1] is not None
        found[key] = change.verdict, change.first_bad.started.day - 1 if is_dated else None
    assert found == expected
    assert agreed(runs, runs / str(last))[0] == len(expected)
