"""Reductions by segment and by group, beside their peers: `python -m benchmarks.groups [--device cuda]`.

On the CPU, rowfold's time includes building `Groups`, and pandas's its `groupby`. On a GPU, `Groups` is
reused. Peers are told the number of groups. bottleneck has no grouped functions, so it is called on each
segment, where those are few. The floor is the time to copy the data, its offsets or 32-bit labels, and
the result.
"""

import argparse
import math
import re
import statistics
import time
import warnings
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch

import rowfold as rf
from benchmarks.report import table
from benchmarks.timing import copy_rate, microseconds

# The length of the axis on the CPU and on a GPU, the other axes, and the numbers of groups.
DATA = {
    "1-D": ((4_000_000, 64_000_000), (), (3, 1000, 1_000_000)),
    "cube": ((730, 3650), (90, 180), (12, 365)),
    "edges": ((200_000, 2_000_000), (64,), (100, 0.1)),
}
FUNCTIONS = ("sum", "max", "nanmean", "nanstd")
_TORCH_NAMES = {"sum": "sum", "max": "amax", "nanmean": "mean"}
_FEW_SEGMENTS = 1000


class Job(NamedTuple):
    kind: str
    data: str
    count: int
    skewed: bool
    function: str

    def __str__(self):
        return " ".join(map(str, self._replace(skewed="skewed" if self.skewed else "even")))


def jobs(device):
    for kind, (data, (lengths, _, counts)) in product(("segments", "groups"), DATA.items()):
        for count, skewed, function in product(counts, (False, True), FUNCTIONS):
            count = int(count * lengths[device != "cpu"]) if count < 1 else count
            if not skewed or count >= 1000:
                yield Job(kind, data, count, skewed, function)


def drawn(job, device, dtype):
    """Skewed groups follow Zipf's law."""
    (lengths, others, _), random = DATA[job.data], torch.Generator(device).manual_seed(0)
    length = lengths[device != "cpu"]
    shares = torch.rand(length, generator=random, device=device, dtype=torch.float64)
    labels = ((job.count + 1) ** shares - 1 if job.skewed else shares * job.count).long()
    x = torch.randn(length, *others, generator=random, device=device, dtype=dtype)
    if "nan" in job.function:
        x.view(-1)[::11] = math.nan
    return x, labels.sort().values if job.kind == "segments" else labels


def _in_torch(job, x, labels, offsets):
    name, shape = _TORCH_NAMES.get(job.function), (job.count, *x.shape[1:])
    index = labels.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
    found = {
        "index_add_": lambda x: x.new_zeros(shape).index_add_(0, labels, x),
        "scatter_reduce": lambda x, how="sum": x.new_zeros(shape).scatter_reduce_(
            0, index, x, how, include_self=how == "sum"
        ),
    }
    if job.kind == "segments":
        found["segment_reduce"] = lambda x, how="sum": torch.segment_reduce(
            x, how.removeprefix("a"), offsets=offsets, unsafe=True
        )

    def skipping_nan(add):
        values = x.nan_to_num()
        count = add((x == x).to(x.dtype))
        mean = add(values) / count
        return mean if name else (add(values * values) / count - mean * mean).sqrt()

    if "nan" in job.function:
        return {peer: partial(skipping_nan, add) for peer, add in found.items()}
    if name == "sum":
        return {peer: partial(add, x) for peer, add in found.items()}
    return {peer: partial(found[peer], x, name) for peer in [*found][1:]}


def _in_numpy(job, x, labels, offsets):
    import bottleneck
    import numbagg
    import pandas

    plain = job.function.removeprefix("nan")
    options = {"ddof": 0} if plain == "std" else {}
    frame = pandas.DataFrame(x.reshape(len(x), -1), copy=False)
    grouped = getattr(numbagg, f"group_nan{plain}")
    found = {
        "numbagg": partial(grouped, x, labels, axis=0, num_labels=job.count, **options),
        "pandas": lambda: getattr(frame.groupby(labels, sort=False), plain)(**options),
    }
    if job.kind == "segments" and "nan" not in job.function:
        ufunc = np.add if plain == "sum" else np.maximum
        found["reduceat"] = partial(ufunc.reduceat, x, np.minimum(offsets[:-1], len(x) - 1))
    if job.kind == "segments" and job.count <= _FEW_SEGMENTS:
        each, ends = getattr(bottleneck, f"nan{plain}"), [*pairwise(offsets.tolist())]
        found["bottleneck"] = lambda: [each(x[a:b], axis=0) for a, b in ends if a < b]
    return found


def contenders(job, device, dtype):
    """Rowfold's call, the peers' calls, and the bytes that must move."""
    x, labels = drawn(job, device, dtype)
    offsets = torch.nn.functional.pad(labels.bincount(minlength=job.count).cumsum(0), (1, 0))
    function, peers = getattr(rf, job.function), _in_torch(job, x, labels, offsets)
    moved = x.nbytes + x[0].nbytes * job.count
    moved += offsets.nbytes if job.kind == "segments" else 4 * len(x)
    if device == "cpu":
        x, labels, offsets = x.numpy(), labels.numpy(), offsets.numpy()
        peers |= _in_numpy(job, x, labels, offsets)
    if job.kind == "segments":
        return lambda: function(x, rf.Segments(offsets)), peers, moved
    if device == "cpu":
        return lambda: function(x, rf.Groups(labels, job.count)), peers, moved
    return partial(function, x, rf.Groups(labels, job.count)), peers, moved


def check(job, device, dtype, got):
    x, labels = drawn(job, device, dtype)
    x = x.view(len(x), -1)[:, :3].double()
    got = torch.as_tensor(got).view(job.count, -1)[:, :3].double()
    for label in {0, 1, job.count // 2, job.count - 1}:
        if len(own := x[labels == label].cpu().numpy()):
            expected = getattr(np, job.function)(own, axis=0)
            np.testing.assert_allclose(got[label].cpu(), expected, 1e-5, 1e-5 * len(own) ** 0.5)


def measure(job, device, dtype, with_peers=True):
    """Microseconds for rowfold and for the floor, and for each peer."""
    ours, peers, moved = contenders(job, device, dtype)
    check(job, device, dtype, ours())
    times = {}
    for name, call in peers.items() if with_peers else ():
        call()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize() if device == "cuda" else None
        times[name] = (time.perf_counter() - start) * 1e6
    for name, once in sorted(times.items(), key=lambda pair: pair[1]):
        if once <= 1.5 * min(times.values()):
            times[name] = min(microseconds(peers[name]), once)
    time.sleep(0.02)  # the peers' threads stop spinning
    return microseconds(ours), moved / copy_rate(device), times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", default="", help="a pattern, such as 'groups 1-D .* sum'")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows, ratios = [], {}
    for job in filter(lambda job: re.search(options.only, str(job)), jobs(options.device)):
        dtype = getattr(torch, options.dtype)
        ours, floor, peers = measure(job, options.device, dtype, not options.alone)
        best, theirs = min(peers.items(), key=lambda pair: pair[1], default=("", math.nan))
        rows.append([str(job), f"{ours:,.0f}", f"{ours / floor:.2f}", best, f"{theirs / ours:.2f}"])
        ratios.setdefault(job.kind, []).append((ours / floor, theirs / ours))
    for kind, pairs in ratios.items():
        floor, speedup = (
            math.exp(statistics.fmean(map(math.log, r))) for r in zip(*pairs, strict=True)
        )
        rows.append([f"{kind}, geometric mean", "", f"{floor:.2f}", "", f"{speedup:.2f}"])
    print(table(["job", "µs", "time / floor", "best peer", "speed-up"], rows))


if __name__ == "__main__":
    main()
