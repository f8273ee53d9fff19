"""Rows too long for one block, long columns and channels-last groups, which run in panels."""

import numpy as np
import pytest
import torch
from devices import BF16, assert_close, assert_same_bits, draw, host, wide
from test_scaling import count_kernels, empty, jobs  # noqa: F401

import rowfold as rf
from rowfold.cpu.backend import CpuBackend
from rowfold.planning import panels
from rowfold.planning.views import View, dense_strides
from rowfold.runtime import calls

ON_GPU = pytest.mark.parametrize("jobs", ["gpu"], indirect=True)


@pytest.fixture
def device(device, monkeypatch):
    """Here small arrays run in batches or panels too, with a lag of few tickets."""
    calls.forget_plans()
    if not device.is_gpu:
        monkeypatch.setattr(panels, "_FEWEST_BATCHES", 1)
        monkeypatch.setattr(CpuBackend, "batch_bytes", 20_000)
        monkeypatch.setattr(CpuBackend, "longest_fused_row", 0)
        yield device
        calls.forget_plans()
        return
    from rowfold.gpu.backend import GpuBackend
    from rowfold.gpu.tuning import panels as tuning

    planned, plan = [], GpuBackend.in_panels
    limits = tuning.LIMITS._replace(least_bytes=1, strip_bytes=1 << 15, least_length=16)
    monkeypatch.setattr(tuning, "SLACK_BYTES", 1 << 14)
    monkeypatch.setattr(GpuBackend, "panel_limits", limits)
    monkeypatch.setattr(GpuBackend, "longest_fused_row", 0)
    monkeypatch.setattr(GpuBackend, "longest_fused_column", staticmethod(lambda size: 0))
    monkeypatch.setattr(GpuBackend, "in_panels", lambda _, *a: planned.append(plan(*a)))
    yield device
    calls.forget_plans()
    assert planned


def standardized(x, axes, eps=1e-5):
    x = wide(x)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def softmax(x, axis):
    terms = np.exp(wide(x) - wide(x).max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def group_norm(x, groups, weight, bias):
    y = standardized(x.reshape(len(x), groups, -1), 2).reshape(x.shape)
    return y * wide(weight)[:, None] + wide(bias)[:, None]


@pytest.mark.parametrize(("width", "dtype"), [(4101, np.float32), (9000, BF16), (2200, float)])
def test_long_rows_in_place(device, random, width, dtype):
    x = draw(random, (2, width), dtype) + np.array([[0], [5]], dtype)
    weight, given = draw(random, width, dtype), device(x.copy())
    rf.layer_norm(given, device(weight), out=given)
    assert_close(given, standardized(x, 1) * wide(weight), dtype)


def test_masked_softmax_of_rows_with_gaps(device, random):
    x, mask = draw(random, (2, 3, 4500))[:, :2, :4400], random.random((2, 1, 4400)) < 0.7
    x[0, 0] += 1e4
    x[1, 1, :4100] = -np.inf
    got = rf.softmax(device(x), -1, where=device(mask))
    assert_close(got, softmax(np.where(mask, x, -np.inf), -1), np.float32)


def test_a_row_has_the_same_bits_in_any_batch(device, random):
    @rf.fuse
    def weighted(weight, x):
        return rf.rms_norm(weight * x)

    x, weight = draw(random, (2, 4400), np.float16), device(draw(random, 4400))
    assert_same_bits(weighted(weight, device(x[1:])), weighted(weight, device(x))[1:])


def test_several_phases_and_results(device, random):
    def quantized(x):
        y = rf.rms_norm(x, eps=1e-6)
        top = rf.max(abs(y), -1, keepdims=True)
        return y / top, top

    x = draw(random, (3, 4200))
    y = wide(x) / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-6)
    top = np.abs(y).max(1, keepdims=True)
    for got, expected in zip(rf.fuse(quantized)(device(x)), (y / top, top), strict=True):
        assert_close(got, expected, np.float32)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "channels_last"),
    [
        ((1, 6, 1500), 2, np.float32, False),
        ((2, 80, 70), 8, BF16, True),
        ((1, 33, 150), 11, np.float32, True),
        ((1, 64, 140), 16, np.float32, True),
    ],
)
def test_group_norms(device, random, shape, groups, dtype, channels_last):
    x, (weight, bias) = draw(random, shape, dtype), draw(random, (2, shape[1]))
    laid = x.transpose(0, 2, 1).copy().transpose(0, 2, 1) if channels_last else x
    got = rf.group_norm(device(laid), groups, device(weight), device(bias))
    assert_close(got, group_norm(x, groups, weight, bias), dtype)


def test_columns_with_a_narrower_last_strip(device, random):
    x = draw(random, (140, 96))[:, :70]
    assert_close(rf.softmax(device(x), 0), softmax(x, 0), np.float32)


def test_rows_in_separate_runs(device, random):
    x = draw(random, (9, 2, 132))
    assert_close(rf.layer_norm(device(x), axis=(0, 2)), standardized(x, (0, 2)), np.float32)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 2, 500), (2,)), ((2, 40, 96), (1,)), ((2, 40, 48, 6), (1, 3)), ((40, 7, 64), (0,))],
)
def test_panels_hold_every_element_once(shape, axes):
    view = View(0, np.dtype(np.float32), shape, dense_strides(shape))
    limits = panels.PanelLimits(1, 1 << 20, strip_bytes=1 << 13, least_width=128, least_length=16)

    def offsets(view):
        return np.tensordot(view.strides, np.indices(view.shape), 1).ravel()

    found = [
        np.add.outer(offsets(part.starts[0]), offsets(part.views[0])) + part.views[0].offset
        for part in panels.cut_into_panels(view, [view], axes, limits, False)
    ]
    assert sorted(np.concatenate(found, None)) == list(range(view.size))


@pytest.mark.parametrize(("most", "count"), [(1200, 6), (2400, 3), (400, 15), (399, 1), (0, 1)])
def test_batches_are_whole_rows(monkeypatch, most, count):
    monkeypatch.setattr(panels, "_FEWEST_BATCHES", 1)
    view = View(0, np.dtype(np.float32), (3, 5, 100), dense_strides((3, 5, 100)))
    batches = [batch for (batch,) in panels.cut_into_batches(view, [view], (2,), most)]
    assert len(batches) == count
    assert [n for batch in batches for n in range(*batch.reach)] == list(range(view.size))


def channels_last(*shape):
    return empty(*shape).permute(0, 3, 1, 2)


@ON_GPU
@pytest.mark.parametrize(
    "call",
    [
        lambda n: rf.softmax(empty(n % 5 + 1, 140_000 + n * 997), 1),
        lambda n: rf.group_norm(empty(2, 64, 20_000 + n * 331), 8, *[empty(64)] * 2),
        lambda n: rf.group_norm(channels_last(n % 5 + 1, 32 + n, 24, 320), 32, *[empty(320)] * 2),
    ],
)
def test_many_lengths_take_one_launch_of_few_kernels(jobs, call):  # noqa: F811
    for n in range(100):
        call(n)
    assert {len(job.steps) for job in jobs} == {2}  # the first clears the counters
    assert count_kernels(jobs) <= 16


@ON_GPU
@pytest.mark.parametrize(
    ("shape", "axis", "share"),
    [((64, 1 << 18), 1, 0.01), ((4096, 4096), 0, 0.05), ((8, 4096, 32, 10), (1, 3), 0.03)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scratch_is_a_small_share(jobs, shape, axis, share, dtype):  # noqa: F811
    x = torch.empty(shape, dtype=dtype)
    rf.layer_norm(x, axis=axis)
    assert jobs[0].scratch_bytes < share * x.nbytes


@pytest.mark.parametrize(
    ("shape", "axis"), [((100, 300_008), 1), ((3000, 5000), 0), ((24, 4000, 32, 10), (1, 3))]
)
def test_bits_repeat_in_place_and_in_graphs(cuda, shape, axis):
    """Each run has other data than the last, so that a stale state would show."""
    first = torch.randn(shape, device="cuda")
    inputs = first, first.flip(0) * 3 + 1
    expected = [rf.layer_norm(x, axis=axis) for x in inputs]
    assert_close(expected[0], standardized(host(first), axis), np.float32)
    x, graph = first.clone(), torch.cuda.CUDAGraph()
    rf.layer_norm(x, axis=axis, out=x)
    with torch.cuda.graph(graph):
        rf.layer_norm(x, axis=axis, out=x)
    for n in range(200):
        x.copy_(inputs[n % 2])
        graph.replay()
        assert torch.equal(x, expected[n % 2])
