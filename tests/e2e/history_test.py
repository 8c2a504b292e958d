"""Several runs: --merge, --history and --compare."""

import csv
import json
import re
from datetime import UTC, datetime

import pytest
from pytest import approx

from tests.support.fleet import Fleet, Noise
from tests.support.programs import ROOT, quantctl, quantctl_json, refusal


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Fleet(4, models=2) as started:
        yield started


def save(name, *flags, code=0):
    report = quantctl_json("bench", *flags, code=code)
    with open(name, "w") as file:
        json.dump(report, file)
    return report


def as_version_1(name):
    """What release 0.2.0 would have written."""
    with open(name) as file:
        report = json.load(file)
    for row in report["rows"]:
        for key in ("run", "time", "readings", "quantd_version"):
            del row[key]
    for device in report["devices"]:
        for key in ("run", "time", "readings", "current", "unfinished", "compared"):
            del device[key]
    kept = {key: report[key] for key in ("devices", "failures", "regressions", "rows")}
    with open(name, "w") as file:
        json.dump({"version": 1, **kept}, file)


def upgrade(fleet, driver, **kernels):
    for host in fleet.hosts:
        host.driver = driver
        for card in host.cards:
            card.kernels = kernels


def night(fleet, code=0, hosts=None):
    flags = [*fleet.flags(hosts), "--history=past", "--html=page.html"]
    report = quantctl_json("bench", *flags, code=code)
    return report, {one["device"] or one["host"]: one for one in report["findings"]}


def test_merged_rows_keep_their_run_time_and_versions(fleet, tmp_path):
    began = datetime.now(UTC).replace(microsecond=0)
    monday = save("monday", *fleet.flags())
    upgrade(fleet, "590.1")
    fleet.hosts[0].cards[0].speed = 0.8
    wednesday = save("wednesday", *fleet.flags())
    files = ["--html=page.html", "--export-csv"]
    merged = save("merged", "--merge", "wednesday", "monday", "wednesday", *files)
    assert merged["rows"] == monday["rows"] + wednesday["rows"]
    assert merged["runs"] == monday["runs"] + wednesday["runs"]
    for report, driver in ((monday, "580.65"), (wednesday, "590.1")):
        for row in report["rows"]:
            assert began <= datetime.fromisoformat(row["time"]) <= datetime.now(UTC)
            assert (row["run"], row["driver"]) == (report["runs"][0]["id"], driver)
            assert row["quantd_version"] == "0.3.0"
    states = [(one["driver"], one["current"]) for one in merged["devices"]]
    assert states == [("580.65", False)] * 32 + [("590.1", True)] * 32
    assert merged["findings"] == wednesday["findings"] != []
    assert quantctl_json("bench", "--merge", "merged") == merged
    rows = list(csv.DictReader(next(tmp_path.glob("*.csv")).read_text().splitlines()))
    assert len(rows) == 128 and len({(row["run"], row["driver"]) for row in rows}) == 2
    page = (tmp_path / "page.html").read_text()
    assert page.index("Needs attention") < page.index("<h3>History")
    assert page.count('class="spark"') == 32 + 1 and "580.65" in page and "590.1" in page


def test_a_later_run_settles_what_an_earlier_one_found(fleet):
    first, second = fleet.hosts[:2]
    first.cards[0].speed, flags = 0.8, fleet.flags()
    second.stop()
    save("sweep", *flags, code=1)
    first.cards[0].speed = 1
    save("recheck", *fleet.flags([first]))
    (finding,) = quantctl_json("bench", "--merge", "sweep", "recheck", code=1)["findings"]
    assert finding["address"] == second.address
    gone = first.cards.pop()
    save("later", *fleet.flags([first]))
    report = quantctl_json("bench", "--merge", "sweep", "recheck", "later", code=1)
    assert [one["device"] for one in report["findings"] if one["kind"] == "missing"] == [gone.id]


def test_runs_of_other_kernels_add_up(fleet):
    card = fleet.hosts[0].cards[0]
    card.kernels = {"memcpy": 0.8}
    for kernel in ("memcpy", "mxfp8"):
        save(kernel, *fleet.flags()[1:], f"--kernels={kernel}")
    (finding,) = quantctl_json("bench", "--merge", "memcpy", "mxfp8")["findings"]
    assert finding["device"] == card.id


def test_a_narrower_run_settles_only_what_it_measured(fleet):
    host = fleet.hosts[0]
    host.cards[0].kernels = {"memcpy": 0.5}
    save("all", *fleet.flags())
    gone = host.cards.pop()
    save("other", *fleet.flags([host])[1:], "--kernels=mxfp8")
    save("one", *fleet.flags([host]), "--device=1")
    report = quantctl_json("bench", "--merge", "all", "other", "one", code=1)
    assert [one["device"] for one in report["findings"]] == [host.cards[0].id, gone.id]
    host.cards[0].kernels = {}
    save("again", *fleet.flags([host])[1:], "--kernels=memcpy")
    report = quantctl_json("bench", "--merge", "all", "again", code=1)
    assert [one["device"] for one in report["findings"]] == [gone.id]


def test_a_saved_sweep_keeps_what_its_baseline_showed(fleet):
    save("old", *fleet.flags())
    upgrade(fleet, "590.1", memcpy=0.8)
    gone = fleet.hosts[0].cards.pop()
    saved = save("new", *fleet.flags(fleet.hosts[:3]), "--baseline=old", code=1)
    assert {one["kind"] for one in saved["findings"]} == {"missing", "regressed", "unswept"}
    assert quantctl_json("bench", "--merge", "new", code=1) == saved
    fleet.hosts[0].cards.append(gone)
    save("later", *fleet.flags())
    assert quantctl_json("bench", "--merge", "new", "later")["findings"] == []


def test_slow_nights_do_not_become_the_norm(fleet):
    night(fleet)
    upgrade(fleet, "590.1", memcpy=0.8)
    for _ in range(6):
        assert [one["kind"] for one in night(fleet, code=1)[1].values()] == ["regressed"] * 32
    errors = quantctl("bench", *fleet.flags(), "--num-groups=2", "--history=past").stderr
    assert "warning: the history has no row" in errors


def test_results_of_version_1_are_runs_with_no_time(fleet, tmp_path):
    for name, driver in (("a", "570"), ("b", "580"), ("c", "590")):
        upgrade(fleet, driver)
        save(name, *fleet.flags())
    as_version_1("a"), as_version_1("b")
    merged = quantctl_json("bench", "--merge", "c", "a", "b", "--html=page.html")
    labels = [(row["driver"], row["time"] is None, row["quantd_version"]) for row in merged["rows"]]
    assert labels == [(d, d < "590", "0.3.0") for d in ("570", "580", "590") for _ in range(256)]
    assert (tmp_path / "page.html").read_text().count("3 runs, from") == 32
    assert {one["verdict"] for one in quantctl_json("bench", "--compare", "a", "c")["kernels"]} == {
        "same"
    }
    gone = fleet.hosts[0].cards.pop()
    assert gone.id in quantctl("bench", *fleet.flags(), "--baseline=a", code=1).stdout


def test_a_stored_sweep_of_version_2_opens_whole():
    path = ROOT / "tests/data/sweep-version-2.json"
    stored, opened = json.loads(path.read_text()), quantctl_json("bench", "--merge", path)
    for member in ("runs", "devices", "rows"):
        for old, new in zip(stored[member], opened[member], strict=True):
            assert old.items() <= new.items()
    assert opened["devices"][0]["readings"]["memory_clock_mhz"] == 2619


def test_a_history_is_the_baseline_and_says_since_when(fleet, tmp_path):
    assert night(fleet)[1] == night(fleet)[1] == {}
    card = fleet.hosts[1].cards[1]
    card.speed = 0.85
    first, found = night(fleet, code=1)
    assert found[card.id]["regressed"] and found[card.id]["since"] is None
    (began,) = [one["time"] for one in first["devices"] if one["id"] == card.id]
    card.other_processes = 1
    night(fleet)
    card.other_processes = 0
    for _ in range(3):
        assert night(fleet, code=1)[1][card.id]["since"] == began
    card.speed = 1
    assert night(fleet)[1] == {} and len(list(tmp_path.glob("past/*"))) == 8
    assert (tmp_path / "page.html").read_text().count("8 runs, from") == 31


def test_a_lost_card_fails_every_night_until_it_is_replaced(fleet):
    host = fleet.hosts[2]
    night(fleet)
    gone = host.cards.pop()
    for _ in range(3):
        host.stop(), host.start()
        assert night(fleet, code=1)[1].keys() == {gone.id}
    host.cards.append(fleet.new_card())
    assert host.cards[-1].id in night(fleet, code=1)[1][gone.id]["reason"]
    assert night(fleet)[1] == {}
    another = host.cards.pop(0)
    assert night(fleet, code=1)[1].keys() == {another.id}
    assert [one["kind"] for one in night(fleet, hosts=fleet.hosts[:2])[1].values()] == [
        "unswept"
    ] * 2


def test_merging_into_a_history_twice_keeps_one_file(fleet, tmp_path):
    night(fleet)
    for host in fleet.hosts:
        save(host.name, *fleet.flags([host]))
    flags = ["--merge", *(host.name for host in fleet.hosts), "--history=past"]
    assert quantctl_json("bench", *flags) == quantctl_json("bench", *flags)
    as_version_1("gpu000")
    for _ in range(2):
        quantctl("bench", "--merge", "gpu000", "--history=past")
    assert len(list(tmp_path.glob("past/*"))) == 3


def test_a_history_that_cannot_be_used_is_refused_before_the_sweep(fleet, tmp_path):
    (tmp_path / "past").mkdir()
    (tmp_path / "past/notes.json").write_text("not a sweep")
    night(fleet)
    (kept,) = tmp_path.glob("past/sweep-*")
    assert "--history" in refusal("bench", *fleet.flags(), "--history=past", f"--html={kept}")
    kept.write_text(kept.read_text()[:1000])
    assert kept.name in refusal("bench", *fleet.flags(), "--history=past")
    assert "page.html" in refusal("bench", *fleet.flags(), "--history=page.html")


def test_compare_says_what_changed_for_each_kernel_and_model(fleet):
    save("old", *fleet.flags())
    upgrade(fleet, "590.1", memcpy=1.05)
    for host in fleet.hosts[1::2]:
        for card in host.cards:
            card.kernels = card.kernels | {"nvfp4:amax": 0.96}
    # One bad card is no change to its model.
    fleet.hosts[0].cards[0].speed = 0.5
    save("new", "--kernels=memcpy,mxfp8,nvfp4", *fleet.flags()[1:])
    report = quantctl_json("bench", "--compare", "old", "new")
    assert (report["old"]["drivers"], report["new"]["drivers"]) == (["580.65"], ["590.1"])
    found = {(one["model"][-4:], one["kernel"]): one for one in report["kernels"]}
    assert {key: one["verdict"] for key, one in found.items() if one["verdict"] != "same"} == {
        ("H100", "memcpy"): "faster",
        ("H200", "memcpy"): "faster",
        ("H200", "nvfp4:amax"): "slower",
        ("H100", "fp8-row"): "only old",
        ("H200", "fp8-row"): "only old",
    }
    assert found["H200", "nvfp4:amax"]["relative_speed"] == approx(0.96, abs=0.005)
    table = quantctl("bench", "--compare", "old", "new", "--fail-on=slow", code=1).stdout
    assert re.search(r"nvfp4:amax +slower +-[34]\.\d%", table)


def test_compare_shows_hosts_that_were_upgraded_first_and_those_that_it_lacks(fleet):
    save("old", *fleet.flags())
    fleet.hosts[0].driver = "590.1"
    del fleet.hosts[0].cards[3:]
    for card in fleet.hosts[0].cards:
        card.speed = 0.7
    save("new", *fleet.flags())
    report = quantctl_json("bench", "--compare", "old", "new", "--fail-on=missing", code=1)
    found = {(one["driver"], one["verdict"]) for one in report["kernels"]}
    assert found == {("580.65", "same"), ("590.1", "slower")} and len(report["left_out"]) == 5


def test_compare_does_not_call_noise_the_same(fleet):
    save("old", *fleet.flags())
    fleet.noise = Noise(sample=0.6)
    save("noisy", *fleet.flags())
    kernels = quantctl_json("bench", "--compare", "old", "noisy")["kernels"]
    assert "same" not in {one["verdict"] for one in kernels}
    save("unlike", *fleet.flags(), "--num-groups=2")
    assert "no row of the same" in refusal("bench", "--compare", "old", "unlike")
    assert "--compare" in refusal("bench", "--compare", "old")
