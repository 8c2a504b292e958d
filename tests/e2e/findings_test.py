"""What a sweep says needs attention, on stand-ins whose noise is seeded."""

import csv
import json
import signal
import subprocess

import pytest
from pytest import approx

from tests.support.fleet import KERNELS, Fleet, Noise, planted
from tests.support.programs import QUANTCTL, on_test_devices, quantctl, quantctl_json, refusal


@pytest.fixture
def fleet():
    with Fleet(6, models=2) as started:
        yield started


@pytest.fixture
def baseline(fleet, tmp_path):
    (tmp_path / "baseline.json").write_text(quantctl("bench", *fleet.flags(), "--json").stdout)
    return f"--baseline={tmp_path}/baseline.json"


def kinds(report):
    return {one["device"] or one["host"]: one["kind"] for one in report["findings"]}


@pytest.mark.parametrize("seed", range(3))
def test_the_last_screen_names_the_planted_cards_of_a_thousand(tmp_path, seed):
    with Fleet(125, models=2, seed=seed) as fleet:
        (tmp_path / "old").write_text(quantctl("bench", *fleet.flags(), "--json").stdout)
        with planted(fleet) as due:
            lines = quantctl("bench", *fleet.flags(), "--baseline", tmp_path / "old", code=1).stdout
    lines = lines.splitlines()
    assert lines[-1] == "999 devices on 125 hosts: 1 missing, 2 slow."
    for card, kind in due.items():
        assert any(line.startswith(f"{kind.upper()} gpu") and card in line for line in lines[-7:])


def test_a_slow_card_has_its_host_its_lag_and_its_readings(fleet, tmp_path):
    card = fleet.hosts[2].cards[5]
    card.speed, card.throttle_reasons = 0.8, ("power_cap",)
    card.readings = {"sm_clock_mhz": 1200, "power_limit_watts": 350}
    card.readings |= {"corrected_ecc_errors": 41}
    result = quantctl("bench", *fleet.flags(), "--json", "--html", tmp_path / "page.html")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (finding["kind"], finding["host"], finding["device"]) == ("slow", "gpu002", card.id)
    assert finding["relative_speed"] == approx(0.8, abs=0.03) and finding["kernels"] == []
    assert finding["readings"].items() >= card.readings.items()
    page = (tmp_path / "page.html").read_text()
    for text in (result.stderr.partition("Needs attention")[2], page.partition("<svg")[0]):
        for part in (card.id, "gpu002", "power_cap", "1200 of 1980 MHz", "350 of 700 W"):
            assert part in text
        assert "16 lanes" in text and "41 corrected ECC errors" in text


def test_harm_that_does_not_show_in_its_speed_is_named(fleet):
    first, second = fleet.hosts[0].cards[:2]
    first.readings, second.readings = {"link_width": 4}, {"uncorrected_ecc_errors": 2}
    assert kinds(quantctl_json("bench", *fleet.flags())) == {
        first.id: "degraded",
        second.id: "degraded",
    }
    assert "4 of 16 lanes" in quantctl("bench", *fleet.flags(), "--fail-on=degraded", code=1).stdout


@pytest.mark.parametrize("count", [4, 5, 7])
def test_slow_cards_do_not_pass_for_being_most_of_their_model(count):
    with Fleet(1) as fleet:
        slow = fleet.hosts[0].cards[:count]
        for card in slow:
            card.speed = 0.8
        assert kinds(quantctl_json("bench", *fleet.flags())).keys() >= {card.id for card in slow}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_slow_kernels_are_named(fleet, count):
    card = fleet.hosts[0].cards[0]
    card.kernels = dict.fromkeys(KERNELS[-count:], 0.9)
    (finding,) = quantctl_json("bench", *fleet.flags())["findings"]
    assert (finding["kind"], finding["device"]) == ("slow", card.id)
    named = {one["kernel"] for one in finding["kernels"]}
    assert named == card.kernels.keys() or (count > 1 and finding["relative_speed"] < 0.95)


def test_a_card_that_is_fast_on_some_kernels_is_not_slow_on_the_rest(fleet):
    fleet.hosts[0].cards[0].kernels = dict.fromkeys(KERNELS[1:], 1.12)
    assert quantctl_json("bench", *fleet.flags())["findings"] == []


def test_a_card_that_its_host_lacks_fails_the_sweep(fleet, baseline, tmp_path):
    gone, host = fleet.hosts[1].cards.pop(), fleet.hosts[1]
    # As a pod's, when it restarts.
    host.stop(), host.start()
    flags = [baseline, "--export-csv", f"--output-dir={tmp_path}"]
    report = quantctl_json("bench", *fleet.flags(fleet.hosts[:-1]), *flags, code=1)
    assert kinds(report) == {gone.id: "missing", "gpu005": "unswept"}
    assert report["findings"][-1]["host"] == "gpu001" and "7 of the 8" in str(report["findings"])
    rows = csv.DictReader(next(tmp_path.glob("*.csv")).read_text().splitlines(), strict=True)
    assert {row["verdict"] for row in rows if None not in [*row, *row.values()]} == {
        "ok",
        "missing",
        "unswept",
    }
    assert kinds(quantctl_json("bench", *fleet.flags(), baseline, "--device=0")) == {}


def test_a_card_that_moved_is_not_missing_and_one_that_was_replaced_is(fleet, baseline):
    first, second, third = fleet.hosts[::2]
    second.cards.append(first.cards.pop())
    replaced, third.cards[0] = third.cards[0], fleet.new_card()
    first.name = "renamed"
    first.stop(), first.start()
    (finding,) = quantctl_json("bench", *fleet.flags(), baseline, code=1)["findings"]
    assert finding["device"] == replaced.id and third.cards[0].id in finding["reason"]


def test_daemons_of_one_host_are_told_apart(tmp_path):
    with Fleet(3, cards=1) as fleet:
        for host in fleet.hosts:
            host.name = "shared"
        (tmp_path / "old").write_text(quantctl("bench", *fleet.flags(), "--json").stdout)
        report = quantctl_json(
            "bench", *fleet.flags(fleet.hosts[1:]), "--baseline", tmp_path / "old"
        )
    (finding,) = report["findings"]
    assert (finding["kind"], finding["address"]) == ("unswept", fleet.hosts[0].address)


def test_a_host_that_is_down_is_named_from_the_baseline(fleet, baseline):
    fleet.hosts[3].stop()
    assert kinds(quantctl_json("bench", *fleet.flags(), baseline, code=1)) == {"gpu003": "failed"}


def test_a_busy_fleet_is_inconclusive(fleet, baseline):
    cards = [card for host in fleet.hosts for card in host.cards]
    for card in cards:
        card.other_processes = 1
    cards[0].speed = 0.3
    report = quantctl_json("bench", *fleet.flags(), baseline, "--fail-on=inconclusive", code=1)
    assert kinds(report) == {card.id: "inconclusive" for card in cards}


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_never_ok_and_never_a_regression(fleet, baseline, seed):
    fleet.night = 10 * seed + 1
    card = fleet.hosts[0].cards[0]
    card.noise = Noise(sample=0.6)
    assert kinds(quantctl_json("bench", *fleet.flags(), baseline)) == {card.id: "inconclusive"}
    fleet.noise = Noise(row=0.5)
    assert "ok" not in {one["verdict"] for one in quantctl_json("bench", *fleet.flags())["devices"]}


def test_fail_on_chooses_the_exit_code(fleet, baseline):
    def failing(*flags, hosts=None):
        words = ["", "slow", "regressed", "missing", "inconclusive", "unswept", "failed", "none"]
        command = ["bench", *fleet.flags(hosts), *flags]
        runs = {w: quantctl(*command, *([f"--fail-on={w}"] * bool(w)), code=None) for w in words}
        assert {run.returncode for run in runs.values()} <= {0, 1}
        return {word or "default" for word, run in runs.items() if run.returncode}

    cards = fleet.hosts[0].cards
    assert failing(baseline) == set()
    assert failing(baseline, hosts=fleet.hosts[1:]) == {"unswept"}
    cards[0].speed = 0.8
    assert failing() == {"slow"} and failing(baseline) == {"slow", "regressed", "default"}
    cards[0].other_processes = 1
    assert failing(baseline) == {"inconclusive"}
    del cards[0]
    assert failing(baseline) == {"missing", "default"}
    fleet.hosts[0].stop()
    assert len(failing() - {"none"}) == len(failing()) == 7
    assert "--fail-on" in refusal("bench", "--fail-on=sloow")
    assert "none" in refusal("bench", "--fail-on=none,slow")


def test_a_fleet_that_slowed_as_one_has_regressed(fleet, baseline):
    for host in fleet.hosts:
        for card in host.cards:
            card.kernels = {"fp8-row": 0.85}
    report = quantctl_json("bench", *fleet.flags(), baseline, code=1)
    assert list(kinds(report).values()) == ["regressed"] * 48


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_sweep_keeps_its_finished_rows(fleet, baseline, tmp_path, how):
    stalled = fleet.hosts[0].cards[0]
    stalled.rows_given = 0
    command = [QUANTCTL, "bench", *fleet.flags(), baseline, "--json", "--html=page.html"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--history=past"], cwd=tmp_path, **pipes) as bench:
        for _ in range(47):
            assert bench.stderr.readline().startswith("Measured")
        bench.send_signal(how)
        output, errors = bench.communicate(timeout=60)
    report = json.loads(output)
    assert bench.returncode == 1 and report["partial"] and len(report["rows"]) == 47 * 8
    assert kinds(report) == {stalled.id: "inconclusive"} and report["failures"] == []
    assert "PARTIAL" in errors and "PARTIAL" in (tmp_path / "page.html").read_text()
    (kept,) = tmp_path.glob("past/*")
    assert kept.read_text() == output and quantctl_json("bench", "--merge", kept, code=1)["partial"]


def test_a_daemon_passes_on_its_readings_and_its_hosts_name():
    cases = ["--kernels=mxfp8", "--M=32", "--K=256", "--no-rotating-buffer"]
    with on_test_devices("a=500,b=500,c=hot,d=busy", "--host-name=node-7") as daemon:
        report = quantctl_json("bench", *cases, "--server", daemon.tcp)
        counted = [line for line in daemon.scrape().splitlines() if "benchmark" in line]
    assert kinds(report) == {"GPU-c": "slow", "GPU-d": "inconclusive"}
    assert report["findings"][-1]["host"] == "node-7"
    assert report["findings"][-1]["readings"] == {
        "sm_clock_mhz": 1200,
        "max_sm_clock_mhz": 1980,
        "temperature_celsius": 91,
        "throttle_reasons": ["hardware_thermal"],
    }
    assert "GPU-c" in str(counted) and "GPU-d" not in str(counted)


def test_a_real_gpu_has_readings(gpu, daemon):
    flags = ["--kernels=mxfp8", "--M=8192", "--K=8192", "--device=0", "--server", daemon.tcp]
    (row,) = quantctl_json("bench", *flags)["rows"]
    readings = row["readings"]
    assert 100 < readings["sm_clock_mhz"] <= readings["max_sm_clock_mhz"]
    assert 100 < readings["memory_clock_mhz"] <= readings["max_memory_clock_mhz"]
    assert readings["power_limit_watts"] > 10 and readings["link_width"] >= 1
