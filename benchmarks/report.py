"""Tables from timed jobs, worst first."""

from itertools import groupby
from statistics import geometric_mean

from benchmarks.jobs import title


def ours(record):
    """On NumPy or CuPy arrays where the job ran that way; otherwise on tensors."""
    return record["times"].get("rowfold array", record["times"]["rowfold"])


def best_peer(record):
    peers = {name: time for name, time in record["times"].items() if "rowfold" not in name}
    return min(peers.items(), key=lambda item: item[1], default=(None, None))


def over_floor(record):
    return ours(record) / record.get("allocating floor", record["floor"])


def speedup(record, time=ours):
    peer = best_peer(record)[1]
    return peer and peer / time(record)


def _figure(number, digits=2):
    return "-" if number is None else f"{number:,.{digits}f}"


def jobs_table(records):
    lines = [
        "| job | size | rowfold us | on tensors | floor | / floor | best peer | us | speed-up |",
        "|---" * 9 + "|",
    ]
    for r in sorted(records, key=lambda r: speedup(r) or 2 / over_floor(r)):
        peer, time = best_peer(r)
        cells = [
            title(r),
            r["size"],
            *(
                _figure(t, 1)
                for t in (ours(r), r["times"]["rowfold"], r.get("allocating floor", r["floor"]))
            ),
        ]
        lines.append(
            "| "
            + " | ".join(
                [*cells, _figure(over_floor(r)), peer or "-", _figure(time, 1), _figure(speedup(r))]
            )
            + " |"
        )
    return "\n".join(lines)


def summary_table(records):
    """Geometric means, each group's worst job, and how many are over 10% plus 5 us behind a peer."""
    lines = [
        "| size | set | family | jobs | / floor | worst | speed-up | worst | on tensors | behind |",
        "|---" * 10 + "|",
    ]

    def group(record):
        return record["size"], record["set"], record["family"]

    for key, members in groupby(sorted(records, key=group), group):
        members = list(members)
        floors, raced = list(map(over_floor, members)), list(filter(speedup, members))
        figures = [geometric_mean(floors), max(floors), None, None, None]
        if raced:
            gains, tensors = (
                list(map(speedup, raced)),
                [speedup(r, lambda r: r["times"]["rowfold"]) for r in raced],
            )
            figures[2:] = geometric_mean(gains), min(gains), geometric_mean(tensors)
        behind = sum(ours(r) > 1.1 * best_peer(r)[1] + 5 for r in raced)
        cells = [*key, str(len(members)), *map(_figure, figures), str(behind)]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
