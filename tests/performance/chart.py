"""Draws the chart of docs/performance.md from the rows of peers.py.

python3 -m tests.performance.chart ROWS.json CHART.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main():
    rows = json.loads(Path(sys.argv[1]).read_text())
    shape = max((row["M"], row["K"]) for row in rows)
    rows = [row for row in rows if (row["M"], row["K"]) == shape and len(row["gb/s"]) > 1]
    plt.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(rows) + 1), layout="constrained")
    for place, row in enumerate(rows):
        rates = dict(row["gb/s"])
        ours = rates.pop("quantd")
        peer = max(rates, key=rates.get)
        bars = [(-0.2, ours, "#2b6cb0", "quantd"), (0.2, rates[peer], "#a0aec0", peer)]
        for shift, rate, color, name in bars:
            axes.bar_label(
                axes.barh(place + shift, rate, 0.4, color=color), [f" {rate:.0f} {name}"]
            )
    axes.set_yticks(range(len(rows)), [row["kernel"] for row in rows])
    axes.set(
        xlabel="GB/s",
        title=f"{rows[0]['model']}, {shape[0]}x{shape[1]}: quantd and the fastest peer",
    )
    axes.margins(x=0.35, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[2])


if __name__ == "__main__":
    main()
