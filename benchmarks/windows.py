"""Moving windows against their peers: `python -m benchmarks.windows [--device cuda]`.

On the CPU the peers are bottleneck, numbagg and pandas, where installed; on both devices, PyTorch, by
pooling or by the difference of two running sums. The floor is a copy into a new array. Each answer is
first checked against a few windows that are reduced on their own.
"""

import argparse
import itertools
import statistics
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch.nn import functional

import rowfold as rf
from benchmarks.report import table
from benchmarks.timing import copy_rate, microseconds

SHAPES = {
    "cpu": {"series": (8_000_000,), "cube": (14_610, 18, 30), "edges": (125_000, 64)},
    "cuda": {"series": (120_000_000,), "cube": (14_610, 90, 90), "edges": (2_000_000, 64)},
}
SIZES = (3, 30, 365, 1000, 10_000)
REDUCTIONS = ("sum", "max", "nanmean", "nanstd")
PEERS = ("bottleneck", "numbagg", "pandas", "torch")
_LONGEST_POOL = 30  # pooling takes a time that grows with the window


def _by_torch(name, x, size):
    if name == "sum":
        totals = x.cumsum(0)
        return torch.cat([totals[:size], totals[size:] - totals[:-size]])
    if name == "nanmean":
        known = ~x.isnan()
        return _by_torch("sum", x.nan_to_num(), size) / _by_torch("sum", known.int(), size)
    grid = x.reshape(1, len(x), -1)
    return functional.max_pool2d(grid, (size, 1), stride=1)


def peers_of(name, x, size, wanted):
    """The other libraries always skip NaN."""
    found, short = {}, name.removeprefix("nan")
    if name in ("sum", "nanmean") or (name == "max" and size <= _LONGEST_POOL):
        found["torch"] = partial(_by_torch, name, x, size)
    for peer in ("bottleneck", "numbagg") if x.is_cpu else ():
        if peer in wanted and find_spec(peer):
            move = getattr(import_module(peer), f"move_{short}", None)
            found[peer] = move and partial(move, x.numpy(), window=size, min_count=1, axis=0)
    if x.is_cpu and "pandas" in wanted and find_spec("pandas"):
        frame = import_module("pandas").DataFrame(x.reshape(len(x), -1).numpy())
        found["pandas"] = getattr(frame.rolling(size, min_periods=1), short)
    return {peer: call for peer, call in found.items() if call and peer in wanted}


def drawn(name, shape, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=getattr(torch, dtype), device=device)
    return x.masked_fill_(x > 2, torch.nan) if name.startswith("nan") else x


def check(name, x, size, y):
    for end in (1, size, len(x) // 2, len(x)):
        expected = getattr(rf, name)(x[max(end - size, 0) : end].double(), 0).to(x.dtype)
        torch.testing.assert_close(y[:end][-1], expected, atol=1e-3, rtol=1e-2, equal_nan=True)


def floor_of(x):
    if x.is_cuda:
        return 2 * x.nbytes / copy_rate("cuda")
    return microseconds(lambda: torch.from_numpy(np.empty_like(x.numpy())).copy_(x))


def measure(name, x, size, wanted):
    """Microseconds for rowfold, and for each peer."""
    ours = partial(getattr(rf, name), x.numpy() if x.is_cpu else x, rf.Window(size))
    check(name, x, size, torch.as_tensor(ours()))
    peers = peers_of(name, x, size, wanted)
    return microseconds(ours), {peer: microseconds(call) for peer, call in peers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(SHAPES))
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--data", nargs="+", default=[*SHAPES["cpu"]], choices=[*SHAPES["cpu"]])
    parser.add_argument("--reductions", nargs="+", default=REDUCTIONS, choices=REDUCTIONS)
    parser.add_argument("--sizes", nargs="+", default=SIZES, type=int)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    options = parser.parse_args()
    rows, over_floor, speedups = [], [], []
    for data, name in itertools.product(options.data, options.reductions):
        x = drawn(name, SHAPES[options.device][data], options.dtype, options.device)
        floor = floor_of(x)
        for size in options.sizes:
            time, peers = measure(name, x, size, options.peers)
            over_floor.append(time / floor)
            rows.append([data, name, f"{size:,}", f"{time:,.0f}", f"{time / floor:.2f}", "-", "-"])
            if best := min(peers, key=peers.get, default=None):
                speedups.append(peers[best] / time)
                rows[-1][-2:] = best, f"{speedups[-1]:.1f}"
    print(table(["data", "reduction", "window", "µs", "/ floor", "best peer", "speed-up"], rows))
    print(f"\nTime over the floor: {statistics.geometric_mean(over_floor):.2f}")
    if speedups:
        print(f"Speed-up: {statistics.geometric_mean(speedups):.2f}, at least {min(speedups):.2f}")


if __name__ == "__main__":
    main()
