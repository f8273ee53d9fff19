"""(time, lat, lon) statistics against those of Dask and xarray: `python -m benchmarks.chunked`.

The chunks are in memory, and the threaded scheduler runs them. A time includes building the graph.
With `--beyond-memory`, an array several times the workers' memory limit goes through `distributed`.
"""

import argparse
import time

import dask.array as da
import numpy as np
import xarray as xr

import rowfold as rf

SHAPE, CHUNKS = (1460, 180, 360), (146, 180, 360)
LARGE_SHAPE, LARGE_CHUNKS, MEMORY_LIMIT = (32_000, 180, 360), (100, 180, 360), "600MB"
WINDOW = 30


def cube(shape, chunks):
    """Normal numbers around 280, of which about one in 40 is missing."""
    x = da.random.default_rng(0).standard_normal(shape, dtype=np.float32, chunks=chunks)
    return da.where(x > 2, np.nan, x + 280)


def cases(x):
    """Each is ours and the peer's. Results of the full shape are sampled, not gathered."""
    month = np.arange(len(x)) // 30 % 12
    labelled = xr.DataArray(x, {"month": ("time", month)}, ["time", "lat", "lon"])
    sample = np.s_[:, ::60, ::60]
    return {
        "nanmean over time": (lambda: rf.nanmean(x, 0), lambda: da.nanmean(x, 0)),
        "nanstd over time": (lambda: rf.nanstd(x, 0), lambda: da.nanstd(x, 0)),
        "nanmax over time": (lambda: rf.nanmax(x, 0), lambda: da.nanmax(x, 0)),
        "nanmean over space": (lambda: rf.nanmean(x, (1, 2)), lambda: da.nanmean(x, (1, 2))),
        "cumulative sum": (lambda: rf.cumulative_sum(x, 0)[sample], lambda: x.cumsum(0)[sample]),
        "mean by month": (
            lambda: rf.nanmean(x, rf.Groups(month, 12)),
            lambda: labelled.groupby("month").mean().data,
        ),
        "rolling mean": (
            lambda: rf.nanmean(x, rf.Window(WINDOW))[sample],
            lambda: labelled.rolling(time=WINDOW, min_periods=1).mean().data[sample],
        ),
    }


def _timed(build, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = build().compute(scheduler="threads")
        times.append(time.perf_counter() - start)
    return result, 1000 * min(times)


def compare(repeats):
    print(f"{'':20}{'rowfold ms':>12}{'peer ms':>10}{'ratio':>8}")
    for name, builders in cases(cube(SHAPE, CHUNKS).persist()).items():
        (ours, our_time), (theirs, their_time) = (_timed(build, repeats) for build in builders)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
        print(
            f"{name:20}{our_time:12.0f}{their_time:10.0f}{their_time / our_time:8.1f}", flush=True
        )


def beyond_memory():
    from distributed import Client, LocalCluster

    def highest_use():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024

    x = cube(LARGE_SHAPE, LARGE_CHUNKS)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=MEMORY_LIMIT, host="127.0.0.1",
            dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):  # fmt: skip
        start = time.perf_counter()
        results = rf.nanstd(x, 0), rf.nanmax(rf.nanmean(x, rf.Window(WINDOW)), 0)
        spread, warmest = da.compute(*results)
        print(f"{x.nbytes / 1e9:.1f} GB in {time.perf_counter() - start:.0f} s")
        print(f"mean deviation {spread.mean():.3f}, mean warmest window {warmest.mean():.2f}")
        print(f"workers' peaks: {[*client.run(highest_use).values()]} MiB, limit {MEMORY_LIMIT}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beyond-memory", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    beyond_memory() if options.beyond_memory else compare(options.repeats)
