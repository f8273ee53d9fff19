import numpy as np
import pytest
import torch
from devices import BF16, DTYPES, assert_close, assert_same_bits, draw, host, scrambled, wide

import rowfold as rf

AFFINE = rf.Monoid(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), identity=(1, 0))


def accumulated(ufunc, x, axis, identity, reverse=False, exclusive=False, include_initial=False):
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    with np.errstate(all="ignore"):
        results = ufunc.accumulate(x, 0)
    results = np.concatenate([np.full((1, *x.shape[1:]), identity, results.dtype), results])
    results = results[:-1] if exclusive else results if include_initial else results[1:]
    return np.moveaxis(results[:: -1 if reverse else 1], 0, axis)


def looped(a, b, axis, initial=0, reset=False, reverse=False):
    a, b, reset = (np.moveaxis(v, axis, 0) for v in np.broadcast_arrays(a, b, reset))
    h, result = initial, np.empty_like(b)
    with np.errstate(all="ignore"):
        for t in range(len(b))[:: -1 if reverse else 1]:
            h = result[t] = np.where(reset[t], b[t], a[t] * h + b[t])
    return np.moveaxis(result, 0, axis)


MANNERS = [{}, {"reverse": True}, {"exclusive": True}, {"reverse": True, "exclusive": True}]
MANNERS += [{"include_initial": True}, {"include_initial": True, "reverse": True}]
REGIMES = {
    "rows": ((9, 1000), 1),
    "odd rows": ((7, 4099), 1),
    "rows of three": ((301, 3), 1),
    "rows of eight": ((4101, 8), 1),
    "rows of eleven": ((301, 11), 1),
    "one long row": ((70_001,), 0),
    "long rows": ((2, 69_632), 1),
    "columns": ((300, 72), 0),
    "wide columns": ((6, 2101), 0),
    "long columns": ((5003, 20), 0),
    "two columns": ((40_001, 2), 0),
    "five columns": ((2, 15_000, 5), 1),
}


@pytest.mark.parametrize("manner", [MANNERS[0], MANNERS[3]], ids=["plain", "reverse exclusive"])
@pytest.mark.parametrize("regime", REGIMES)
def test_every_regime(device, random, regime, manner):
    shape, axis = REGIMES[regime]
    x = random.integers(-50, 50, shape).astype(np.float32)  # sums are exact, so any slip shows
    assert_close(
        rf.cumulative_sum(device(x), axis, **manner),
        accumulated(np.add, x, axis, 0, **manner),
        ulps=0,
    )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("regime", REGIMES)
def test_operand_order_is_kept(device, random, regime, reverse):
    shape, axis = REGIMES[regime]
    a, b = (np.moveaxis(draw(random, shape, np.uint32) | np.uint32(1), axis, 0) for _ in range(2))
    if reverse:  # each element is weighted by the slopes of all after it
        later = accumulated(np.multiply, a.astype(np.uint64), 0, 1, reverse=True, exclusive=True)
        expected = accumulated(np.add, later * b, 0, 0, reverse=True).astype(np.uint32)
    else:
        expected = looped(a, b, 0, np.uint32(0))
    members = tuple(device(np.moveaxis(v, 0, axis)) for v in (a, b))
    assert_close(
        rf.scan(members, AFFINE, axis, reverse=reverse)[1],
        np.moveaxis(expected, 0, axis),
        np.uint32,
    )


def test_lengths_around_every_boundary(device, random):
    edges = [2**n for n in range(1, device.size(22, 14))] + [3 * 2**15]
    lengths = sorted({edge + step for edge in edges for step in (-1, 0, 1)})
    for length in lengths[:: device.size(1, 4)][: device.size(None, 9)]:
        x = draw(random, length, np.int64)
        assert_close(rf.cumulative_sum(device(x)), np.cumsum(x))
        pairs = draw(random, (min(length, 70_000), 12), np.int64)[: device.size(None, 1100)]
        assert_close(rf.cumulative_sum(device(pairs), 0), np.cumsum(pairs, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_and_stride(device, random, dtype):
    x = scrambled(random, draw(random, (3, 18, 21), dtype))
    axis, manner = int(random.integers(3)), MANNERS[DTYPES.index(dtype) % len(MANNERS)]
    expected = accumulated(np.add, x if dtype.kind in "biu" else wide(x), axis, 0, **manner)
    kept = expected.dtype if dtype.kind in "biu" else dtype
    assert_close(rf.cumulative_sum(device(x), axis, **manner), expected, kept)


@pytest.mark.parametrize("name", [name for name in dir(rf.ops) if not name.startswith("_")])
def test_builtin_operators(device, random, name):
    x = draw(random, (2, 37), np.int16 if name.startswith("bit") else np.float32)
    x[1, 20] = 0 if "logical" in name or "bit" in name else np.nan
    x[0, :3] = 0 if name == "logical_or" else np.abs(x[0, :3])
    x[:, 0] = np.abs(x[:, 0])
    ufunc = getattr(np, name)
    identity = {"minimum": np.inf, "maximum": -np.inf}.get(name, ufunc.identity)
    expected = accumulated(
        ufunc, x if name.startswith("bit") else wide(x), 1, identity, exclusive=True
    )
    assert_close(rf.scan(device(x), getattr(rf.ops, name), 1, exclusive=True), expected, ulps=8)


@pytest.mark.parametrize("regime", ["odd rows", "rows of three", "long columns"])
@pytest.mark.parametrize("name", ["max", "min"])
def test_indices_follow_torch(device, random, name, regime):
    shape, axis = REGIMES[regime]
    x = random.integers(200, size=shape).astype(np.float32)
    x[random.random(shape) < 3e-4] = np.nan
    reverse = name == "min"
    flip = (lambda v: np.flip(v, axis).copy()) if reverse else np.asarray
    values, indices = (
        flip(v.numpy()) for v in getattr(torch, f"cum{name}")(torch.from_numpy(flip(x)), axis)
    )
    got = getattr(rf, f"cumulative_{name}")(device(x), axis, return_indices=True, reverse=reverse)
    assert_close(got[0], values, np.float32)
    assert_close(got[1], shape[axis] - 1 - indices if reverse else indices, np.int64)


@pytest.mark.parametrize("repeats", [1, 9000])
def test_hard_cases(device, repeats):
    def row(*values):
        return device.floats(np.repeat(values, repeats))

    ends = slice(repeats - 1, None, repeats)
    got = host(rf.cumulative_logsumexp(row(-np.inf, -np.inf, 0, 0)))[ends]
    assert_close(got, np.array([-np.inf, -np.inf, 0, 0.6931472]) + np.log(repeats))
    assert_close(host(rf.cumulative_logsumexp(row(-5, 1e30)))[repeats - 1], np.log(repeats) - 5)
    assert host(rf.cumulative_sum(row(1e9, 1, 1), reverse=True))[-2:].tolist() == [2, 1]
    x = device.floats([1, 2, 3, 4])
    rf.cumulative_sum(x[:3], out=x[1:])
    assert host(x).tolist() == [1, 1, 3, 6]


def test_long_scans_do_not_stall(device):
    assert float(rf.cumulative_sum(device(np.ones(5000, np.float16)))[-1]) == 5000
    assert float(rf.cumulative_sum(device(np.ones(1024, BF16)))[-1]) == 1024
    if device.name != "interpreter":
        for shape in ((20_000_000,), (20_000_000, 2), (17_000_000, 9)):
            ones = device(np.ones(shape[1:], np.float32))
            ones = (
                torch.broadcast_to(ones, shape) if device.is_gpu else np.broadcast_to(ones, shape)
            )
            assert (host(rf.cumulative_sum(ones, 0)[-1]) == shape[0]).all()


@pytest.mark.parametrize("regime", ["long rows", "long columns", "two columns", "rows of three"])
def test_in_place(device, random, regime):
    shape, axis = REGIMES[regime]
    values = draw(random, shape, np.int64)
    x = device(values.copy())
    assert rf.cumulative_sum(x, axis, exclusive=True, out=x) is x
    assert_close(x, accumulated(np.add, values, axis, 0, exclusive=True))


def test_empty_axis(device):
    x = device(np.zeros((2, 0), np.float32))
    assert host(rf.cumulative_sum(x, 1)).shape == (2, 0)
    assert host(rf.cumulative_prod(x, 1, include_initial=True)).tolist() == [[1], [1]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, BF16], ids=str)
@pytest.mark.parametrize("axis", [1, 2])
def test_linear_recurrence(device, random, axis, dtype, reverse):
    b = draw(random, (2, 70, 45), dtype)
    a, reset = (
        (draw(random, (70, 45), dtype) * 0.6).astype(dtype),
        random.random((2, 70, 45)) < 0.05,
    )
    initial = draw(random, (2, 1), dtype)
    b[0, 10, 10] = np.nan
    got = rf.linear_recurrence(
        device(a), device(b), axis, initial=device(initial), reset=device(reset), reverse=reverse
    )
    assert_close(got, looped(wide(a), wide(b), axis, wide(initial), reset, reverse), dtype)


def test_discounted_returns(device, random):
    rewards = draw(random, device.size(100_000, 9000))
    got = rf.linear_recurrence(0.5, device(rewards), reverse=True, initial=2)
    assert_close(got, looped(0.5, wide(rewards), 0, 2, reverse=True), np.float32)


def test_growth_from_zero_does_not_become_nan(device):
    b = np.zeros(600, np.float32)
    b[-3] = 1
    assert host(rf.linear_recurrence(2.0, device(b)))[-4:].tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("shape", [(1 << 24,), (1 << 18, 64), (1 << 22, 2)])
def test_two_hundred_runs_give_the_same_bits(cuda, shape):
    a, b = torch.rand(shape, device="cuda"), torch.randn(shape, device="cuda")
    for run in (lambda: rf.cumulative_sum(b, 0), lambda: rf.linear_recurrence(a, b, 0)):
        first = run()
        assert all(torch.equal(run(), first) for _ in range(200))
    assert_close(
        rf.cumulative_sum(b, 0),
        host(b.double().cumsum(0) if len(shape) == 1 else b.double().T.cumsum(1).T),
        ulps=16,
    )


def test_scans_finish_on_a_shared_gpu(cuda):
    x, streams = torch.randn(1 << 24, device="cuda"), [torch.cuda.Stream() for _ in range(4)]
    expected, results = rf.cumulative_sum(x), []
    torch.cuda.synchronize()
    for stream in streams * 5:
        with torch.cuda.stream(stream):
            torch.ones(2048, 2048, device="cuda") @ torch.ones(2048, 2048, device="cuda")
            results.append(rf.cumulative_sum(x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_thread_count_does_not_change_bits(random):
    x, before = draw(random, (1 << 20, 3)), rf.get_num_threads()
    calls = [
        lambda: rf.cumulative_sum(x.ravel()),
        lambda: rf.cumulative_sum(x, 0),
        lambda: rf.cumulative_sum(x.reshape(-1, 48), 0),
        lambda: rf.var(x, 0),
        lambda: rf.layer_norm_backward(*[x.reshape(-1, 768)] * 2, x.ravel()[:768])[1],
    ]
    try:
        rf.set_num_threads(1)
        alone = [call() for call in calls]
        for threads in (2, 5):
            rf.set_num_threads(threads)
            for call, expected in zip(calls, alone, strict=True):
                assert_same_bits(call(), expected)
    finally:
        rf.set_num_threads(before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: rf.cumulative_sum(x, out=out), ValueError, "axis: got None"),
        (lambda x, out: rf.cumulative_sum(x, 2, out=out), np.exceptions.AxisError, "axis"),
        (lambda x, out: rf.cumulative_sum(x, (0, 1), out=out), TypeError, "one int"),
        (lambda x, out: rf.cumulative_sum(x, 0, include_initial=True, out=out), ValueError, "out"),
        (
            lambda x, out: rf.cumulative_sum(x, 0, include_initial=True, exclusive=True),
            ValueError,
            "exclusive",
        ),
        (lambda x, out: rf.scan((x, x.T), AFFINE, 0, out=(out, x)), ValueError, "one shape"),
        (lambda x, out: rf.scan((x, x), AFFINE, 0, out=(out, x.T)), ValueError, "out: got shape"),
        (lambda x, out: rf.scan((x, x), AFFINE, 0, out=out), TypeError, "tuple of 2"),
        (lambda x, out: rf.linear_recurrence(x.T, x, 0, out=out), ValueError, "a: got shape"),
        (lambda x, out: rf.linear_recurrence(x, x, 0, reset=x, out=out), TypeError, "reset"),
        (lambda x, out: rf.linear_recurrence(x, x, 0, initial=x, out=out), ValueError, "initial"),
    ],
)
def test_bad_arguments_leave_out_untouched(call, error, message):
    out = np.full((2, 3), 7.0)
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)), out)
    assert (out == 7).all()


@pytest.mark.parametrize("regime", ["odd rows", "columns"])
def test_what_a_mask_leaves_out_counts_as_the_identity(device, random, regime):
    shape, axis = REGIMES[regime]
    x, mask = draw(random, shape, np.float32), random.random(shape) < 0.7
    x[~mask] = np.nan
    given, where = device(x), device(mask)
    got = rf.cumulative_max(given, axis, where=where, reverse=True)
    assert_close(got, accumulated(np.maximum, np.where(mask, x, -np.inf), axis, 0, reverse=True))
    got = rf.linear_recurrence(0.5, given, axis, where=where, initial=3.0)
    expected = looped(np.where(mask, 0.5, 1), np.where(mask, wide(x), 0), axis, initial=3.0)
    np.testing.assert_allclose(host(got), expected, 1e-5, 1e-5)
