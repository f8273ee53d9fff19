import numpy as np
import pytest
import references
from devices import BF16, FLOATS, assert_close, assert_same_bits, draw, host, scrambled

import rowfold as rf

NORMS = ["rms_norm", "layer_norm", "l2_norm"]


def check(device, name, x, *parameters, scale=None, **options):
    got = getattr(rf, name)(device(x), *map(device, parameters), **options)
    assert_close(got, references.norm(name, x, *parameters, **options), x.dtype, scale, ulps=6)
    return got


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_every_type(device, random, name, dtype):
    parameters = [] if name == "l2_norm" else [draw(random, 200, dtype), draw(random, 200)]
    check(device, name, draw(random, (19, 200), dtype), *parameters)


@pytest.mark.parametrize("width", [1, 2, 15, 64, 129, 768, 4099, 16384, 40_000, 270_001])
def test_every_width(device, random, width):
    rows = device.size(35 if width < 50_000 else 3, 3 if width < 5000 else 1)
    check(
        device,
        "layer_norm",
        draw(random, (rows, width)) + 1,
        draw(random, width),
        draw(random, width),
    )


@pytest.mark.parametrize("trial", range(12))
def test_any_axes_and_strides(device, random, trial):
    shape = tuple(random.choice([1, 3, 8, 18], random.integers(1, 4)))
    axis = tuple(map(int, random.permutation(len(shape))[: random.integers(1, len(shape) + 1)]))
    x, name = scrambled(random, draw(random, shape)), NORMS[trial % 3]
    broadcast = [size if random.random() < 0.6 else 1 for size in shape]
    check(device, name, x, *([] if name == "l2_norm" else [draw(random, broadcast)]), axis=axis)


def test_result_has_the_memory_order_of_x(device, random):
    x = draw(random, (4, 5, 6)).transpose(2, 0, 1)
    assert host(rf.rms_norm(device(x))).strides == x.strides


ARRANGEMENTS = {"short": 1, "wide": 700, "streamed": 20_000, "split": 140_000}
ARRANGEMENTS |= {"columns": 40, "long columns": 270}


def spread_out(values, arrangement):
    """A short row, tiled and laid out so that each kind of plan gets it."""
    repeats = ARRANGEMENTS[arrangement]
    x = np.tile(values, (1 if repeats > 1000 else 8, repeats))
    return np.asfortranarray(x) if arrangement.endswith("columns") else x


HARD_ROWS = {
    "cancels": ("layer_norm", [3000, 3001, 3002], None),
    "cancels to the last bit": ("layer_norm", [16777214, 16777215, 16777215], None),
    "overflows": ("l2_norm", [3e19, 4e19], None),
    "overflows and cancels": ("layer_norm", [3.0e38, 3.0001e38], None),
    "overflows both ways": ("layer_norm", [3e38, -3e38], None),
    "huge and constant": ("layer_norm", [1e30, 1e30], None),
    "underflows": ("l2_norm", [3e-30, 4e-30], 1e-35),
    "underflows under eps": ("rms_norm", [3e-30, 4e-30], None),
    "underflows beside tiny eps": ("rms_norm", [3e-30, 4e-30], 1e-59),
    "subnormal": ("rms_norm", [3e-44, 4e-44], 0),
    "underflows and cancels": ("layer_norm", [3.0e-30, 3.0001e-30], 0),
    "zeros": ("l2_norm", [0, 0], None),
    "zeros without eps": ("rms_norm", [0, 0], 0),
    "nan": ("l2_norm", [np.nan, 1], None),
    "infinite": ("rms_norm", [np.inf, 1], None),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("case", HARD_ROWS)
def test_hard_rows(device, case, arrangement):
    name, values, eps = HARD_ROWS[case]
    check(
        device,
        name,
        spread_out(np.float32(values), arrangement),
        **({} if eps is None else {"eps": eps}),
    )


@pytest.mark.parametrize("arrangement", ["short", "columns", "long columns"])
@pytest.mark.parametrize("values", [[3e200, 4e200], [3e-200, 4e-200], [1e15, 1e15 + 1]])
def test_hard_rows_in_float64(device, values, arrangement):
    check(device, "layer_norm", spread_out(np.array(values), arrangement), eps=0)


def test_known_answers(device):
    assert_close(rf.layer_norm(device.floats([3000, 3001, 3002])), [-1.2247357, 0, 1.2247357])
    assert_close(rf.l2_norm(device.floats([3e19, 4e19])), [0.6, 0.8])
    assert_same_bits(rf.l2_norm(device(np.zeros(4, np.float16))), np.zeros(4, np.float16))


@pytest.mark.parametrize("width", [96, 1001, 4096])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_row_has_the_same_bits_anywhere(device, random, name, width):
    x, function = draw(random, (device.size(301, 9), width)), getattr(rf, name)
    x[1], x[2] = x[1] * 1e30, x[2] + 1e4  # neighbours that are measured again
    batch = host(function(device(x)))
    for row in (0, 2, 3):
        assert_same_bits(function(device(x[row])), batch[row])
    shifted = np.concatenate([np.float32([0]), x[3]])[1:]
    assert_same_bits(function(device(shifted)), batch[3])


@pytest.mark.parametrize("length", [70, 5000])
def test_a_column_has_the_same_bits_in_any_batch(device, random, length):
    x = device(draw(random, (length, 40)))
    batch = host(rf.layer_norm(x, axis=0))
    for columns in (slice(0, 1), slice(3, 6), slice(8, 40)):
        assert_same_bits(rf.layer_norm(x[:, columns], axis=0), batch[:, columns])


def test_in_place_and_overlapping_out(device, random):
    values = draw(random, (6, 40))
    x = device(values.copy())
    assert rf.rms_norm(x, out=x) is x
    assert_close(x, references.norm("rms_norm", values))
    x = device(values.copy())
    rf.rms_norm(x[:-1], out=x[1:])
    assert_close(x[1:], references.norm("rms_norm", values[:-1]))


def test_post_and_out_dtype(device, random):
    x, gate = draw(random, (5, 72), BF16), draw(random, (5, 72), BF16)
    y = references.norm("rms_norm", x)
    got = rf.rms_norm(device(x), post=lambda y, g: rf.math.silu(y) * g, operands=(device(gate),))
    assert_close(got, y / (1 + np.exp(-y)) * gate.astype(float), BF16)
    got = rf.rms_norm(device(x), post=lambda y: y * 100, out_dtype=np.int8)
    assert_close(got, np.rint(y * 100).clip(-128, 127), np.int8)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_empty(device, shape):
    assert host(rf.layer_norm(device(np.zeros(shape, np.float32)))).shape == shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.ones(3)}, ValueError, r"weight: got shape \(3,\)"),
        ({"bias": np.ones((2, 2, 4))}, ValueError, "bias"),
        ({"weight": np.ones(4, complex)}, TypeError, "weight"),
        ({"eps": -1e-9}, ValueError, "eps"),
        ({"eps": float("nan")}, ValueError, "eps"),
        ({"axis": 2}, np.exceptions.AxisError, "axis"),
        ({"axis": (1, -1)}, ValueError, "at most once"),
        ({"axis": 0.5}, TypeError, "axis"),
        ({"operands": (1,)}, ValueError, "without post"),
        ({"out_dtype": np.float32}, TypeError, "out_dtype"),
    ],
)
def test_bad_arguments_leave_out_untouched(options, error, message):
    out = np.full((2, 4), 7.0)
    with pytest.raises(error, match=message):
        rf.rms_norm(np.ones((2, 4)), out=out, **options)
    assert (out == 7).all()


def test_integers_are_refused():
    with pytest.raises(TypeError, match="x: got dtype int64"):
        rf.rms_norm(np.arange(4))
