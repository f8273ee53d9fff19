import operator
import types

import numpy as np
import pytest
import scipy.special
import torch
from devices import BF16, FLOATS, INTEGERS, assert_close, assert_same_bits, draw, host, wide

import rowfold as rf
from rowfold import math as m

SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    3,
    -3,
    2.5,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    -1e-40,
    3e38,
]
SCALE = 1.0


def mapped(device, post, x, *operands, **options):
    return rf.dequantize(device(x), post=post, operands=tuple(map(device, operands)), **options)


def assert_within_ulps(got, expected, ulps):
    got = host(got)
    with np.errstate(over="ignore"):
        nearest = expected.astype(got.dtype)
    ordinary = np.isfinite(nearest) & (expected != 0)
    np.testing.assert_array_equal(got[~ordinary], nearest[~ordinary])
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))
    error = np.abs(got[ordinary] - expected[ordinary]) / np.spacing(np.abs(nearest[ordinary]))
    assert error.max() <= ulps


def samples(random, dtype, count):
    info = np.finfo(dtype)
    exponents = random.uniform(info.minexp - info.nmant, info.maxexp - 1, count)
    anywhere = np.exp2(exponents) * random.choice([-1, 1], count)
    moderate = [random.uniform(-size, size, count) for size in (1.5, 7, 0.75 * info.maxexp)]
    return np.concatenate([SPECIAL, anywhere, *moderate]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "ulps"),
    [
        ("exp", 1.5),
        ("expm1", 2.5),
        ("log", 1.5),
        ("log1p", 2),
        ("tanh", 3),
        ("erf", 3),
        ("sqrt", 0.51),
        ("sin", 3),
        ("cos", 3),
    ],
)
def test_elementary_functions(device, random, name, ulps, dtype):
    if (name, device.name, dtype) == ("exp", "cuda", np.float32):
        ulps = 2  # NVIDIA's own, which takes a third of the instructions
    x = samples(random, dtype, device.size(50_000, 300))
    with np.errstate(all="ignore"):
        expected = (
            scipy.special.erf(wide(x))
            if name == "erf"
            else getattr(np, name)(x.astype(np.longdouble))
        )
    assert_within_ulps(mapped(device, getattr(m, name), x), expected, ulps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_next_to_quarter_turns(device, random, name, dtype):
    count = device.size(50_000, 200)
    turns = np.rint(np.exp2(random.uniform(0, 45, count))) * random.choice([-1, 1], count)
    near = (turns * np.arccos(np.longdouble(0))).astype(dtype)
    hardest = 6381956970095103 * 2.0**797 if dtype == np.float64 else 16367173 * 2.0**72
    between = (turns * random.uniform(1, 2, count)).astype(dtype)
    x = np.concatenate([near, np.nextafter(near, 0), between, [dtype(hardest)]])
    expected = getattr(np, name)(x.astype(np.longdouble))
    assert_within_ulps(mapped(device, getattr(m, name), x), expected, 3)


def test_the_sine_of_one_huge_result(device):
    got = rf.sum(device(np.float64([1e22, 0])), post=m.sin)
    assert_close(got, -0.8522008497671888)


def test_a_huge_angle_leaves_its_neighbours_alone(device, random):
    x = random.uniform(-1e6, 1e6, 256).astype(np.float32)
    alone = host(mapped(device, m.sin, x))
    x[::2] = 1e30
    assert_same_bits(host(mapped(device, m.sin, x))[1::2], alone[1::2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint64])
@pytest.mark.parametrize("name", ["round", "floor", "ceil", "sign", "isinf", "isfinite"])
def test_exact_functions(device, random, name, dtype):
    if np.dtype(dtype).kind == "f":
        edge = 2.0 ** np.finfo(dtype).nmant
        x = np.append(samples(random, dtype, 20), dtype([edge - 0.5, 0.5 - edge, edge + 1]))
    else:
        x = np.append(draw(random, 20, dtype), dtype([0, np.iinfo(dtype).min]))
    whole = x.dtype.kind != "f" and name in ("round", "floor", "ceil")
    expected = x if whole else getattr(np, name)(x)
    got = host(mapped(device, getattr(m, name), x))
    np.testing.assert_array_equal(got, expected, strict=True)
    assert_same_bits(got[x == x], expected[x == x])


@pytest.mark.parametrize("name", ["isinf", "isfinite"])
def test_either_part_makes_a_complex_number_infinite(device, name):
    parts = [0, 3e38, -np.inf, np.nan]
    x = np.complex64([complex(a, b) for a in parts for b in parts])
    assert_same_bits(mapped(device, getattr(m, name), x), getattr(np, name)(x))


@pytest.mark.parametrize("name", ["sin", "cos", "round", "floor", "ceil", "sign"])
def test_slopes_of_waves_and_steps(device, name):
    x = torch.linspace(-4, 4, 33, device=device.torch_device, requires_grad=True)
    ours = rf.dequantize(x, post=lambda y: y * getattr(m, name)(y))
    slopes = (torch.autograd.grad(y.sum(), x) for y in (ours, x * getattr(torch, name)(x)))
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow(device, random, dtype):
    count = device.size(50_000, 300)
    x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    x = np.concatenate([x, np.exp(random.uniform(-4, 4, count))]).astype(dtype)
    y = np.concatenate([y, random.uniform(-20, 20, count)]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_within_ulps(mapped(device, m.pow, x, y), x.astype(np.longdouble) ** y, 3)


ACTIVATIONS = {
    "relu": (m.relu, lambda x: np.maximum(x, 0)),
    "leaky": (lambda x: m.relu(x, 0.1), lambda x: np.where(x > 0, x, 0.1 * x)),
    "elu": (m.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "sigmoid": (m.sigmoid, scipy.special.expit),
    "softplus": (lambda x: m.softplus(x, 2), lambda x: np.logaddexp(0, 2 * x) / 2),
    "mish": (m.mish, lambda x: x * np.tanh(np.logaddexp(0, x))),
    "gelu": (m.gelu, lambda x: x * scipy.special.ndtr(x)),
    "round": (m.round, np.rint),
    "rsqrt": (m.rsqrt, lambda x: 1 / np.sqrt(x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    x = np.float32([*np.linspace(-9, 9, 73), 100, -100, 1e30, -1e30, np.inf, np.nan])
    x = np.append(x, np.float32([] if name in ("mish", "gelu") else [-np.inf]))
    ours, reference = ACTIVATIONS[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            host(mapped(device, ours, x)), reference(wide(x)), rtol=1e-6, atol=3e-7
        )


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float32])
@pytest.mark.parametrize("name", ["floordiv", "mod", "lshift", "rshift", "truediv", "lt"])
def test_operators_follow_numpy(device, name, dtype):
    if dtype == np.float32 and "shift" in name:
        with pytest.raises(TypeError, match="bit operators"):
            mapped(device, getattr(operator, name), np.float32([1]), np.float32([1]))
        return
    values = np.array([0, 1, -1, 2, 3, -7, 7, 64, 100, -128]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = getattr(operator, name)(x, y)
    assert_close(mapped(device, getattr(operator, name), x, y), expected, expected.dtype, ulps=0)


def test_python_numbers_are_weak(device):
    x = device(np.int8([100]))
    assert_close(rf.dequantize(x, post=lambda y: y + 100), [-56], np.int8)
    assert_close(rf.dequantize(x, post=lambda y: y < 1000), [True], bool)
    assert_close(rf.dequantize(x, post=lambda y, s: y * s, operands=(0.255,)), [25.5], np.float64)
    lost = rf.dequantize(device.floats([1]), post=lambda y, s: (y + s) - y, operands=(1e-10,))
    kept = rf.dequantize(
        device.floats([1]), post=lambda y, s: (y + s) - y, operands=(np.float64(2**-30),)
    )
    assert (float(lost[0]), float(kept[0])) == (0, 2**-30)


def test_complex_arithmetic(device, random):
    x, y = draw(random, 20, np.complex64), draw(random, 20, np.complex64)

    def formula(a, b):
        return (a * b - 2) / (1j + b) + abs(a) * a**2

    assert_close(mapped(device, formula, x, y), formula(wide(x), wide(y)), np.complex64)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_saturate_and_round_to_even(device, dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    floats = np.float32(
        [0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30, high, low, np.inf, -np.inf, np.nan]
    )
    expected = [0, 2, 2, 0, max(-2, low), high, low, high, low, high, low, 0]
    assert host(rf.dequantize(device(floats), out_dtype=dtype)).tolist() == expected
    whole = [-(2**63), -1, 200, 2**63 - 1]
    got = host(rf.dequantize(device(np.int64(whole)), out_dtype=dtype))
    assert got.tolist() == [min(max(n, low), high) for n in whole]


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_narrow_floats_round_once(device, random, dtype):
    x = np.concatenate([draw(random, 999, np.uint32).view(np.float32), np.float32(SPECIAL)])
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    got = host(rf.dequantize(device(x), out_dtype=dtype))
    assert np.array_equal(np.isnan(got), np.isnan(x))
    assert_same_bits(got[~np.isnan(x)], expected[~np.isnan(x)])
    step = 2.0 ** (-7 if dtype == BF16 else -10)
    just_above_a_tie = np.array([1 + step / 2 + 1e-12, -1 - step / 2 + 1e-12])
    assert wide(rf.dequantize(device(just_above_a_tie), out_dtype=dtype)).tolist() == [1 + step, -1]


def test_changed_captures_never_run_stale_code(monkeypatch):
    x, box, factor, whole = np.float32([1]), types.SimpleNamespace(value=1.0), 1.0, 1
    formulas = [
        lambda y: y * factor,
        lambda y: y * SCALE,
        lambda y: y * box.value,
        lambda y: y * 3 if whole > 1 else y,
        lambda y: (y + 2) ** (whole // 3) if whole > 1 else y,
    ]
    assert [rf.sum(x, post=post) for post in formulas] == [1] * 5
    factor, box.value, whole = 3.0, 3.0, 3
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert [rf.sum(x, post=post) for post in formulas] == [3] * 5


def test_functions_take_plain_numbers():
    assert m.sqrt(4.0) == 2
    assert (m.floor(-0.5), m.ceil(7), m.sign(-3), m.isinf(1), m.cos(0)) == (-1, 7, -1, False, 1)
    assert m.sin(1e22) == pytest.approx(-0.8522008497671888)
    assert m.gelu(1.0) == pytest.approx(scipy.special.ndtr(1))
    assert rf.sum(np.float32([2]), post=lambda y: y * m.exp(1.0)) == pytest.approx(2 * np.e)


@pytest.mark.parametrize(
    ("post", "message"),
    [
        (lambda y: y if y > 0 else 0, "rf.math.where"),
        (lambda y: max(y, 0), "rf.math.maximum"),
        (lambda y: __import__("math").exp(y), "rf.math"),
        (lambda y: y * np.ones(3), "operands"),
        (lambda y: None, "one scalar"),
        (3, "expected a function"),
    ],
)
def test_formulas_that_cannot_be_traced(post, message):
    with pytest.raises(TypeError, match=message):
        rf.sum(np.ones(3), post=post)


@pytest.mark.parametrize("power", [0, 2, 5, 63, 2**40 + 1, -1, -2])
def test_an_integer_power_may_be_an_operand(device, power):
    for base in (3, -1, 1):
        got = rf.sum(device([base]), post=lambda y, s: y**s, operands=(power,))
        expected = pow(base, power, 2**64) if power >= 0 else int(base**power) % 2**64
        assert int(host(got)) % 2**64 == expected


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
@pytest.mark.parametrize("number", [-1, 3, 256, -(2**40)])
def test_integer_operands_compare_exactly(device, dtype, number):
    x = np.array([0, 3, 100], dtype)

    def orders(y, s):
        return (y < s) + 2 * (s < y) + 4 * (y == s)

    got = rf.dequantize(device(x), post=orders, operands=(number,))
    assert host(got).tolist() == orders(x, number).tolist()


def test_integer_operands_must_fit():
    def lowered(number):
        return rf.max(
            np.uint8([3]), post=lambda y, s: rf.math.minimum(y, s + 1), operands=(number,)
        )

    assert [lowered(-1), lowered(254)] == [0, 3]
    for number in (255, -2):
        with pytest.raises(ValueError, match=f"got {number + 1} in post, expected it to fit uint8"):
            lowered(number)
