"""The Compose files and the systemd unit, which are checked without being run."""

import json
import os
import re
from pathlib import Path

import yaml

from tests.deploy.servers import DEPLOY, run, tool
from tests.support.programs import QUANTD


def compose(*names, code=0, **variables):
    files = [f"--file={DEPLOY / name}" for name in names]
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", **variables}
    return run(
        tool("docker-compose"), *files, "config", "--format=json", code=code, env=environment
    )


def services(*names):
    return json.loads(compose(*names, GRAFANA_PASSWORD="password").stdout)["services"]


def test_compose_publishes_on_loopback_only_and_has_no_default_password():
    found = services("compose.yaml", "compose.gpu.yaml")
    assert [port["host_ip"] for one in found.values() for port in one["ports"]] == ["127.0.0.1"] * 3
    assert (
        found["quantd"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    )
    assert "GRAFANA_PASSWORD" in compose("compose.yaml", code=1).stderr


def test_compose_services_find_each_other_and_their_files():
    found = services("compose.yaml")

    def inside(service, path):
        (mount,) = [one for one in found[service]["volumes"] if path.startswith(one["target"])]
        return Path(mount["source"] + path.removeprefix(mount["target"]))

    def read(service, path):
        return yaml.safe_load(inside(service, path).read_text())

    build = found["quantd"]["build"]
    assert Path(build["context"], build["dockerfile"]).resolve().samefile(DEPLOY / "Dockerfile")
    ((target,),) = [one["targets"] for one in read("prometheus", "/etc/prometheus/targets.yml")]
    host, port = target.split(":")
    assert f"--metrics-listen=0.0.0.0:{port}" in found[host]["command"]
    provisioning = "/etc/grafana/provisioning"
    (source,) = read("grafana", f"{provisioning}/datasources/prometheus.yml")["datasources"]
    host, port = source["url"].removeprefix("http://").split(":")
    assert found[host]["ports"][0]["target"] == int(port)
    (provider,) = read("grafana", f"{provisioning}/dashboards/quantd.yml")["providers"]
    home = found["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert list(inside("grafana", provider["options"]["path"]).iterdir()) == [
        inside("grafana", home)
    ]


def test_systemd_accepts_the_unit_which_outwaits_the_daemons_drain(tmp_path):
    unit = (DEPLOY / "systemd/quantd.service").read_text()
    (tmp_path / "quantd.service").write_text(unit.replace("/opt/quantd/bin/quantd", QUANTD))
    # A misspelt setting is only a warning.
    complaints = run(tool("systemd-analyze"), "verify", tmp_path / "quantd.service").stderr
    assert "quantd.service" not in complaints
    grace = re.search(r"--grace-seconds.*?(\d+)", run(QUANTD, "--help").stdout)[1]
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) > int(grace) + 5
