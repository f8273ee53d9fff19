"""Tables from timed jobs, worst first."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.jobs import title


def ours(record):
    """On NumPy or CuPy arrays where the job ran that way; otherwise on tensors."""
    return record["times"].get("rowfold array", record["times"]["rowfold"])


def best_peer(record):
    peers = {name: time for name, time in record["times"].items() if "rowfold" not in name}
    return min(peers.items(), key=lambda item: item[1], default=(None, None))


def floor(record):
    return record.get("allocating floor", record["floor"])


def over_floor(record):
    return ours(record) / floor(record)


def speedup(record, time=ours):
    peer = best_peer(record)[1]
    return peer and peer / time(record)


def over_required(record):
    """A CPU job is to take half its best peer's time, but need not beat memory."""
    return ours(record) / max(best_peer(record)[1] / 2, 1.15 * floor(record))


def _figure(number, digits=2):
    return "-" if number is None else f"{number:,.{digits}f}"


def table(headings, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def jobs_table(records):
    def row(record):
        peer, time = best_peer(record)
        failed = ", ".join(record["failed"]) or "-"
        times = (ours(record), record["times"]["rowfold"], floor(record))
        return [
            title(record), record["size"], *(_figure(t, 1) for t in times),
            _figure(over_floor(record)), peer or "-", _figure(time, 1), _figure(speedup(record)),
            failed,
        ]  # fmt: skip

    headings = "job|size|rowfold us|on tensors|floor|/ floor|best peer|us|speed-up|failed"
    return table(
        headings.split("|"),
        map(row, sorted(records, key=lambda r: speedup(r) or 2 / over_floor(r))),
    )


def failures_table(records):
    rows = [
        [title(record), record["size"], peer, error.replace("|", r"\|")]
        for record in records
        for peer, error in record["failed"].items()
    ]
    return table(["job", "size", "peer that failed", "error"], rows) if rows else "No peer failed."


def has_only_gguf(record):
    """The `gguf` package decodes in Python, so beating it says little."""
    return [name for name in record["times"] if "rowfold" not in name] == ["gguf"]


def _summary(members):
    floors, raced = list(map(over_floor, members)), list(filter(speedup, members))
    figures = [geometric_mean(floors), max(floors), None, None, None, None]
    if raced:
        gains = list(map(speedup, raced))
        tensors = [speedup(r, lambda r: r["times"]["rowfold"]) for r in raced]
        figures[2:5] = geometric_mean(gains), min(gains), geometric_mean(tensors)
        if raced[0]["device"] == "cpu":
            figures[5] = geometric_mean(map(over_required, raced))
    behind = [sum(ours(r) > by * best_peer(r)[1] + 5 for r in raced) for by in (1.05, 1.1)]
    failed = sum(bool(record["failed"]) for record in members)
    return [
        str(len(members)),
        *map(_figure, figures),
        *(str(n) if raced else "-" for n in behind),
        str(failed),
    ]


def summary_table(records):
    """Geometric means, each group's worst job, and how many are 5% or 10%, and 5 us, behind a peer.

    Jobs whose only peer is `gguf` form a group of their own, and count in no other.
    """
    groups = defaultdict(list)
    for record in records:
        for family in ["only gguf as peer"] if has_only_gguf(record) else [record["family"], "all"]:
            groups[record["size"], record["set"], family].append(record)
    headings = (
        "size|set|family|jobs|/ floor|worst|speed-up|worst|on tensors|/ required|5% behind|10% behind"
        "|a peer failed"
    )
    return table(headings.split("|"), ([*key, *_summary(groups[key])] for key in sorted(groups)))


def tables(records):
    timed = [record for record in records if "error" not in record]
    broken = [
        [title(r), r["size"], r["error"].replace("|", r"\|")] for r in records if "error" in r
    ]
    return [
        jobs_table(timed),
        summary_table(timed),
        failures_table(timed),
        table(["job that FAILED", "size", "error"], broken) if broken else "No job failed.",
    ]
