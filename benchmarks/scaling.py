"""How CPU time follows the thread count and the input's size: `python -m benchmarks.scaling`."""

import argparse
import tracemalloc
from functools import partial

import numpy as np
import torch

import rowfold as rf
from benchmarks.cases.rows import random_blocks
from benchmarks.report import table
from benchmarks.timing import microseconds

WIDTH = 4096


def calls(rows):
    """On float32 rows. Large results go into one array, so that page faults are not timed."""
    x, out = (torch.rand(rows, WIDTH).numpy() for _ in range(2))
    quantized = rf.QuantizedTensor(random_blocks("Q4_K", rows, WIDTH, "cpu").numpy(), "Q4_K")
    ids = np.random.default_rng(0).permutation(rows)
    return {
        "copy by PyTorch": partial(torch.from_numpy(out).copy_, torch.from_numpy(x)),
        "rms_norm": partial(rf.rms_norm, x, out=out),
        "var down columns": partial(rf.var, x, 0),
        "logsumexp along rows": partial(rf.logsumexp, x, 1),
        "cumulative_sum of one row": partial(rf.cumulative_sum, x.ravel(), out=out.ravel()),
        "cumulative_sum down columns": partial(rf.cumulative_sum, x, 0, out=out),
        "get_rows Q4_K": partial(rf.get_rows, quantized, ids, out=out),
        "get_rows_backward": partial(rf.get_rows_backward, x, ids // 2, rows, out=out),
    }


def by_threads():
    counts = [1 << power for power in range(rf.get_num_threads().bit_length())]

    def milliseconds(call, count):
        rf.set_num_threads(count)
        torch.set_num_threads(count)
        return f"{microseconds(call) / 1e3:.1f}"

    rows = [[name, *(milliseconds(call, n) for n in counts)] for name, call in calls(16384).items()]
    return table(["ms with threads", *map(str, counts)], rows)


def _cost(call):
    time = min(microseconds(call) for _ in range(3))
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return time / 1e3, peak / 1e3


def by_size():
    usual, large = ({name: _cost(call) for name, call in calls(n).items()} for n in (8192, 81920))
    rows = [
        [name, *(f"{cost[name][which]:,.1f}" for which in (0, 1) for cost in (usual, large))]
        for name in usual
    ]
    return table(["call", "ms at 134 MB", "at 1.34 GB", "kB allocated", "at 1.34 GB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("by", choices=["threads", "size"])
    print(by_threads() if parser.parse_args().by == "threads" else by_size())
