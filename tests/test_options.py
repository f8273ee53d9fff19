"""Arguments that are not arrays mean the same whether or not a plan is cached."""

import numpy as np
import pytest
import torch
from devices import assert_close, host

import rowfold as rf
from rowfold.runtime import calls

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        (lambda v: rf.sum(X, v), [1, np.int64(1)], [1.0, np.float32(1), True, 1 + 0j]),
        (lambda v: rf.sum(X, v), [(0, 1), [0, np.int8(1)]], [(0, 1.0), [0.0, 1], (False, 1)]),
        (lambda v: rf.sum(X, v, post=abs), [1], [1.0]),
        (lambda v: rf.cumulative_sum(X, v), [1], [1.0]),
        (lambda v: rf.rms_norm(X, axis=v), [-1], [-1.0]),
        (lambda v: rf.group_norm(X, v), [1, True], [1.0]),
        (lambda v: rf.embedding_bag(X, [[0, 1]], padding_idx=v), [0, np.int32(0)], [0.0]),
        (lambda v: rf.var(X, correction=v), [0], ["", None, ()]),
        (lambda v: rf.std(X, ddof=v), [0], [""]),
        (lambda v: rf.rms_norm(X, X, weight_offset=v), [0], ["", []]),
    ],
)
def test_equal_values_of_other_types_are_refused(call, good, bad):
    for first in (None, *good):
        calls.forget_plans()
        if first is not None:
            assert all(np.array_equal(call(first), call(value)) for value in good)
        for value in bad:
            with pytest.raises(TypeError):
                call(value)


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("trains_x", [False, True])
def test_options_that_require_grad_are_never_detached(value, trains_x):
    x, v = torch.ones(4, requires_grad=trains_x), torch.tensor(value, requires_grad=True)
    for call in (
        lambda: rf.rms_norm(x, x, weight_offset=v),
        lambda: rf.layer_norm(x, x, weight_offset=v),
        lambda: rf.rms_norm_backward(x, x, x, weight_offset=v),
        lambda: rf.l2_norm(x, eps=v),
        lambda: rf.var(x, correction=v),
        lambda: rf.nanstd(x, ddof=v),
        lambda: rf.var(x, correction=1, ddof=v),
        lambda: rf.vector_norm(x, ord=v),
        lambda: rf.vector_norm(x, eps=v),
    ):
        with pytest.raises(NotImplementedError, match="no derivative"):
            call()


@pytest.mark.parametrize("axis", [0, -1])
def test_a_0d_array_has_axis_0(device, axis):
    x = device.floats(-3)
    for name in ("sum", "max", "argmax", "mean", "var", "any"):
        assert_close(getattr(rf, name)(x, axis, keepdims=True), getattr(np, name)(host(x)))
    assert_close(rf.reduce(x, rf.Monoid(lambda a, b: a + b, 0), axis), -3)
    assert_close(rf.vector_norm(x, axis), 3)
    for y in (rf.l2_norm(x, axis=axis), rf.rms_norm(x, axis=axis, eps=0), *rf.l2_norm_many([x, x])):
        assert_close(y, -1)
    with pytest.raises(np.exceptions.AxisError):
        rf.sum(x, 1)


def test_gradients_of_a_0d_tensor():
    x = torch.tensor(-3.0, requires_grad=True)
    for ours, theirs in (
        (rf.sum(x, 0), x.sum(0)),
        (rf.max(x, -1), x.amax(-1)),
        (rf.rms_norm(x, eps=1.0), x * (x * x + 1).rsqrt()),
    ):
        torch.testing.assert_close(*((y, torch.autograd.grad(y, x)) for y in (ours, theirs)))
