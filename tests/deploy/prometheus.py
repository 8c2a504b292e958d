"""A real Prometheus with the shipped configuration, scraping faster."""

import json
import math
import shutil
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.deploy.dashboard import PANELS, VARIABLES, legend, substitute
from tests.deploy.servers import DEPLOY, debian, free_port


class Prometheus:
    def __init__(self, servers, folder, targets):
        self._servers, self._targets, self.port = servers, targets, free_port()
        folder = shutil.copytree(DEPLOY / "prometheus", folder / "prometheus")
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        config["global"] |= {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "targets.yml").write_text(yaml.safe_dump([{"targets": targets}]))
        servers.start(
            debian("usr/bin/prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            f"--web.external-url=http://127.0.0.1:{self.port}",
        )
        servers.until(self._is_ready)

    def _is_ready(self):
        try:
            return self.query("vector(1)")
        except urllib.error.URLError:
            return False

    def get(self, path, **parameters):
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as response:
            return json.load(response)["data"]

    def query(self, query, **parameters):
        series = self.get("query", query=query, **parameters)["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def settle(self, after, recorded="up", count=None):
        """A time past `after` that no scrape or rule in progress can still change.

        Every daemon is up then, and `recorded` has `count` series. On a busy machine a scrape can
        time out, and its daemon's series vanish until the next.
        """
        fresh = f"count(up == 1 and timestamp(up) > {after}) == {len(self._targets)}"
        whole = f"{fresh} and count({recorded}) == {count or len(self._targets)}"

        def settled():
            times = [self.query(f"min(timestamp({name}))") for name in ("up", recorded)]
            time = all(times) and min(found[0][1] for found in times)
            return time and self.query(whole, time=time) and time

        return self._servers.until(settled)

    def panel(self, title, time, window, **chosen):
        """The panel's values by legend, with each variable at its default or as chosen."""
        values = {"__rate_interval": f"{round(window * 1000)}ms"}
        for name, variable in VARIABLES.items():
            if variable["type"] != "datasource":
                default = variable["current"]["value"]
                if default == "$__all":
                    default = variable.get("allValue") or "|".join(self.options(name, values))
                values[name] = chosen.get(name, default)
        found = {}
        for target in PANELS[title]["targets"]:
            for labels, value in self.query(substitute(target["expr"], values), time=time):
                name = legend(target, labels)
                assert name not in found and math.isfinite(value), (title, name, value)
                found[name] = value
        return found

    def options(self, name, values):
        """What Grafana would offer for a variable, given the values of those before it."""
        query = substitute(VARIABLES[name]["query"], values)
        if VARIABLES[name]["type"] == "custom":
            return query.split(",")
        selector, label = query.removeprefix("label_values(").removesuffix(")").rsplit(", ", 1)
        return self.get(f"label/{label}/values", **{"match[]": selector})
