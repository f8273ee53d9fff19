"""Draws the workloads of runs saved with `--json`, one panel for each. It needs Matplotlib."""

import argparse
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import report
from benchmarks.jobs import title

SERIES = {
    "PyTorch eager": (lambda record: record["times"].get("eager"), "x", "#999999"),
    "best peer": (lambda record: report.best_peer(record)[1], "s", "#e69f00"),
    "rowfold": (report.ours, "o", "#0072b2"),
}


def draw(panel, path):
    records = json.loads(path.read_text())
    records = [r for r in records if r["set"] == "workloads" and r["size"] != "small"]
    records = [record for record in records if "error" not in record]
    for name, (time, marker, color) in SERIES.items():
        ratios = [(time(record) or math.nan) / report.floor(record) for record in records]
        panel.plot(ratios, range(len(records)), marker, color=color, label=name, markersize=5)
    panel.axvline(1, color="black", linewidth=1, label="floor")
    panel.set_yticks(range(len(records)), map(title, records), fontsize=7)
    panel.set(xscale="log", ylim=(len(records), -1), title=records[0]["size"].upper())
    panel.set_xlabel("time / floor; left is faster")
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.grid(alpha=0.25)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    options = parser.parse_args()
    plt.rcParams["svg.fonttype"] = "none"
    count = len(options.runs)
    figure, panels = plt.subplots(count, figsize=(9, 7 * count), layout="tight", squeeze=False)
    for (panel,), path in zip(panels, options.runs, strict=True):
        draw(panel, path)
    panels[0, 0].legend(loc="upper right")
    figure.savefig(options.output)
