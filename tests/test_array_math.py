"""`rf.math` and `astype` on arrays. tests/test_formulas.py has the accuracy of each function."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import BF16, FLOAT8, FLOATS, assert_close, assert_same_bits, draw, host, wide

import rowfold as rf
from rowfold import math as m
from rowfold.numerics import user_formulas

inf, nan = np.inf, np.nan
TWO_ARGUMENTS = {
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "pow": torch.pow,
    "swish": lambda x, alpha: x * (alpha * x).sigmoid(),
}


@pytest.mark.parametrize("name", sorted({*m.__all__} - {"clip", "where"}))
def test_values_and_gradients_follow_torch(random, name):
    theirs = TWO_ARGUMENTS.get(name) or getattr(torch, name, None) or getattr(F, name)
    x = torch.tensor(random.standard_normal(20) * 3)
    x = x.abs() if name in ("log", "log1p", "sqrt", "rsqrt", "pow") else x
    args = (x.requires_grad_(), *[0.7] * (name in TWO_ARGUMENTS))
    got = getattr(m, name)(*args)
    expected = theirs(*(torch.as_tensor(arg, dtype=x.dtype) for arg in args))
    torch.testing.assert_close(got, expected)
    assert got.requires_grad == expected.requires_grad
    if got.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))


@pytest.mark.parametrize("dtype", [*FLOATS, *FLOAT8], ids=str)
def test_a_float_type_is_kept(device, random, dtype):
    x = draw(random, (5, 9), dtype)
    expected = wide(x) / (1 + np.exp(-1.7 * wide(x)))
    assert_close(m.swish(device(x), alpha=1.7), expected, dtype)


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (np.float16, np.float32, np.float32),
        (np.float16, BF16, np.float32),
        (BF16, np.int64, BF16),
        (np.int8, np.uint8, np.int16),
    ],
)
def test_mixed_types_broadcast(device, x, y, dtype):
    got = m.maximum(device([[1], [4]], x), device([0, 2, 5], y))
    assert_close(got, [[1, 2, 5], [4, 4, 5]], dtype)


def test_keywords_in_any_order():
    x, condition = np.float16([1, 2]), np.float64([0, 1e-300])
    assert_close(m.where(y=7, x=x, condition=condition), [7, 2], np.float16)
    assert_close(m.clip(x, high=None, low=1.5), [1.5, 2], np.float16)
    assert_close(m.hardsigmoid(x, beta=0), [1 / 6, 2 / 6], np.float16)
    with pytest.raises(TypeError, match="beta"):
        m.relu(x, beta=1)


def test_scalars_lists_and_plain_numbers():
    for given in (np.float32(4), np.array(4, np.float32)):
        assert repr(m.sqrt(given)) == "np.float32(2.0)"
    assert repr(m.sqrt(np.float64(4))) == "np.float64(2.0)"
    assert repr(m.sqrt(torch.tensor(4.0))) == "tensor(2.)"
    assert repr(m.sqrt([4, 9])) == "array([2., 3.])"
    plain = m.sqrt(4), m.maximum(1, 2), m.isnan(1.0), m.abs(3 + 4j), m.relu(x=-1.0, slope=2)
    assert repr(plain) == "(2.0, 2, False, 5.0, -2.0)"


def test_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.array([4, 9], jnp.bfloat16)
    assert type(m.sqrt(x)) is type(rf.astype(x, jnp.float32)) is type(x)
    assert_close(m.sqrt(x), [2, 3], BF16)


def test_an_integer_must_fit_the_type_that_it_meets():
    x = np.uint8([1, 200])
    assert_close(m.minimum(x, 199), [1, 199], np.uint8)
    for number in (-1, 256):
        with pytest.raises(ValueError, match="does not fit uint8"):
            m.minimum(x, number)


def test_a_post_that_uses_math_is_traced_once(monkeypatch):
    def run():
        return rf.sum(np.ones(3), post=lambda y: m.relu(y) + rf.math.sqrt(4))

    run()
    monkeypatch.setattr(user_formulas, "Tracer", None)
    assert run() == 5


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_astype_truncates_and_saturates(device, dtype):
    info = np.iinfo(dtype)
    got = rf.astype(device.floats([1.9, -0.9, 1e30, -1e30, inf, -inf, nan]), dtype)
    assert host(got).dtype == dtype
    assert host(got).tolist() == [1, 0, info.max, info.min, info.max, info.min, 0]


@pytest.mark.parametrize(
    ("source", "target"),
    [("i4", "u1"), ("i8", "f4"), ("f8", "f2"), ("f4", BF16), ("f2", "c8"), ("c16", bool)],
)
def test_astype_follows_numpy(device, random, source, target):
    x = draw(random, (7, 9), source).T
    x[0] = 0
    assert_same_bits(rf.astype(device(x), target), x.astype(target))


def test_astype_saturates_8_bit_floats_and_always_copies():
    x = np.float32([1e9, -inf, nan])
    assert_close(rf.astype(x, FLOAT8[0]), [448, -448, nan], FLOAT8[0])
    assert not np.shares_memory(rf.astype(x, x.dtype), x)
