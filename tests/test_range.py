"""Results that are ordinary numbers, though a careless way to them overflows or loses digits."""

import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from devices import BF16, assert_close, assert_same_bits, host, wide
from test_scans import looped

import rowfold as rf

SHAPES = {"row": lambda x: (x, 0), "columns": lambda x: (np.repeat(x[:, None], 9, 1), 0)}
SHAPES["rows"] = lambda x: (np.tile(x, (3, 1)), 1)
LAYOUTS_AND_TYPES = [
    ("rows", np.float32), ("columns", np.float32), ("row", np.float64), ("row", np.complex64)
]  # fmt: skip


def last(result, axis):
    return np.take(host(result), -1, axis).ravel()


@pytest.mark.parametrize(("layout", "dtype"), LAYOUTS_AND_TYPES)
def test_products_stay_in_range_wherever_a_loop_does(device, layout, dtype):
    top = 2.0 ** (np.finfo(dtype).maxexp - 1)
    least = float(np.finfo(dtype).smallest_subnormal)
    for values in (
        [0] + [10] * 1999,
        [1.1, 1 / 1.1] * device.size(50_000, 1000),
        [top, 1 / top] * 1000,
        [least, top, top, 1 / top, 1 / top, top, 2 / (top * least), -0.5] * 250,
    ):
        values = np.array(values, dtype)
        expected = np.cumprod(wide(values))
        x, axis = SHAPES[layout](values)
        np.testing.assert_allclose(host(rf.prod(device(x), axis)), expected[-1], rtol=5e-3)
        scanned = np.moveaxis(host(rf.cumulative_prod(device(x), axis)), axis, -1)
        np.testing.assert_allclose(scanned, np.broadcast_to(expected, scanned.shape), rtol=5e-3)


def test_products_of_special_values(device):
    inf, nan = np.inf, np.nan
    pairs = [
        [0, inf],
        [inf, -2],
        [nan, 0],
        [1e30, 1e30],
        [1e-30, -1e-30],
        [1e-20, 1e-22],
        [3e38, 1],
    ]
    x = np.ones((len(pairs), 40), np.float32)
    x[:, [3, 29]] = pairs
    with np.errstate(all="ignore"):
        expected = x.prod(1)
    np.testing.assert_array_equal(host(rf.prod(device(x), 1)), expected)
    np.testing.assert_array_equal(last(rf.cumulative_prod(device(x), 1), 1), expected)


@pytest.mark.parametrize(("layout", "dtype"), LAYOUTS_AND_TYPES)
def test_recurrences_stay_in_range_wherever_a_loop_does(device, layout, dtype):
    steps = 2 * (np.finfo(dtype).maxexp - 8)
    slopes = np.tile(np.repeat([2, 0.5], steps), 3).astype(dtype)
    slopes[-5] = 0
    start = np.zeros_like(slopes)
    start[0] = 2.0 ** (-steps // 2)
    (a, axis), (b, _) = SHAPES[layout](slopes), SHAPES[layout](start)
    got = rf.linear_recurrence(device(a), device(b), axis)
    np.testing.assert_array_equal(host(got), looped(a, b, axis))


def test_edges_of_recurrences(device):
    ones = device.floats([1, 1])
    assert host(rf.linear_recurrence(device.floats([np.inf, 1]), ones, initial=0)).tolist() == [
        1,
        2,
    ]
    assert np.isnan(host(rf.linear_recurrence(device.floats([np.nan, 1]), ones))).all()
    assert_close(rf.linear_recurrence(1, device([200, 200], np.uint8)), [200, 400], np.uint64)
    for b in (device([1, 1], np.complex64), ones):
        assert_close(rf.linear_recurrence(0.5j, b), [1, 1 + 0.5j], np.complex64)
    assert_close(rf.linear_recurrence(2, ones, initial=1j), [1 + 2j, 3 + 4j], np.complex64)


@pytest.mark.parametrize("columns", [(), (9,)])
def test_long_recurrences_and_monoids_are_as_accurate_as_sums(device, columns):
    x = device(np.full((device.size(2**24 >> 3 * len(columns), 4000), *columns), 0.1, np.float32))
    exact = len(x) * float(np.float32(0.1))
    summed, *others = (
        np.abs(last(y, 0) / exact - 1).max()
        for y in (
            rf.cumulative_sum(x, 0),
            rf.linear_recurrence(1.0, x, 0),
            rf.scan(x, rf.Monoid(operator.add, 0), 0),
        )
    )
    assert summed < 1e-5 and max(others) <= 2 * summed + 1e-6


@pytest.mark.parametrize(
    ("layout", "value", "dtype"),
    [
        ("row", 1e36, np.float32),
        ("columns", 3e38, BF16),
        ("rows", 1e308, np.float64),
        ("row", 1e36 - 3e38j, np.complex64),
    ],
    ids=str,
)
def test_means_of_huge_values(device, layout, value, dtype):
    for length in (2, 1000, device.size(100_000, 3000)):
        x, axis = SHAPES[layout](np.full(length, value, dtype))
        assert_close(rf.mean(device(x), axis), np.take(x, 0, axis), dtype, ulps=16)
    assert_close(rf.nanmean(device(x), axis), np.take(x, 0, axis), dtype, ulps=16)


def test_means_of_tiny_and_special_values_and_of_bags(device):
    x = np.float32([[1e-42] * 64, [np.inf] + [1] * 63, [np.inf, -np.inf] * 32, [3e38, -3e38] * 32])
    np.testing.assert_array_equal(
        host(rf.mean(device(x), 1)), np.float32([1e-42, np.inf, np.nan, 0])
    )
    bag = rf.embedding_bag(device.floats([[3e38]]), np.zeros((1, 300), int), mode="mean")
    assert_close(bag, [[3e38]], ulps=8)


@pytest.mark.parametrize(("base", "dtype"), [(17 * 10**17, np.int64), (2**64 - 999, np.uint64)])
def test_statistics_of_large_integers(device, random, base, dtype):
    for small in (np.array([0, 100, 200]), random.integers(900, size=(3001, 2))):
        x = device(dtype(base) + small.astype(dtype))
        assert_close(rf.var(x, 0), small.var(0), np.float64, ulps=64)
        assert_close(rf.std(x, 0, where=device(small > 0)), small.std(0, where=small > 0), ulps=64)
        assert_close(rf.mean(x, 0), base + small.mean(0), np.float64)
    assert host(rf.mean(device([2**62 + 1, -(2**62)], np.int64))) == 0.5
    assert_close(rf.var(device([2**63 - 1, -(2**63)], np.int64)), 2.0**126)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_remainders_are_exact(device, random, dtype):
    special = [0.0, -0.0, 1, -1, 3, -3, 0.1, 1e9, 1e10, -1e30, 1e-40, np.inf, -np.inf, np.nan]
    spread = random.standard_normal((2, 4000)) * 10.0 ** random.integers(-6, 12, (2, 4000))
    a, b = np.concatenate([np.reshape(np.meshgrid(special, special), (2, -1)), spread], 1).astype(
        dtype
    )
    for divide in (operator.mod, operator.floordiv):
        with np.errstate(all="ignore"):
            expected = divide(a, b)
        got = host(rf.dequantize(device(a), post=divide, operands=(device(b),)))
        np.testing.assert_array_equal(got, expected)
        assert_same_bits(got[expected == 0], expected[expected == 0])


@pytest.mark.parametrize("compare", [operator.eq, operator.lt, operator.ge])
def test_integers_compare_by_value(device, compare):
    signed, unsigned = [2**53 + 1, -1, 2**63 - 1, 5], [2**53, 2**64 - 1, 2**63, 5]
    a, b = device(signed, np.int64), device(unsigned, np.uint64)
    got = rf.dequantize(a, post=compare, operands=(b,))
    assert host(got).tolist() == list(map(compare, signed, unsigned))
    for x, values, bound in ((a, signed, 2**63), (b, unsigned, 2**64), (b, unsigned, -1)):
        got = rf.dequantize(x, post=lambda y, bound=bound: compare(bound, y))
        assert host(got).tolist() == [compare(bound, value) for value in values]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_powers_are_within_three_ulps(device, random, dtype):
    x = (np.sqrt(2) * 2.0 ** random.integers(-1, 2, 300) * random.uniform(0.99, 1.01, 300)).astype(
        dtype
    )
    y = np.round(random.uniform(-0.97, 0.97, 300) * np.finfo(dtype).maxexp / np.log2(x)).astype(
        dtype
    )
    expected = np.array([float(Fraction(a) ** int(b)) for a, b in zip(x.tolist(), y, strict=True)])
    got = host(rf.dequantize(device(x), post=rf.math.pow, operands=(device(y),)))
    assert (np.abs(got - expected) <= 3 * np.spacing(expected.astype(dtype))).all()


def test_gradients_ignore_branches_that_were_not_taken(device):
    m = rf.math
    for post, at, slopes in (
        (m.elu, [100, -200], [1, 0]),
        (lambda y: m.gelu(y, "tanh"), [1e25, -1e25], [1, 0]),
        (lambda y: m.where(y > 0, m.sqrt(y), 0), [4, -1], [0.25, 0]),
        (lambda y: y % 3, [1e9, 6], [1, 1]),
    ):
        x = torch.tensor(at, dtype=torch.float32, device=device.torch_device, requires_grad=True)
        rf.dequantize(x, post=post).sum().backward()
        assert x.grad.tolist() == slopes


def test_a_capture_that_is_not_bound_yet():
    def post(y):
        return y + 1 if ready else y * later

    ready = True
    assert rf.sum(np.ones(2), post=post) == 3
    later = ready = 0
    assert rf.sum(np.ones(2), post=post) == 0


def test_scans_of_one_number(device):
    x = device.floats(3)
    assert host(rf.cumulative_sum(x)).tolist() == np.cumulative_sum(np.float32(3)).tolist()
    assert host(rf.cumulative_prod(x, -1, include_initial=True)).tolist() == [1, 3]
    assert [host(y).tolist() for y in rf.cumulative_max(x, return_indices=True)] == [[3], [0]]
    assert host(rf.linear_recurrence(2, x, initial=1)).tolist() == [5]
    leaf = torch.tensor(3.0, device=device.torch_device, requires_grad=True)
    (rf.cumulative_prod(leaf) + rf.linear_recurrence(2, leaf)).sum().backward()
    assert leaf.grad.item() == 2


def test_a_second_try_still_has_its_input(device):
    x = device.floats([0] + [1e30] * 99)
    assert not host(rf.cumulative_prod(x, out=x)).any()
    total = device.floats([1])
    rf.mean(device.floats([[3e38] * 99]), 1, post=operator.add, operands=(total,), out=total)
    assert_close(total, [3e38], ulps=8)


@pytest.mark.parametrize("values", [[0, 0] + [10] * 50, [1e-30, 1e10, 1e30, 1e10], [2, 0, 3]])
def test_gradients_of_running_products_stay_in_range(device, values):
    x = torch.tensor(values, dtype=torch.float32, device=device.torch_device, requires_grad=True)
    exact = x.detach().double().requires_grad_()
    rf.cumulative_prod(x).sum().backward()
    exact.cumprod(0).sum().backward()
    torch.testing.assert_close(x.grad, exact.grad.float(), rtol=1e-5, atol=0)


def test_a_slope_of_zero_still_learns():
    x, slope = torch.tensor([-1.0, -2, 5]), torch.zeros(1, requires_grad=True)
    rf.dequantize(x, post=rf.math.relu, operands=(slope,)).sum().backward()
    assert slope.grad.item() == -3
    with pytest.raises(TypeError, match="operands"):
        rf.dequantize(x, post=lambda y: rf.math.relu(y, slope[0]))


def test_python_integers_keep_their_value():
    assert rf.linear_recurrence(-1, np.uint8([200, 100])).tolist() == [200, -100]
    assert rf.max(np.int64([2**63 - 1]), post=operator.lt, operands=(2**63,))
    assert rf.max(np.uint64([2**63 + 5]), post=operator.sub, operands=(2**63,)) == 5
    with pytest.raises(ValueError, match="fit"):
        rf.max(np.int64([1]), post=operator.sub, operands=(2**63,))
