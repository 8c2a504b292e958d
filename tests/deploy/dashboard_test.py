"""The dashboard's structure. monitoring_test.py runs its queries."""

import re
from collections import Counter
from itertools import product

import pytest
import yaml

from tests.deploy.dashboard import DASHBOARD, PANELS, VARIABLES
from tests.deploy.servers import DEPLOY

UNITS = {"none", "short", "s", "bytes", "Bps", "ops", "reqps", "percentunit"}


def test_panels_are_distinct_and_tile_the_grid():
    panels = DASHBOARD["panels"]
    assert (
        len({one["id"] for one in panels}) == len({one["title"] for one in panels}) == len(panels)
    )
    cells = Counter()
    for at in (panel["gridPos"] for panel in panels):
        cells.update(product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])))
    assert cells == Counter(product(range(24), range(max(y for _, y in cells) + 1)))


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_is_described_and_follows_the_variables(title):
    panel = PANELS[title]
    assert panel["type"] in ("stat", "bargauge", "timeseries")
    assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"] in UNITS
    assert panel["datasource"]["uid"] == "${datasource}"
    assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
    for target in panel["targets"]:
        query = target["expr"]
        assert target.get("instant", False) == (panel["type"] != "timeseries")
        assert set(re.findall(r"\[(.*?)\]", query)) <= {"$__rate_interval"}
        selectors = re.findall(r"\b(?:up|ALERTS\w*|[\w:]*quantd_[\w:]+)(\{.*?\})?", query)
        assert selectors and all('job=~"$job", instance=~"$instance"' in one for one in selectors)
        # Several choices become a regular expression, which = would never match.
        for operator, name in re.findall(r'(=~?)"\$(\w+)"', query):
            assert (operator == "=~") == VARIABLES[name].get("multi", False)


def test_the_rows_ask_an_operators_questions_in_order():
    rows = sorted(
        (p["gridPos"]["y"], p["title"]) for p in DASHBOARD["panels"] if p["type"] == "row"
    )
    assert [title for _, title in rows[:3]] == ["Is anything wrong?", "Which card?", "Since when?"]


def test_grafana_is_told_the_scrape_interval():
    sources = yaml.safe_load(
        (DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    (source,) = sources["datasources"]
    assert source["type"] == VARIABLES["datasource"]["query"]
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
