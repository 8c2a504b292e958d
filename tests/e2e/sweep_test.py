"""quantctl bench over many daemons. Their devices' clocks are simulated, so no time is real."""

import contextlib
import csv
import json
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.programs import QUANTCTL, on_test_devices, quantctl, refusal, wait_for

CASES = ["--kernels=mxfp8,nvfp4", "--M=32,64", "--K=256", "--no-rotating-buffer"]


def sweep(*flags, code=0):
    return json.loads(quantctl("bench", *CASES, "--json", *flags, code=code).stdout)


def verdicts(report):
    return {device["id"][4:]: device["verdict"] for device in report["devices"]}


def test_32_daemons_with_one_slowed_one_killed_one_hung_and_one_busy(tmp_path):
    traits = {0: "killed=hung", 1: "hung=hung", 2: "slow=600", 3: "busy=busy", 4: "a=500,b=505"}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        specs = [traits.get(i, f"{i}={495 + i % 11}") for i in range(32)]
        daemons = [stack.enter_context(daemon) for daemon in pool.map(on_test_devices, specs)]
        stack.callback(daemons[1].process.kill)
        lines = ["# the fleet", "", *(f" {daemon.tcp}  # a host" for daemon in daemons)]
        (tmp_path / "servers").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        flags = ["--servers-file=servers", "--row-seconds=15", "--html=fleet.html", "--export-csv"]
        command = [QUANTCTL, "bench", *CASES, "--json", *flags, "--server", daemons[5].unix]
        bench = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path)
        wait_for(lambda: daemons[0].metric("quantd_requests_total", rpc="GetInfo"))
        daemons[0].process.kill()
        report = json.loads(bench.communicate(timeout=200)[0])
    assert bench.returncode == 1
    found = verdicts(report)
    assert found.pop("killed", "failed") == found.pop("hung") == "failed"
    assert (found.pop("slow"), found.pop("busy")) == ("slow", "busy")
    assert list(found.values()) == ["ok"] * 29 and len(report["rows"]) == 4 * 31
    failures = {failure["address"]: failure["error"] for failure in report["failures"]}
    assert failures.keys() == {daemons[0].tcp, daemons[1].tcp}
    assert "--row-seconds" in failures[daemons[1].tcp]
    (slow,) = [device for device in report["devices"] if device["id"] == "GPU-slow"]
    assert slow["relative_speed"] == pytest.approx(500 / 600, rel=0.02)
    (table,) = tmp_path.glob("*.csv")
    rows = list(csv.DictReader(table.read_text().splitlines(), strict=True))
    assert [row["verdict"] for row in rows if row["device"] == "GPU-slow"] == ["slow"] * 2
    assert len(rows) == 2 * 31 + 2 and not any(None in row.values() for row in rows)
    assert (tmp_path / "fleet.html").read_text().count("<svg") == 2


def test_a_baseline_finds_a_regression_and_no_other(tmp_path):
    def run(devices, *flags, code=0):
        with on_test_devices(devices) as daemon:
            return sweep("--server", daemon.tcp, *flags, code=code)

    (tmp_path / "before").write_text(json.dumps(run("a=500,b=700,c=500")), encoding="utf-16")
    flags = ["--baseline", tmp_path / "before", "--fail-on=regressed"]
    assert run("a=400,b=705,c=busy,new=505", *flags)["regressions"] == []
    report = run("a=560,b=700", *flags, code=1)
    assert [one["device"][-5:] for one in report["regressions"]] == ["GPU-a"] * 4
    unlike = run("a=500", *flags, "--num-groups=2", code=2)
    assert [row["groups"] for row in unlike["rows"]] == [2] * 4 and unlike["regressions"] == []
    (tmp_path / "before").write_text('{"version": 3}')
    assert "a newer quantctl" in refusal("bench", *flags)


def test_merged_runs_keep_host_names_as_text(tmp_path):
    names = ['=HYPERLINK("x"),1', "<script>alert(1)</script>", "plain"]
    for number, (name, pace) in enumerate(zip(names, (500, 500, 800), strict=True)):
        with on_test_devices(f"{number}={pace}") as daemon:
            report = sweep("--server", daemon.tcp)
        for entry in report["devices"] + report["rows"]:
            entry["host"] = name
        (tmp_path / f"{number}.json").write_text(json.dumps(report))
    flags = ["--merge", "0.json", "1.json", "2.json", "--export-csv", "--html=all.html"]
    line = quantctl("bench", *flags, cwd=tmp_path).stdout.splitlines()[-2]
    assert line.startswith("SLOW plain ") and "GPU-2" in line
    page = (tmp_path / "all.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    (table,) = tmp_path.glob("*.csv")
    hosts = {row["host"] for row in csv.DictReader(table.read_text().splitlines())}
    assert hosts == {"'" + names[0], *names[1:]}
    del report["rows"][0]["seconds"]
    (tmp_path / "2.json").write_text(json.dumps(report))
    assert "FAILED plain" in quantctl("bench", *flags, cwd=tmp_path, code=1).stdout


def test_merging_thousands_of_devices_takes_no_work_for_each_pair(tmp_path):
    with on_test_devices("0=500") as daemon:
        report = sweep("--server", daemon.tcp)
    rows = [row | {"samples": [], "traffic_samples": []} for row in report["rows"]]
    for half in (0, 1):
        hosts = [{"host": f"host{number}"} for number in range(half, 8000, 2)]
        part = {"devices": [report["devices"][0] | host for host in hosts]}
        part["rows"] = [row | host for host in hosts for row in rows]
        for row in part["rows"][:4]:
            row["seconds"] *= 1 + half
        (tmp_path / f"{half}.json").write_text(json.dumps(report | part))

    # Ten times what it needs, and a small part of what 64 million pairs would.
    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    flags = ["--merge", "0.json", "1.json", "--export-csv", "--html=all.html"]
    lines = quantctl("bench", *flags, cwd=tmp_path, preexec_fn=limit).stdout.splitlines()
    (slow,) = [line for line in lines if " SLOW " in line]
    assert "host1 " in slow and sum(" ok " in line for line in lines) == 7999


def test_a_name_stands_for_all_of_its_addresses(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.2 fleet.test\n127.0.0.3 fleet.test\n")
    (tmp_path / "host.conf").write_text("multi on\n")
    script = 'mount --bind hosts /etc/hosts && RESOLV_HOST_CONF=host.conf "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*inside, "true"], cwd=tmp_path).returncode != 0:
        pytest.skip("this needs a mount namespace, for a hosts file of its own")
    with on_test_devices("spare=500") as spare:
        port = spare.tcp.rpartition(":")[2]
        with (
            on_test_devices("two=500", f"--listen=127.0.0.2:{port}"),
            on_test_devices("three=500", f"--listen=127.0.0.3:{port}"),
        ):
            command = [*inside, QUANTCTL, "bench", *CASES, "--json", f"--server=fleet.test:{port}"]
            report = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=120))
    assert verdicts(report) == {"two": "ok", "three": "ok"}


def test_a_bad_line_of_a_servers_file_is_named(tmp_path):
    (tmp_path / "servers").write_text("127.0.0.1:1\n127.0.0.1:2 127.0.0.1:3\n")
    assert "line 2" in refusal("bench", "--servers-file", tmp_path / "servers")
