import numpy as np
import pytest
import references
from devices import BF16, assert_close, assert_same_bits, draw, host, wide

import rowfold as rf


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=str)
def test_residual_is_rounded_before_the_norm(device, random, dtype, axis):
    x, residual, weight = draw(random, (24, 40), dtype), draw(random, (24, 40)), draw(random, 40)
    y, s = rf.layer_norm(device(x), device(weight), residual=device(residual), axis=axis)
    total = (x.astype(np.float32) + residual).astype(dtype)
    assert_same_bits(s, total)
    assert_close(y, references.norm("layer_norm", total, weight, axis=axis), dtype)


def test_weight_offset_is_added_in_float32(device, random):
    x, weight = draw(random, (3, 64)), (draw(random, 64) * 1e-3).astype(BF16)
    got = rf.rms_norm(device(x), device(weight), weight_offset=1.0)
    assert_close(got, references.norm("rms_norm", x, 1 + wide(weight)))


@pytest.mark.parametrize("shape", [(5, 16), (2, 1, 1, 16), (3, 1, 1), ()])
def test_weights_by_head_sample_or_row(device, random, shape):
    x, weight, bias = draw(random, (2, 3, 5, 16)), draw(random, shape), draw(random, 16)
    assert_close(
        rf.rms_norm(*map(device, (x, weight, bias))), references.norm("rms_norm", x, weight, bias)
    )


@pytest.mark.parametrize(
    ("weight_shape", "bias_shape"), [((2, 20), (20,)), ((2, 1, 20), (2, 20)), ((2, 20), (3, 5))]
)
def test_repeat_tiles_parameters(device, random, weight_shape, bias_shape):
    x, weight, bias = draw(random, (4, 6, 20)), draw(random, weight_shape), draw(random, bias_shape)
    tiled = [np.tile(p, np.array(x.shape[-p.ndim :]) // p.shape) for p in (weight, bias)]
    got = rf.rms_norm(*map(device, (x, weight, bias)), repeat=True)
    assert_close(got, references.norm("rms_norm", x, *tiled))


@pytest.mark.parametrize("order", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 12, 9, 8), 4),
        ((3, 7, 5, 5), 3),
        ((5, 6), 2),
        ((1, 40, 30, 31), 4),
        ((1, 2, 400, 400), 1),
    ],
)
def test_group_norm(device, random, shape, groups, order):
    x, weight, bias = order(draw(random, shape) + 3), draw(random, shape[1]), draw(random, shape[1])
    got = rf.group_norm(device(x), groups, device(weight), device(bias))
    assert_close(got, references.group_norm(x, groups, weight, bias), np.float32)
    assert host(got).strides[1:] == x.strides[1:]


def test_short_last_group_and_post(device):
    x = device.floats([[[1], [3], [5]]])
    assert_close(rf.group_norm(x, 2), [[[-0.999995], [0.999995], [0]]])
    assert_close(
        rf.group_norm(x, 2, post=lambda y, z: y + z, operands=(x,)), [[[5e-6], [3.999995], [5]]]
    )


@pytest.mark.parametrize("order", [np.asarray, channels_last])
def test_an_image_has_the_same_bits_in_any_batch(device, random, order):
    x = device(order(draw(random, (3, 24, 70, 70))))
    assert_same_bits(rf.group_norm(x[1:2], 4), host(rf.group_norm(x, 4))[1:2])


def test_l2_norm_many_has_the_bits_of_single_calls(device, random):
    shapes = [(3, 40)] * 18 + [(5,), (0, 4), (2, 3, 17), (3, 40)]
    xs = [device(draw(random, shape)) for shape in shapes]
    xs += [device(draw(random, (30, 9), BF16).T), device(draw(random, (30, 9), BF16).T)]
    results = rf.l2_norm_many(xs)
    assert len(results) == len(xs)
    for x, result in zip(xs, results, strict=True):
        assert_same_bits(result, rf.l2_norm(x))
    assert rf.l2_norm_many([]) == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rf.group_norm(x, 0), ValueError, "groups"),
        (lambda x: rf.group_norm(x, 4), ValueError, "leaves none empty"),
        (lambda x: rf.group_norm(x, 7), ValueError, "groups"),
        (lambda x: rf.group_norm(x, 2.0), TypeError, "groups"),
        (lambda x: rf.group_norm(x, 2, np.ones(4)), ValueError, "weight"),
        (lambda x: rf.group_norm(x[0, 0], 2), ValueError, r"\(N, C, ...\)"),
        (lambda x: rf.rms_norm(x, np.ones((4, 4)), repeat=True), ValueError, "divide"),
        (lambda x: rf.rms_norm(x, weight_offset=1), ValueError, "without weight"),
        (lambda x: rf.rms_norm(x, residual=x.T), ValueError, "residual"),
        (lambda x: rf.rms_norm_backward(x[0], x), ValueError, "grad"),
        (lambda x: rf.l2_norm_many([x], eps=-1), ValueError, "eps"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 6, 4)))
