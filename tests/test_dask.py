"""Dask arrays give lazy results that equal NumPy's, Dask's own or plain loops', however chunked."""

import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

import rowfold as rf

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

TIMES = (3, 0, 1, 5, 2, 2, 0, 1, 4, 3, 2)  # enough for a tree of two levels
CHUNKS = (TIMES, (4, 0, 2), (5,))
FEW = ((12, 11), (6,), (5,))  # which need fewer kernels
X = np.random.default_rng(0).standard_normal((23, 6, 5))
GAPS = np.where(np.random.default_rng(1).random(X.shape) < 0.2, np.nan, X)
MASK = np.random.default_rng(2).random((23, 1, 5)) < 0.7
# Composes x -> a x + b, which does not commute.
AFFINE = rf.Monoid(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (1.0, 0.0))


def lazy(x, chunks=CHUNKS):
    return da.from_array(x, chunks)


def _refuse(*args, **options):
    raise AssertionError("something was computed")


@pytest.fixture(autouse=True)
def nothing_computes_by_itself():
    with dask.config.set(scheduler=_refuse):
        yield


def check(result, expected):
    assert isinstance(result, da.Array)
    assert (result.shape, result.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    whole, *blocks = dask.compute(result, *result.to_delayed().flat, scheduler="sync")
    for block, place in zip(blocks, np.ndindex(result.numblocks), strict=True):
        assert np.shape(block) == tuple(c[n] for c, n in zip(result.chunks, place, strict=True))
    np.testing.assert_allclose(whole, expected, rtol=1e-10, atol=1e-12)


def recurred(a, b, h=0.0):
    return np.stack([h := p * h + q for p, q in zip(a, b, strict=True)])


@pytest.mark.parametrize("axis", [0, 2, (0, 1)])
def test_reductions(axis):
    check(rf.nanmean(lazy(GAPS), axis), np.nanmean(GAPS, axis))


def test_a_variance_merges_states_and_not_sums_of_squares():
    result = rf.var(lazy(X + 1e6, FEW), 0, ddof=1, keepdims=True).compute(scheduler="sync")
    np.testing.assert_allclose(result, X.var(0, ddof=1, keepdims=True), rtol=1e-8)


def test_indices_count_through_the_whole_array_and_the_first_tie_wins():
    check(rf.argmax(lazy(X.round(), (12, 3, 5))), X.round().argmax())


@pytest.mark.parametrize("is_lazy", [(True, False), (False, True), (True, True)])
def test_a_mask_and_operands_may_be_chunked_in_another_way(is_lazy):
    x, mask = lazy(X) if is_lazy[0] else X, lazy(MASK, (7, 1, 5)) if is_lazy[1] else MASK
    scale = lazy(X[0], (3, 5)) if is_lazy[1] else X[0]
    result = rf.sum(x, 0, where=mask, post=lambda y, s: y * s + 2.5, operands=[scale])
    check(result, X.sum(0, where=MASK) * X[0] + 2.5)


def test_a_monoid_keeps_its_order_along_several_chunked_axes():
    a = 1 + X / 50
    _, offset = rf.reduce((lazy(a), lazy(X)), AFFINE, (0, 1))
    check(offset, recurred(a.reshape(-1, 5), X.reshape(-1, 5))[-1])


def test_scans():
    sums = X.cumsum(0)
    check(rf.cumulative_sum(lazy(X), 0), sums)
    check(rf.cumulative_sum(lazy(X), 0, include_initial=True), np.insert(sums, 0, 0, 0))
    check(rf.cumulative_sum(lazy(X, FEW), 0, reverse=True, exclusive=True), sums[-1] - sums)


@pytest.mark.parametrize("length", [2, 4, 5, 17, 23])
def test_every_chunk_gets_the_carry_of_all_before_it(length):
    check(rf.cumulative_sum(lazy(X[:length], (1, 6, 5)), 0), X[:length].cumsum(0))


def test_a_recurrence_starts_once():
    a = np.cos(X)
    result = rf.linear_recurrence(a, lazy(X, FEW), 0, initial=lazy(X[0], (6, 5)), reverse=True)
    check(result, recurred(a[::-1], X[::-1], X[0])[::-1])


def test_softmax_keeps_its_chunks():
    result = rf.softmax(lazy(X, FEW), 0)
    assert result.chunks == FEW
    check(result, np.exp(X) / np.exp(X).sum(0))


@pytest.mark.parametrize(
    "call",
    [
        rf.sum,
        rf.cumulative_sum,
        rf.softmax,
        lambda x: rf.sum(x, rf.Groups(np.arange(1000) % 3)),
        lambda x: rf.sum(x, rf.Segments([0, 7, 1000])),
        lambda x: rf.sum(x, rf.Window(3)),
    ],
)
def test_tasks_grow_linearly_and_each_reads_few_others(call):
    graph = dict(call(da.ones(1000, chunks=2)).dask)
    own = [task for key, task in graph.items() if key[0].startswith("rowfold")]
    assert 500 <= len(own) <= 1300
    assert max(len(task.dependencies) for task in own) <= 6


@pytest.mark.parametrize("size", [1, 3, 9, 40])
def test_windows_reach_over_any_number_of_chunks(size):
    least = min(size, 2)
    windows = [X[max(n - size + 1, 0) : n + 1] for n in range(len(X))]
    expected = [w.mean(0) + (0 if len(w) >= least else np.nan) for w in windows]
    result = rf.mean(lazy(X, (TIMES, 6, 5)), rf.Window(size, min_count=least))
    assert max(result.chunks[0]) <= size + max(TIMES)
    check(result, np.stack(expected))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_groups(is_lazy):
    labels = np.arange(23) % 5 - 1
    groups = rf.Groups(lazy(labels, 6) if is_lazy else labels, 5)
    expected = [X[labels == n].mean(0) for n in range(4)] + [X[0] * np.nan]
    check(rf.mean(lazy(X), groups), np.stack(expected))


def test_a_monoid_by_group_keeps_its_order():
    last, labels = rf.Monoid(lambda a, b: rf.math.where(b == b, b, a), np.nan), np.arange(7) % 2
    check(rf.reduce(da.arange(7.0, chunks=3), last, rf.Groups(labels)), np.array([6.0, 5]))


def test_segments():
    offsets = [0, 0, 1, 2, 4, 4, 5, 6, 7, 19, 23, 23]
    parts = [X[a:b] for a, b in pairwise(offsets)]
    means = [part.mean(0) if len(part) else X[0] * np.nan for part in parts]
    check(rf.mean(lazy(X, (TIMES, 6, 5)), rf.Segments(offsets)), np.stack(means))
    best = [
        part.argmax(0) + start if len(part) else np.full((6, 5), -1)
        for part, start in zip(parts, offsets, strict=False)
    ]
    check(rf.argmax(lazy(X, (TIMES, 6, 5)), rf.Segments(offsets)), np.stack(best))
    sums = rf.cumulative_sum(lazy(X, (TIMES, 6, 5)), rf.Segments(offsets))
    assert sums.chunks[0] == (4, 15, 4)
    check(sums, np.concatenate([part.cumsum(0) for part in parts]))


def test_a_norm_rechunks_its_own_axis_and_the_others_make_room():
    x, weight = lazy(X, (12, 6, 1)), X[0, 0]
    with dask.config.set({"array.chunk-size": "1kB"}):
        result = rf.rms_norm(x, lazy(weight, 2), eps=0.0)
    assert result.chunks[2] == (5,) and np.prod(result.chunksize) * 8 <= 1000
    check(result, X / np.sqrt((X * X).mean(-1, keepdims=True)) * weight)


def test_lazy_ids_look_up_a_table():
    ids = np.array([3, 0, 5, 5, 1])
    check(rf.get_rows(X[0], lazy(ids, 2)), X[0][ids])
    with pytest.raises(IndexError, match="got 9"):
        rf.get_rows(X[0], lazy(ids + 4, 5)).compute(scheduler="sync")


def _standardized(x, weight, axis):
    centered = x - x.mean(axis, keepdims=True)
    return (centered * weight).transpose(1, 0, 2)[..., 1:], centered.max(axis), weight * 2


@pytest.mark.parametrize("axis", [2, 0])
def test_fused_functions(axis):
    fused, weight = rf.fuse(_standardized), X[:, :1]
    *results, doubled = fused(lazy(X), weight, axis)
    for result, expected in zip(results, _standardized(X, weight, axis), strict=False):
        check(result, expected)
    assert type(doubled) is np.ndarray
    assert results[0].name.startswith("rowfold_fused") == (axis == 2)
    assert fused.explain(lazy(X), weight, axis).startswith("kernel" if axis == 2 else "not fused")


def test_a_fused_function_reshapes_and_captures_chunked_arrays():
    captured = lazy(X[:, 0, 0], 5)

    def body(x):
        return x.reshape(23, -1) * captured[:, None], (x[:, 0, 0, None] + x[:, 0, 0])[2:]

    for _ in range(2):
        first, second = rf.fuse(body)(lazy(X, (TIMES, 6, 5)))
        check(first, X.reshape(23, -1) * captured.compute(scheduler="sync")[:, None])
        check(second, (X[:, 0, 0, None] + X[:, 0, 0])[2:])
        captured = captured + 1
    check(rf.fuse(lambda x: x.reshape(23, 30) + 1)(lazy(X, (TIMES, 6, 5))), X.reshape(23, 30) + 1)


def _captures(value):
    x, monoid = lazy(X, FEW), rf.Monoid(lambda a, b: a + b + value * a * b, 0.0)
    return [
        rf.sum(x, 0, post=lambda y: y * value),
        rf.reduce(x, monoid, 0),
        rf.fuse(lambda x: x * value)(x),
        rf.sum(x, 0, where=value < X),
        rf.var(x, 0, ddof=value),
    ]


def test_names_follow_from_all_that_a_call_captures():
    first, again, other = ([y.name for y in _captures(value)] for value in (0.5, 0.5, 0.25))
    assert first == again and len({*first, *other}) == 10


def test_a_call_is_fixed_when_it_is_made():
    factor, mask = [2.0], MASK.copy()
    result = rf.sum(lazy(X), 0, where=mask, post=lambda y, s: y * s + factor[0], operands=[X[0]])
    factor[0], mask[...] = 3.0, False
    check(pickle.loads(pickle.dumps(result)), X.sum(0, where=MASK) * X[0] + 2)


def test_xarray_stays_lazy():
    xr = pytest.importorskip("xarray")
    cube = xr.DataArray(lazy(GAPS), dims=["time", "lat", "lon"])
    check(cube.reduce(rf.nanmean, "time").data, np.nanmean(GAPS, 0))
    check(rf.nanmean(cube, 0), np.nanmean(GAPS, 0))
    check(rf.fuse(lambda x, y: x * rf.nanmean(y, 0))(X, cube), X * np.nanmean(GAPS, 0))
    mask = xr.DataArray(lazy(MASK, 7))
    assert isinstance(rf.sum(X, 0, where=mask), da.Array)
    assert isinstance(rf.reduce((cube, cube), AFFINE, 0)[0], da.Array)
    assert isinstance(rf.sum(X, rf.Groups(xr.DataArray(da.arange(23)), 23)), da.Array)
    assert isinstance(rf.get_rows(X[0], xr.DataArray(da.arange(3))), da.Array)
    with pytest.raises(TypeError, match="lazy DataArray in a fused"):
        rf.fuse(lambda x, y: rf.sum(y * x, 0))(X, cube)


ROWS, IDS = lazy(X[0], 2), da.arange(6, chunks=2)
REFUSED = {
    "unknown chunk sizes": (lambda: rf.sum(IDS[IDS > 2]), "compute_chunk_sizes"),
    "the same, fused": (lambda: rf.fuse(lambda x: x + 1)(IDS[IDS > 2]), "compute_chunk_sizes"),
    "the same, in a mask": (lambda: rf.sum(X, where=IDS[IDS > 0]), "compute_chunk_sizes"),
    "out": (lambda: rf.sum(ROWS, 0, out=np.empty(5)), "out: given with a Dask"),
    "lazy out": (lambda: rf.sum(X[0], 1, out=IDS), "out: given with a Dask"),
    "a list of arrays": (lambda: rf.sum([ROWS, ROWS]), "da.stack"),
    "a delayed value": (lambda: rf.sum(dask.delayed(X)), "lazy Delayed"),
    "masked chunks": (lambda: rf.sum(da.ma.masked_less(ROWS, 0)), "masked"),
    "eps": (lambda: rf.rms_norm(X, eps=IDS[0]), "eps: got a lazy"),
    "axis": (lambda: rf.sum(ROWS, IDS[0]), "axis: got a lazy"),
    "axis of a plain call": (lambda: rf.sum(X, IDS[0]), "lazy"),
    "a window's size": (lambda: rf.Window(IDS[1]), "size: got a lazy"),
    "an ignored id": (lambda: rf.cross_entropy(X[0], [0] * 6, ignore_index=IDS[0]), "lazy"),
    "no count": (lambda: rf.Groups(IDS), "count: got None"),
    "lazy offsets": (lambda: rf.sum(X[0, :5], rf.Segments(IDS)), "offsets: got a Dask"),
    "bad offsets": (lambda: rf.sum(ROWS, rf.Segments([0, 5])), "expected 0 to the axis's length"),
    "bad labels": (lambda: rf.sum(ROWS, rf.Groups(np.arange(6), 5)), "got 5 at index 5"),
    "a mask's shape": (lambda: rf.sum(ROWS, where=IDS), "where"),
    "a table's rows": (lambda: rf.get_rows(ROWS, [0]), "rows in several chunks"),
    "bags": (lambda: rf.embedding_bag(X[0], [0], [0], weights=ROWS[0, :1]), "not take Dask"),
    "losses": (lambda: rf.cross_entropy(X[0], IDS), "not take Dask"),
    "gradients": (lambda: rf.rms_norm_backward(ROWS, ROWS), "not take Dask"),
    "quantizing": (lambda: rf.quantize(da.ones((2, 32)), "Q8_0"), "not take Dask"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_served_raises_and_computes_nothing(case):
    call, message = REFUSED[case]
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


def test_plain_calls_import_no_dask_and_tasks_start_no_threads():
    script = """
import sys, threading, numpy as np, rowfold as rf
rf.sum([1.0])
assert "dask" not in sys.modules
import dask.array as da
rf.set_num_threads(2)
x = np.ones(1 << 21)
def has_pool():
    return any(thread.name == "rowfold" for thread in threading.enumerate())
assert rf.sum(da.from_array(x, 1 << 20)).compute() == x.size and not has_pool()
assert rf.sum(x) == x.size and has_pool()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_workers_in_other_processes_give_the_same_bits_and_names():
    distributed = pytest.importorskip("distributed")
    results = [*_captures(0.5)[:3], rf.cumulative_sum(lazy(X), 0)]
    expected = dask.compute(*results, scheduler="threads")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):  # fmt: skip
        for got, wanted in zip(client.gather(client.compute(results)), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)

        def name():
            return rf.sum(da.ones(9, chunks=2), post=lambda y: y * 0.5).name

        assert {*client.run(name).values()} == {name()}
