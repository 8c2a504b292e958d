"""What a real Prometheus shows of a new daemon after one job and one sweep, and after a restart."""

import time

from tests.deploy.dashboard import PANELS
from tests.deploy.prometheus import Prometheus
from tests.deploy.servers import Servers, free_port
from tests.support.programs import Daemon, on_test_devices, quantctl

RATIO = "kernel:quantd_benchmark_to_median:ratio"


def test_every_panel_has_data_and_none_has_a_failure(checkpoint, tmp_path):
    with Servers(tmp_path) as servers, Daemon("--devices=cpu", log=tmp_path / "log") as daemon:
        server = "--server", daemon.tcp
        prometheus = Prometheus(servers, tmp_path, [daemon.metrics_address])
        start = prometheus.settle(after=0)
        quantctl("quantize", checkpoint.source, tmp_path / "out", *checkpoint.flags, *server)
        quantctl("bench", "--kernels=memcpy", "--M=64", "--K=256", *server)
        end = prometheus.settle(time.time(), RATIO)
        # The second window starts before Prometheus did.
        for window in (end - start, 600):
            shown = {title: prometheus.panel(title, end, window) for title in PANELS}
            assert [title for title, values in shown.items() if not values] == []
            assert shown["Failures"] == {"all calls": 0}
            assert shown["Cards that need attention"] == {"none": 0}
            for title in ("Throughput by kernel", "Roofline use by device", "Latency"):
                assert all(value > 0 for value in shown[title].values()), title
        traffic = prometheus.panel("Kernel traffic", end, end - start)
        assert all(value > 0 for value in traffic.values()) and "mxfp8" not in str(traffic)
    assert "event=failed" not in (tmp_path / "log").read_text()


def test_a_slow_cards_alert_survives_a_restart_and_a_busy_card_raises_none(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    large = ["--kernels=memcpy", "--M=8192", "--K=4096", "--no-rotating-buffer"]
    with Servers(tmp_path) as servers:
        prometheus = Prometheus(servers, tmp_path, [address])

        def alerts(name, **when):
            found = prometheus.query(f'ALERTS_FOR_STATE{{alertname="{name}"}}', **when)
            return {labels["device"]: since for labels, since in found}

        with on_test_devices("a=500,b=500,slow=555,shared=busy", metrics=address) as daemon:
            quantctl("bench", *large, "--server", daemon.tcp)
            prometheus.settle(time.time(), RATIO, 3)
            before = servers.until(lambda: alerts("QuantdSlowDevice"))
        assert before.keys() == {"GPU-slow"}
        servers.until(lambda: prometheus.query("up == 0"))
        with on_test_devices("a=500,b=500,slow=555", metrics=address):
            servers.until(lambda: alerts("QuantdDeviceMissing"))
            now = prometheus.settle(time.time(), "device:quantd_finding:current", 2)
        # It has stood without a break.
        assert alerts("QuantdSlowDevice", time=now) == before
        assert prometheus.panel("Cards that need attention", now, 1).keys() == {
            f"slow: {address} GPU-slow",
            f"missing: {address} GPU-shared",
        }
        wrong_for = prometheus.panel("Wrong for", now, 1)[f"QuantdSlowDevice {address} GPU-slow"]
        assert abs(now - before["GPU-slow"] - wrong_for) < 1
