"""The dashboard, read as Grafana would."""

import json
import re

from tests.deploy.servers import DEPLOY

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/quantd.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


def substitute(text, values):
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], text)


def legend(target, labels):
    """A series' name. Grafana would leave a missing label blank; here it is an error."""
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels[found[1]], target["legendFormat"])
