"""Lines that run side by side, changing seeds, and jobs that keep other hours than the rest."""

import datetime
import json
import os

import pytest

from quantcheck.harness.history.model import History
from suites.unit.nights import agreed, run_of
from suites.unit.test_nightly_histories import TEN, assert_both_say, rows, times

HOUR = 1 / 24


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def mylib(version):
    return {"versions": {"mylib": version}}


@pytest.mark.parametrize("other", ["1.0.2", "1.0.1rc1", "1.0.1+git{}a", "2.0.0.dev{}", "2030.1.{}"])
@pytest.mark.parametrize("shards", [1, 2])
def test_two_versions_of_a_library_side_by_side_hide_nothing(runs, other, shards):
    for night in range(4):
        for shard in range(shards):
            made = {"night": night + shard * HOUR, "shard": [shard + 1, shards]}
            run_of(runs / f"{night}/a{shard}", *rows(2)[shard::shards], **made, **mylib("1.0.1"))
            made |= {"night": night + (shard + 0.5) * HOUR, **mylib(other.format(night))}
            run_of(runs / f"{night}/b{shard}", *rows()[shard::shards], **made)
        failing = [each.track.name for each in History.of([runs]).findings]
        assert failing == ["sm90, torch 2.13, mylib 1.0.1"] * 2
        assert len(History.of([runs]).tracks) == 2


def test_two_builds_of_one_torch_hide_nothing(runs):
    for night, build in ((n, b) for n in range(3) for b in ("cu126", "cu130")):
        made = {
            "night": night + HOUR * (build == "cu130"),
            "versions": {"torch": f"2.13.0+{build}"},
        }
        run_of(runs / f"{night}/{build}", *rows(night > 0 and build == "cu126"), **made)
    assert_both_say(runs, 2, 1, "build for cu126")


def test_a_card_that_runs_half_a_day_after_another_is_in_no_pool(runs):
    for half in (*range(8), 8, 10, 12):
        run_of(runs / str(half), *rows(), night=half / 2, device="ab"[half % 2])
    assert_both_say(runs, 12, 1, "silent")


def test_yesterday_s_seed_may_be_run_again(runs):
    for number, (night, seed) in enumerate([*((n, n + 1) for n in range(8)), (3.4, 3)]):
        run_of(runs / str(number), *rows(), night=night, seed=seed)
    assert_both_say(runs, 7, 0)


def test_a_rerun_joins_the_line_with_the_nearest_version(runs):
    for night in range(3):
        run_of(runs / f"{night}/a", *rows(night == 2), night=night, **mylib("1.0.0"))
        run_of(runs / f"{night}/b", *rows(night == 2), night=night + HOUR, **mylib("2.0.0"))
    run_of(runs / "2/again", rows()[0], night=2.2, cells=TEN[:1], **mylib("1.0.1"))
    assert_both_say(runs, 2, 1, "mylib 2.0.0")


@pytest.mark.parametrize("failed", ["2/a", "2/b/earlier/1"])
def test_a_whole_rerun_with_a_mended_version_is_an_upgrade(runs, failed):
    for night in range(2):
        run_of(runs / f"{night}/b", *rows(), night=night, **mylib("1.0"))
    run_of(runs / "2/b", *rows(), night=2.2, **mylib("1.1"))
    run_of(runs / failed, *rows(2), night=2, **mylib("1.0"))
    assert_both_say(runs, 2, 0 if "earlier" in failed else 2)
    run_of(runs / "3/b", *rows(), night=3, **mylib("1.1"))
    assert_both_say(runs, 3, 0)


def test_an_upgrade_between_two_shards_loses_neither(runs):
    for night, shard in ((n, s) for n in range(3) for s in (1, 2)):
        made = mylib("1.1" if (night, shard) == (2, 2) else "1.0") | {"shard": [shard, 2]}
        run_of(runs / f"{night}/{shard}", *rows()[shard - 1 :: 2], night=night, **made)
    assert_both_say(runs, 2, 0, "had different versions")


def test_a_new_seed_each_night_has_a_past(runs):
    for night in range(7):
        made = {"night": night, "seed": night + 1}
        run_of(runs / f"{night}/matrix", *rows(2 * (night >= 4), "skipped"), **made)
        run_of(runs / f"{night}/bench", *times(night >= 4), kind="bench", **made)
        if night < 5:
            run_of(runs / f"{night}/other", *rows(), generation="sm100", **made)
    assert_both_say(runs, 6, 4, "silent", "slower", "first bad 2030-01-05 02:00 UTC: seed 4 → 5")


def test_another_seed_neither_mends_a_kept_one_nor_starts_without_a_past(runs):
    for night in range(3):
        run_of(runs / str(night), *rows(night == 2), night=night)
    run_of(runs / "3", *rows()[:9], rows(10, "skipped")[9], night=2.6, seed=1)
    assert_both_say(runs, 3, 2, "new failure", "new skip")


@pytest.mark.parametrize("days", [(0, 2, 4), (0, 1, 2, 3, 4)])
def test_a_job_is_not_missed_on_its_days_off(runs, days):
    for night in range(22):
        run_of(runs / f"{night}/daily", *rows()[:1], night=night)
        if night % 7 in days and night < 21:
            run_of(runs / f"{night}/other", *rows()[:1], night=night, generation="sm100")
        if night >= 7:
            assert len(History.of([runs]).regressions) == (night == 21), night


def test_a_job_that_missed_nights_before_is_missed_again_at_once(runs):
    for night in range(13):
        run_of(runs / f"{night}/daily", *rows()[:1], night=night)
        if night not in (8, 9, 12):
            run_of(runs / f"{night}/other", *rows()[:1], night=night, generation="sm100")
    assert_both_say(runs, 12, 1, "silent")


def test_a_whole_rerun_in_the_afternoon_does_not_stand_for_the_next_night(runs):
    for number, night in enumerate([0, 1, 2, 2.55, 3]):
        run_of(runs / f"{number}/a", *rows(), night=night)
        if night < 3:
            run_of(runs / f"{number}/b", *rows(), night=night, generation="sm100")
    assert_both_say(runs, 4, 1, "silent")


def test_a_job_that_waited_a_day_for_its_runner_makes_no_other_silent(runs):
    for night in range(4):
        run_of(runs / f"{night}/a", *rows(), night=night)
        late = night + 22 * HOUR * (night == 3)
        run_of(runs / f"{night}/b", *rows(), night=late, generation="sm100")
    assert_both_say(runs, 3, 0)


@pytest.mark.parametrize(("hours_ago", "count"), [(3, 0), (6, 1)])
def test_a_later_job_in_a_flat_folder_is_missed_once_its_hour_has_passed(runs, hours_ago, count):
    tonight = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=hours_ago)
    for name, hours in (("0-a", -48), ("0-b", -44), ("1-a", -24), ("1-b", -20), ("2-a", 0)):
        manifest = run_of(runs / name, *rows(), device=name[-1]) / "run.json"
        started = {"started": str(tonight + datetime.timedelta(hours=hours))}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | started))
    assert_both_say(runs, "2-a", count)


@pytest.mark.parametrize("cards", ["ab ba ab aa aa", "a b a b a a a a"])
def test_a_card_of_a_pool_is_not_silent(runs, cards):
    for night, taken in enumerate(cards.split()):
        for shard, card in enumerate(taken):
            made = {"night": night, "shard": [shard + 1, len(taken)], "device": card}
            run_of(runs / f"{night}/{shard}", *rows()[shard :: len(taken)], **made)
    assert_both_say(runs, night, 0)


@pytest.mark.parametrize("names", ["8 9 10", "wednesday thursday friday"])
@pytest.mark.parametrize(("damaged", "count"), [(0, 0), (1, 0), (2, 1)])
def test_a_last_night_of_which_nothing_can_be_read_is_lost(runs, names, damaged, count):
    folders = [run_of(runs / n / "a", *rows(), night=i) for i, n in enumerate(names.split())]
    (folders[damaged] / "run.json").write_text("{")
    for night, folder in enumerate(folders):  # a checkout gives all files one time
        os.utime(folder, (0, 86400 * night * names[0].isalpha()))
    readable = folders[2 - count].parent
    assert agreed(runs, readable)[0] == count
