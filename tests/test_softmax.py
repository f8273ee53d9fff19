import numpy as np
import pytest
import torch
from devices import BF16, FLOAT8, FLOATS, assert_close, draw, host, scrambled, to_torch, wide

import rowfold as rf

inf, nan = np.inf, np.nan


def log_shares(x, axis=-1, where=True):
    with np.errstate(all="ignore"):
        x = np.where(where, wide(x), -inf)
        x = x - x.max(axis, keepdims=True, initial=-inf)
        return np.where(where, x - np.log(np.exp(x).sum(axis, keepdims=True)), -inf)


@rf.fuse
def both(x, axis=-1, where=None):
    return rf.softmax(x, axis, where=where), rf.log_softmax(x, axis, where=where)


def check(device, x, axis=-1, where=None):
    expected = log_shares(x, axis, True if where is None else where != 0)
    dtype = np.float64 if x.dtype.kind in "biu" else x.dtype
    shares, logarithms = both(device(x), axis, device(where))
    assert_close(shares, np.exp(expected), dtype, ulps=8)
    assert_close(logarithms, expected, dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, *FLOAT8, np.dtype("i1"), np.dtype(bool)], ids=str)
def test_every_type(device, random, dtype):
    check(device, draw(random, (9, 37), dtype))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 5), 0), ((4, 3, 9), (0, 2)), ((3, 5), None), ((2, 20_001), 1), ((3, 0), 1), ((0, 3), 1)],
)
def test_any_axes_and_strides_at_a_large_offset(device, random, shape, axis):
    check(device, scrambled(random, draw(random, shape) * 3 + 1e6), axis)


ROWS = np.float32(
    [
        [1e30, 1e30, -1e30],
        [3e38, -3e38, 3e38],
        [-3e38, -3e38, -3e38],
        [-inf, 0, -100],
        [-inf, -inf, -inf],
        [inf, 0, 1],
        [0, 1, nan],
        [-inf, -inf, nan],
    ]
)


def test_extreme_rows_follow_torch(device):
    for ours, theirs in [(rf.softmax, torch.softmax), (rf.log_softmax, torch.log_softmax)]:
        expected = theirs(torch.tensor(ROWS), -1).numpy()
        np.testing.assert_allclose(host(ours(device(ROWS))), expected, 1e-6, 1e-44)


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_what_a_mask_leaves_out_has_no_share(device, dtype):
    mask = np.array([[0, 0, 0], [1, 0, 0], [0, 2, 1 << 40], [1, 1, 0]], dtype)
    check(device, np.repeat(ROWS[3:, None], len(mask), 1), where=mask)


@pytest.mark.parametrize("shape", [(9, 37), (2, 300_001)])
def test_in_place_with_post(device, random, shape):
    x = draw(random, shape)
    out = device(x.copy())
    assert rf.softmax(out, [1], out=out, post=lambda y, old: y * old, operands=(out,)) is out
    assert_close(out, np.exp(log_shares(x)) * x, ulps=8)


def test_bad_arguments():
    with pytest.raises(TypeError, match="real numbers"):
        rf.softmax([1j])
    with pytest.raises(TypeError, match="mask != 0"):
        rf.softmax([1.0], where=[-inf])
    with pytest.raises(np.exceptions.AxisError):
        rf.log_softmax([1.0], 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", BF16), ("log_softmax", np.float16), ("softmax", np.float32)]
)
def test_the_gradient_is_rounded_once_and_ignores_what_is_masked(device, random, name, dtype):
    x, grad = (draw(random, (9, 70)) * 3 + offset for offset in (50, 0))
    mask = random.random(x.shape) < 0.7
    mask[0], x[1, :5], grad[1, :5] = False, -inf, 0
    x, grad = (np.where(mask, values, nan).astype(dtype) for values in (x, grad))
    leaf, *others = (to_torch(each, device.torch_device) for each in (x, mask, grad))
    getattr(rf, name)(leaf.requires_grad_(), where=others[0]).backward(others[1])
    shares, grad = np.exp(log_shares(x, where=mask)), np.where(mask, wide(grad), 0)
    terms = grad * shares if name == "softmax" else grad
    assert_close(leaf.grad, terms - shares * terms.sum(1, keepdims=True), dtype, ulps=16)


def test_the_operands_of_integer_input_get_gradients():
    scale = torch.ones(2, dtype=torch.float64, requires_grad=True)
    y = rf.softmax([0, 1], post=lambda y, s: y * s, operands=(scale,))
    y.sum().backward()
    assert_close(y, np.exp(log_shares([0, 1])), np.float64)
    assert_close(scale.grad, host(y))
