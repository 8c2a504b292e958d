"""Two daemons under a known load, a real Prometheus, and every query of the dashboard."""

import re
import statistics
import time
from collections import Counter

import pytest
import yaml
from pytest import approx
from safetensors.torch import save_file

from tests.deploy import load
from tests.deploy.dashboard import PANELS
from tests.deploy.prometheus import Prometheus
from tests.deploy.servers import DEPLOY, Servers, debian, run
from tests.support.models import weight
from tests.support.programs import Daemon, on_test_devices, quantctl, quantctl_json

RULES = DEPLOY / "prometheus/rules.yml"
MXFP8, MXFP4 = load.NARROW
# For each daemon.
CASTS = [Counter({MXFP8: 7, MXFP4: 3}), Counter({MXFP8: 2, MXFP4: 4})]
BUDGETS = [1 << 30, 1 << 29]
REFUSED_CALLS, FAILED_ITEMS = 5, 8
# rate() stretches what it saw by at most 1.1 gaps between samples at each end of its window.
SAMPLES = 50
STRETCH = 2.2 / (SAMPLES - 1)


class Watched:
    """Runs the load inside a window that is quiet at both ends, and keeps its accounts."""

    def __init__(self, daemons, servers, folder):
        self.daemons, self.servers = daemons, servers
        self.instances = [daemon.metrics_address for daemon in daemons]
        self.prometheus = Prometheus(servers, folder, self.instances)
        self.infos = [quantctl_json("info", "--server", daemon.tcp)[0] for daemon in daemons]
        self.devices = {
            f"{daemon.metrics_address} {device['id']}": (daemon, device)
            for daemon, info in zip(daemons, self.infos, strict=True)
            for device in info["devices"]
        }
        self.began = time.time()
        self.rows = {name: load.benchmark(d, one["id"]) for name, (d, one) in self.devices.items()}

        # Of a series that appears within the window, the panels can only estimate the rate.
        load.fail(daemons[0], 1, 1)
        servers.until(lambda: self._warm_up(folder))
        self.start = self.prometheus.settle(after=time.time()) + 1
        self.prometheus.settle(after=self.start)

        seconds, launches = self._kernels("seconds"), self._kernels("launches")
        self.longest = load.fail(daemons[0], REFUSED_CALLS, FAILED_ITEMS)
        for daemon, casts in zip(daemons, CASTS, strict=True):
            self.longest = max(
                self.longest, *(load.cast(daemon, folder, n) for n in casts.elements())
            )
        # A dry run casts nothing.
        job = "cast", folder / "job.safetensors", folder / "out", "--format=mxfp8", "--dry-run"
        for code in (2, 0, 0):
            quantctl(*job, "--remote", "--server", daemons[0].unix, code=code)
            save_file({"weight": weight(32, 32)}, job[1])
        self.seconds = self._kernels("seconds") - seconds
        self.launches = self._kernels("launches") - launches

        servers.until(self._has_enough_samples)
        self.end = self.prometheus.settle(time.time(), "kernel:quantd_benchmark_to_median:ratio", 4)

    def _warm_up(self, folder):
        """True once every device has cast to every format. A daemon's devices take turns."""
        for daemon in self.daemons:
            for name in [MXFP8, MXFP8, MXFP4, MXFP4]:
                load.cast(daemon, folder, name)
        return all(self._kernels("launches").values())

    def _kernels(self, what):
        metric = f"quantd_kernel_{what}_total"
        return Counter(
            {
                (name, format): daemon.metric(metric, device=device["id"], format=format)
                for name, (daemon, device) in self.devices.items()
                for format in load.NARROW
            }
        )

    def _has_enough_samples(self):
        now = time.time()
        window = f"quantd_build_info[{int((now - self.start) * 1000)}ms]"
        return self.prometheus.query(f"min(count_over_time({window})) >= {SAMPLES}", time=now)

    def panel(self, title, **chosen):
        return self.prometheus.panel(title, self.end, self.end - self.start, **chosen)

    def totals(self, title, **chosen):
        """A panel of rates, as what they add up to over the window."""
        rates = self.panel(title, **chosen)
        return {name: rate * (self.end - self.start) for name, rate in rates.items() if rate}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    jobs = f"--state-dir={folder}/state", f"--data-root={folder}"
    with (
        Daemon("--devices=cpu:2", f"--max-queued-bytes={BUDGETS[0]}", *jobs) as first,
        Daemon("--devices=cpu:2", f"--max-queued-bytes={BUDGETS[1]}") as second,
        Servers(folder) as servers,
    ):
        yield Watched([first, second], servers, folder)


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    run(debian("usr/bin/promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml")
    tests = DEPLOY / "prometheus/rules_test.yml"
    run(debian("usr/bin/promtool"), "test", "rules", tests)
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == set(alerts)


def test_promtool_accepts_a_live_scrape_which_has_all_that_the_rules_read(watched):
    scrape = watched.daemons[0].scrape()
    run(debian("usr/bin/promtool"), "check", "metrics", input=scrape)
    read = set(re.findall(r"(?<!:)\bquantd_\w+", RULES.read_text()))
    assert read and read <= set(re.findall(r"^\w+", scrape, re.MULTILINE))


def test_prometheus_listens_on_loopback_and_evaluates_every_rule(watched):
    assert watched.servers.ports() == {watched.prometheus.port}
    (group,) = watched.prometheus.get("rules")["groups"]
    (written,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(written["rules"])


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_has_finite_values_for_all_daemons_and_for_one(watched, title):
    assert watched.panel(title)
    assert watched.panel(title, instance=watched.instances[0])
    assert not watched.panel(title, instance="another")


def test_fleet_panels(watched):
    info = watched.infos[0]
    assert watched.panel("Daemons up") == {"up": 2}
    assert watched.panel("Daemons down") == {"down": 0}
    assert watched.panel("Devices") == {info["devices"][0]["model"]: 4}
    assert watched.panel("Devices lost") == {"lost": 0}
    assert watched.panel("Versions") == {info["version"]: 2}


def test_rate_panels_add_up_to_the_load(watched):
    casts = CASTS[0] + CASTS[1]
    count, narrow = casts.total(), sum(n * load.NARROW[name] for name, n in casts.items())
    expected = {
        "Kernel traffic": {f"quantize {name}": n * load.moved(name) for name, n in casts.items()},
        "Launches by size": {"small": count},
        "Calls": {
            "GetInfo": count + 3,
            "Quantize": count + REFUSED_CALLS + 1,
            "SubmitJob": 3,
            "WatchJob": 3,
        },
        "Failures": {
            "calls NOT_FOUND": REFUSED_CALLS,
            "items INVALID_ARGUMENT": FAILED_ITEMS,
            "all calls": REFUSED_CALLS,
        },
        "Transfers": {"message in": count * load.WIDE, "message out": narrow},
    }
    for title, totals in expected.items():
        assert watched.totals(title) == approx(totals, rel=STRETCH), title
    alone = watched.totals("Launches by size", instance=watched.instances[1])
    assert alone == approx({"small": CASTS[1].total()}, rel=STRETCH)


@pytest.mark.parametrize("by", ["kernel", "device"])
def test_throughput_is_over_device_time_and_roofline_use_is_over_the_peak(watched, by):
    moved, seconds, possible = Counter(), Counter(), Counter()
    for (device, format), taken in watched.seconds.items():
        name = device if by == "device" else f"quantize {format}"
        moved[name] += watched.launches[device, format] * load.moved(format)
        seconds[name] += taken
        possible[name] += taken * watched.devices[device][1]["peak_bytes_per_second"]
    for title, over in {"Throughput": seconds, "Roofline use": possible}.items():
        expected = {name: moved[name] / over[name] for name in moved}
        assert watched.panel(f"{title} by {by}") == approx(expected, rel=STRETCH), title


def test_outlier_panels_agree_with_the_benchmarks(watched):
    # The daemon exports the upper of the two middle samples.
    speeds = {n: r["bytes"] / statistics.median_high(r["samples"]) for n, r in watched.rows.items()}
    peaks = {name: one["peak_bytes_per_second"] for name, (_, one) in watched.devices.items()}
    median = statistics.median(speeds.values())
    assert watched.panel("Slowest devices") == approx({n: s / median for n, s in speeds.items()})
    mean = statistics.mean(speeds[name] / peaks[name] for name in speeds)
    assert watched.panel("Benchmark roofline use") == approx({"traffic none": mean})
    # A CPU's peak is its copy speed.
    assert watched.panel("Copy speed at start") == approx(dict.fromkeys(speeds, 1))
    ages = watched.panel("Benchmark age")
    assert ages.keys() == speeds.keys()
    assert all(int(watched.began) <= watched.end - age <= watched.start for age in ages.values())


def test_queue_latency_and_memory_panels(watched):
    assert watched.panel("Queue depth") == dict.fromkeys(watched.devices, 0)
    assert watched.panel("Batch size") == approx(dict.fromkeys(watched.devices, 1))
    bounds = re.findall(r'duration_seconds_bucket.*le="(.*?)"', watched.daemons[0].scrape())
    most = min(bound for bound in map(float, bounds) if bound >= watched.longest)
    latency, waits = watched.panel("Latency"), watched.panel("Queue wait")
    assert 0 < latency["Quantize p50"] < latency["Quantize p99"] <= most and len(latency) == 2
    assert waits.keys() == watched.devices.keys() and all(0 < s <= most for s in waits.values())
    memory = {f"{name} used": 0 for name in watched.instances}
    memory |= {f"{name} budget": n for name, n in zip(watched.instances, BUDGETS, strict=True)}
    assert watched.panel("Memory") == memory
    for title in ("CUDA IPC regions", "CUDA IPC memory"):
        assert watched.panel(title) == dict.fromkeys(watched.instances, 0)


def test_job_panels(watched):
    assert watched.panel("Jobs now") == {"running": 0, "queued": 0, "slots": 2}
    ended = {"done": 2, "failed": 1, "cancelled": 0, "crashes": 0}
    assert watched.panel("Jobs ended") == approx(ended, rel=STRETCH)
    assert 0 < watched.panel("Job time")["running"] < watched.end - watched.start
    assert watched.panel("Time with no progress") == dict.fromkeys(watched.instances, 0)


def test_an_idle_fleet_gives_gaps_and_never_nan(watched):
    start = watched.prometheus.settle(after=watched.end)
    end = watched.prometheus.settle(after=start + 1)
    empty = {t for t in PANELS if not watched.prometheus.panel(t, end, end - watched.end)}
    assert {"Throughput by kernel", "Roofline use by device", "Latency", "Batch size"} <= empty
    assert not {"Calls", "Kernel traffic", "Transfers"} & empty


def test_a_lost_device_is_named_and_raises_its_alert(tmp_path):
    with Servers(tmp_path) as servers, on_test_devices("check,a=sticky,b=1") as daemon:
        prometheus = Prometheus(servers, tmp_path, [daemon.metrics_address])
        now = prometheus.settle(0, "device:quantd_finding:current")
        assert prometheus.panel("Devices lost", now, 1) == {"lost": 1}
        named = prometheus.panel("Cards that need attention", now, 1)
        assert named == {f"lost: {daemon.metrics_address} GPU-a": 1}
        servers.until(lambda: prometheus.query('ALERTS{alertname="QuantdDeviceLost"}'))


def test_a_daemon_that_stops_is_shown_as_down(tmp_path):
    with Servers(tmp_path) as servers:
        with Daemon("--devices=cpu") as daemon:
            prometheus = Prometheus(servers, tmp_path, [daemon.metrics_address])
            up = prometheus.settle(after=0)
        pending = f'timestamp(ALERTS{{alertname="QuantdDown"}}) > {time.time() + 0.5}'
        servers.until(lambda: prometheus.query(f"{pending} and on () up == 0"))
        assert prometheus.panel("Daemons down", up, 1) == {"down": 0}
        assert prometheus.panel("Daemons down", time.time(), 1) == {"down": 1}
