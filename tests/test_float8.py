import ml_dtypes
import numpy as np
import pytest
import torch
from devices import FLOAT8, assert_same_bits, host, scrambled, to_torch, wide

import rowfold as rf
from rowfold.runtime.torch_arrays import as_tensor

pytestmark = [
    pytest.mark.parametrize("dtype", FLOAT8, ids=str),
    pytest.mark.filterwarnings("ignore:invalid value"),
]


def every(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def nearest(x, dtype):
    """By search, since ml_dtypes neither saturates nor promises to round a float64 only once."""
    x, sizes = wide(x), wide(every(dtype)[:128])
    sizes = sizes[np.isfinite(sizes)]
    ties = (sizes[1:] + sizes[:-1]) / 2
    low, high = (np.searchsorted(ties, abs(x), side) for side in ("left", "right"))
    size = sizes[np.where(low % 2, high, low)]
    return np.where(np.isnan(x), np.nan, np.copysign(size, x)).astype(dtype)


def assert_same_numbers(got, expected):
    got, numbers = host(got), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(got), ~numbers)
    assert_same_bits(got[numbers], expected[numbers])


def boundaries(dtype, source):
    values = np.unique(wide(every(dtype)))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.5, 1, 2])
    info = np.finfo(source)
    extremes = np.array([*beyond, 0, info.smallest_subnormal, info.max, np.inf, np.nan])
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, extremes, -extremes]).astype(source)
    with np.errstate(over="ignore"):
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


@pytest.mark.parametrize("target", [np.float32, np.float64])
def test_every_code_decodes(device, dtype, target):
    got = rf.dequantize(device(every(dtype)), out_dtype=target)
    assert_same_numbers(got, every(dtype).astype(np.float32).astype(target))


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_stores_round_once_and_saturate(device, dtype, source):
    x = boundaries(dtype, source)
    got = host(rf.dequantize(device(x), out_dtype=dtype))
    assert_same_numbers(got, nearest(x, dtype))
    if source == np.float32:
        inside = abs(x) <= float(ml_dtypes.finfo(dtype).max)
        assert_same_bits(got[inside], x[inside].astype(dtype))


@pytest.mark.parametrize("source", [np.int8, np.int32, np.uint64, bool])
def test_stores_of_integers(device, dtype, source):
    x = np.array([*range(-130, 500), 53247, 53248, 53249, 61440, 2**31 - 1]).astype(source)
    assert_same_bits(rf.dequantize(device(x), out_dtype=dtype), nearest(x, dtype))


def test_one_type_to_the_other(device, dtype):
    (other,) = set(FLOAT8) - {dtype}
    got = rf.dequantize(device(every(dtype)), out_dtype=other)
    assert_same_numbers(got, nearest(every(dtype), other))


def test_lookups_keep_every_code(device, dtype):
    table = every(dtype).reshape(8, 32)
    assert_same_bits(rf.get_rows(device(table), device([7, 0, 3])), table[[7, 0, 3]])


def test_bags(device, dtype):
    table, ids = np.arange(96).reshape(3, 32).astype(dtype), np.array([[0, 2], [1, 1]])
    got = rf.embedding_bag(device(table), device(ids), mode="sum")
    assert_same_bits(got, nearest(wide(table)[ids].sum(1), dtype))


def test_elements_are_cast_before_they_are_added(device, dtype):
    x = np.float32([1.06, 1.06, 1e9, -np.inf])
    assert float(rf.sum(device(x), dtype=dtype, out_dtype=np.float32)) == 2


def layer_norm(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


EXACT = {"sum": np.sum, "max": np.max, "cumulative_sum": np.cumsum}
INEXACT = {"mean": np.mean, "std": np.std, "layer_norm": layer_norm}


@pytest.mark.parametrize("name", EXACT | INEXACT)
def test_functions_compute_in_float32(device, random, dtype, name):
    axis = FLOAT8.index(dtype)  # the two types share their kernels' structure
    x = random.integers(-8, 9, (19, 48)).astype(dtype)
    got = host(getattr(rf, name)(device(x), axis=axis))
    expected = (EXACT | INEXACT)[name](wide(x), axis)
    assert got.dtype == dtype
    slack = 0 if name in EXACT else 1e-5
    low, high = (wide(nearest(expected + step, dtype)) for step in (-slack, slack))
    assert ((low <= wide(got)) & (wide(got) <= high)).all()


def test_any_layout(device, random, dtype):
    x = random.integers(-8, 9, (5, 7, 33)).astype(dtype)
    out = device(scrambled(random, np.zeros_like(x)))
    rf.dequantize(
        device(scrambled(random, x)), post=lambda y, s: y * s, operands=(x.max(),), out=out
    )
    assert_same_bits(out, nearest(wide(x) * 8, dtype))


def test_gradients_pass_through_a_saturating_store(device, dtype):
    x = torch.tensor([[1e6, 1.0], [2.0, 1.0]], device=device.torch_device, requires_grad=True)
    y = rf.sum(x, 1, out_dtype=dtype)
    assert_same_bits(y, nearest([1e6, 3], dtype))
    y.backward(to_torch(np.array([2, -3], dtype), device.torch_device))
    assert x.grad.tolist() == [[2, 2], [-3, -3]]


@pytest.mark.parametrize("name", ["sum", "cumulative_sum", "rms_norm"])
def test_gradients_of_8_bit_inputs(device, dtype, name):
    x = to_torch(np.array([[1, -2, 4], [3, 0.5, 2]], dtype), device.torch_device).requires_grad_()
    single = x.detach().float().requires_grad_()
    for leaf in (x, single):
        getattr(rf, name)(leaf, axis=1).float().sum().backward()
    assert_same_bits(x.grad, nearest(single.grad, dtype))


def test_numpy_tables_become_tensors(dtype):
    assert_same_bits(as_tensor(every(dtype)[::-1], "cpu"), every(dtype)[::-1])


def test_jax(dtype):
    jnp = pytest.importorskip("jax.numpy")
    got = rf.sum(jnp.array([[1, 2], [3, 4]], dtype), 1, out_dtype=getattr(jnp, dtype.name))
    assert_same_bits(got, np.array([3, 7], dtype))
