import numpy as np
import pytest
import references
import torch
from devices import BF16, assert_close, draw, host, wide
from test_norm_fusions import channels_last

import rowfold as rf


def by_autograd(name, grad, x, weight=None, bias=None, axis=-1, groups=None, eps=None):
    """The gradients of the plain definition, in float64."""
    leaves = [
        None if v is None else torch.tensor(wide(v), requires_grad=True) for v in (x, weight, bias)
    ]
    x, weight, bias = leaves
    eps = references.EPS.get(name, 1e-5) if eps is None else eps

    def normalized(v, axis):
        v = v - v.mean(axis, keepdim=True) if name in ("layer_norm", "group_norm") else v
        if name == "l2_norm":
            return v / torch.linalg.vector_norm(v, dim=axis, keepdim=True).clamp_min(eps)
        return v / (v.square().mean(axis, keepdim=True) + eps).sqrt()

    if groups is None:
        y = normalized(x, axis)
    else:
        y = torch.cat(
            [normalized(p, tuple(range(1, x.ndim))) for p in x.split(-(-x.shape[1] // groups), 1)],
            1,
        )
        weight, bias = (
            p if p is None else p.reshape(-1, *[1] * (x.ndim - 2)) for p in (weight, bias)
        )
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    y.backward(torch.tensor(wide(grad)))
    return [None if leaf is None else leaf.grad.numpy() for leaf in leaves]


def check(device, name, grad, x, *parameters, groups=None, **options):
    function = getattr(rf, f"{name}_backward")
    got = function(
        device(grad), device(x), *([groups] if groups else []), *map(device, parameters), **options
    )
    got = [got, None, None] if name == "l2_norm" else got
    expected = by_autograd(name, grad, x, *parameters, groups=groups, **options)
    for ours, theirs, source in zip(got, expected, [x, *parameters, None, None], strict=False):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            terms = 0 if source is x else np.sqrt(x.size / source.size) * np.abs(wide(grad)).max()
            assert_close(ours, theirs, source.dtype, max(np.abs(theirs).max(), terms), ulps=12)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float64], ids=str)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "l2_norm"])
def test_every_norm(device, random, name, dtype):
    parameters = [] if name == "l2_norm" else [draw(random, 136), draw(random, 136, dtype)]
    check(
        device,
        name,
        draw(random, (3, 23, 136), dtype),
        draw(random, (3, 23, 136), dtype),
        *parameters,
    )


@pytest.mark.parametrize("width", [3, 1001, 8192, 20_000, 300_000])
def test_every_width(device, random, width):
    shape = (device.size(max(2, 600_000 // width), 2), width)
    check(
        device,
        "layer_norm",
        draw(random, shape),
        draw(random, shape) + 2,
        draw(random, width),
        draw(random, width),
    )


@pytest.mark.parametrize("axis", [0, (0, 2), (1, 2), -1])
@pytest.mark.parametrize("shapes", [((20,), (9, 1)), ((8, 1, 20), None), (None, ())])
def test_any_axes_and_parameter_shapes(device, random, axis, shapes):
    parameters = [None if shape is None else draw(random, shape) for shape in shapes]
    check(
        device,
        "layer_norm",
        draw(random, (8, 9, 20)),
        draw(random, (8, 9, 20)),
        *parameters,
        axis=axis,
    )


@pytest.mark.parametrize("order", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 12, 9, 8), 4), ((3, 7, 5, 5), 3), ((2, 8, 9, 9), 8)]
)
def test_group_norm(device, random, shape, groups, order):
    grad, x = order(draw(random, shape)), order(draw(random, shape) + 5)
    check(
        device, "group_norm", grad, x, draw(random, shape[1]), draw(random, shape[1]), groups=groups
    )


@pytest.mark.parametrize("length", [300, 530])
def test_long_columns(device, random, length):
    grad, x, weight, bias = (draw(random, (length, width)) for width in (12, 12, 1, 1))
    check(device, "layer_norm", grad, x, weight, bias, axis=0)


@pytest.mark.parametrize(("channels", "side"), [(6, 61), (2, 101)])
def test_large_groups_under_autograd(device, random, channels, side):
    arrays = [draw(random, (2, channels, side, side)) + 5, *draw(random, (2, channels))]
    leaves = [torch.tensor(a, device=device.torch_device, requires_grad=True) for a in arrays]
    grad, (x, weight, bias) = draw(random, arrays[0].shape), leaves
    rf.group_norm(x, 2, weight, bias).backward(torch.tensor(grad, device=x.device))
    expected = by_autograd("group_norm", grad, *arrays, groups=2)
    for leaf, theirs, scale in zip(leaves, expected, (None, 4 * side, 4 * side), strict=True):
        assert_close(leaf.grad, theirs, scale=scale, ulps=12)


def test_group_norm_of_cropped_images(device, random):
    grad, x = (draw(random, (2, 6, 9, 24))[..., 2:21] for _ in range(2))
    check(device, "group_norm", grad, x, draw(random, 6), draw(random, 6), groups=2)


def test_matches_finite_differences(device, random):
    x, grad, weight, step = (
        draw(random, shape, np.float64) for shape in ((4, 9), (4, 9), 9, (4, 9))
    )
    dx, _, _ = rf.rms_norm_backward(*map(device, (grad, x, weight)), weight_offset=1.0)
    ends = [references.norm("rms_norm", x + sign * 1e-6 * step, weight + 1) for sign in (1, -1)]
    assert (host(dx) * step).sum() == pytest.approx(
        ((ends[0] - ends[1]) * grad).sum() / 2e-6, rel=1e-7
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("name", "scale", "shift", "eps"),
    [
        ("layer_norm", 1, 1e6, 1e-5), ("rms_norm", 1e25, 0, 1e-6), ("rms_norm", 1e-30, 0, 0),
        ("layer_norm", 0, 1e30, 1e-5), ("l2_norm", 1e-20, 0, 1e-12), ("l2_norm", 0, 0, 1e-12),
    ],
)  # fmt: skip
def test_hard_rows(device, random, name, scale, shift, eps, axis):
    x = (draw(random, (16, 32)) * np.float32(scale) + np.float32(shift)).astype(np.float32)
    check(device, name, draw(random, (16, 32)), x, eps=eps, axis=axis)


def test_known_answers(device):
    dx, dweight, dbias = rf.rms_norm_backward(
        device.floats([1, 0]), device.floats([1e-3, 1e-3]), eps=0
    )
    assert_close(dx, [500, -500])
    assert dweight is dbias is None
    nothing = device(np.zeros((0, 8), np.float32))
    dx, dweight, _ = rf.rms_norm_backward(nothing, nothing, device.floats([1] * 8))
    assert (host(dx).shape, host(dweight).tolist()) == ((0, 8), [0] * 8)


def test_parameter_gradients_keep_small_terms(device):
    rows = device.size(300_000, 300)
    grad = np.full((rows, 8), 0.1, np.float32)
    grad[0] = 1e5
    x = np.tile(np.float32([1, -1]), (rows, 4))
    _, _, dbias = rf.rms_norm_backward(device(grad), device(x), None, device(x[0]))
    assert_close(dbias, wide(grad).sum(0), ulps=1)


@pytest.mark.parametrize("width", [24, 67, 768, 1099, 1280])
def test_parameter_gradients_of_many_16_bit_rows(device, random, width):
    grad, x = (draw(random, (device.size(9001, 9), width), BF16) for _ in range(2))
    check(device, "layer_norm", grad, x, draw(random, width), draw(random, width))


@pytest.mark.parametrize(("scale", "grad_scale"), [(1e17, 1e22), (1e-12, 1e-32), (1e30, 1e30)])
@pytest.mark.parametrize("shift", [0, 100])
def test_grad_times_x_may_be_out_of_range(device, random, scale, grad_scale, shift):
    x, grad = (draw(random, (2, 4, 81)) + shift) * scale, draw(random, (2, 4, 81)) * grad_scale
    for name in ("rms_norm", "layer_norm"):
        check(device, name, grad, x, draw(random, 81), eps=0)
    check(device, "l2_norm", grad, x, eps=0)
    check(device, "group_norm", grad, x, draw(random, 4), draw(random, 4), groups=2, eps=0)
