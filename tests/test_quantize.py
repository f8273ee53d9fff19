"""`rf.quantize`, against the `gguf` package's encoders and decoders and against ggml's errors."""

from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch
from devices import BF16, FLOAT8, assert_same_bits, host
from gguf_files import write_gguf

import rowfold as rf

RULES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
# Of `ggml_quantize_chunk` on each row of `weights()`, without an importance matrix.
GGML_RMS_ERRORS = {
    "Q2_K": [5.878e-3, 8.585e-3, 2.715e-3, 2.922e-3],
    "Q3_K": [2.977e-3, 4.517e-3, 1.442e-3, 1.701e-3],
    "Q4_K": [1.422e-3, 2.085e-3, 6.273e-4, 5.232e-4],
    "Q5_K": [7.186e-4, 1.061e-3, 3.213e-4, 2.608e-4],
    "Q6_K": [3.523e-4, 5.439e-4, 1.577e-4, 2.063e-4],
}
SEARCHES = list(GGML_RMS_ERRORS)


def weights():
    """Normal, heavy-tailed, uniform and rectified rows. NumPy keeps this generator's stream fixed."""
    random, n = np.random.RandomState(0), 24 * 256
    rows = (
        random.randn(n),
        random.standard_t(5, n),
        random.uniform(-1, 1, n),
        random.randn(n).clip(0),
    )
    return (0.02 * np.stack(rows)).astype(np.float32)


def by_gguf(x, name):
    with np.errstate(all="ignore"):
        return gguf.quantize(np.ascontiguousarray(x, np.float32), gguf.GGMLQuantizationType[name])


def decoded(table):
    return gguf.dequantize(host(table.data), gguf.GGMLQuantizationType[table.format])


def rms(errors):
    return np.sqrt(np.mean(np.square(errors, dtype=np.float64), -1))


@contextmanager
def raises_by_synchronize(match):
    with pytest.raises(ValueError, match=match):
        yield
        rf.synchronize()
    rf.synchronize()


@pytest.mark.parametrize("name", RULES)
def test_fixed_rules_give_the_bytes_of_gguf(device, random, name):
    count = device.size(2001, 21)
    normal = random.standard_normal((count, 32))
    scaled = np.float32(normal * 10.0 ** random.uniform(-46, 4, (count, 1)))  # 1 / d may overflow
    scaled[scaled == 0] = 0  # NumPy's minimum of 0 and -0 depends on their places
    halves = random.integers(-16, 17, (count, 32)) / 2  # extremes of both signs, and ties to round
    ties = random.integers(-254, 255, (count, 32)) / 2
    ties[:, 5] = 127
    below_ties = np.nextafter(ties.astype(np.float32), 0)
    below_ties[:, 5:7] = 127, np.nextafter(np.float32(0.5), 0)
    x = np.concatenate(
        [
            *(scaled, normal, normal + 100, halves, ties, below_ties),
            *(np.full((1, 32), constant) for constant in (0.0, -0.0, 3.7, -3.7)),
            np.eye(32) * 5,
            np.eye(32) * -5,
        ]
    ).astype(np.float32)
    table = rf.quantize(device(x), name)
    assert (table.format, table.shape, table.layout) == (name, x.shape, "blocks")
    assert type(table.data) is type(device(x)) and table.device == device(x).device
    assert_same_bits(table.data, by_gguf(x, name))


@pytest.mark.parametrize("name", SEARCHES)
def test_searches_match_ggml_and_keep_zeros_constants_and_outliers(device, random, name):
    x = weights()
    exact = np.zeros((9, 256), np.float32)
    exact[1:5] = [[3.7], [-3.7], [0.4], [-2000]]
    exact[[5, 6, 7, 8], [0, 77, 130, 255]] = 5, -5, 9000, -0.5
    holed = random.standard_normal(256).astype(np.float32)
    holed[64:128] = 0
    tiny = np.full(256, 2e-6, np.float32)  # its `d` would round to 0 or near it
    blocks = np.vstack([exact, holed, tiny, x.reshape(-1, 256)])
    got = decoded(rf.quantize(device(blocks), name))
    assert (abs(got[:9] - exact) <= 2e-3 * abs(exact).max(1, keepdims=True)).all()
    assert not got[0].any() and not got[9, 64:128].any()
    np.testing.assert_allclose(got[10], tiny, rtol=0.05)
    assert (rms(got[11:].reshape(x.shape) - x) <= 1.02 * np.array(GGML_RMS_ERRORS[name])).all()


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, FLOAT8[0]], ids=str)
def test_any_float_type(device, random, dtype):
    x = random.standard_normal((37, 64)).astype(dtype)
    assert_same_bits(rf.quantize(device(x), "Q4_0").data, by_gguf(x, "Q4_0"))


LAYOUTS = {
    "transposed": lambda x: x.reshape(-1, 35)[:64].T,
    "misaligned": lambda x: x[:, :, 1:65],
    "one block in each row": lambda x: x[:, :, :32],
    "reversed": lambda x: x[::-1, :, 95::-1],
    "every third": lambda x: x[:, 1:, :96:3],
    "broadcast": lambda x: np.broadcast_to(x[0, :, :1], (3, 7, 64)),
    "vector": lambda x: x.ravel()[:32],
    "no rows": lambda x: x[:0, :, :32],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, random, layout):
    x = LAYOUTS[layout](random.standard_normal((5, 7, 100), np.float32))
    expected = by_gguf(x, "Q4_0") if x.size else np.empty((0, 7, 18), np.uint8)
    assert_same_bits(rf.quantize(device(x), "Q4_0").data, expected)


def test_a_block_does_not_depend_on_its_neighbours_or_on_threads(random):
    x, threads = random.standard_normal((333, 512), np.float32), rf.get_num_threads()
    try:
        rf.set_num_threads(3)
        together = rf.quantize(x, "Q4_K").data
    finally:
        rf.set_num_threads(threads)
    assert_same_bits(together, np.stack([rf.quantize(row, "Q4_K").data for row in x]))


def test_a_gpu_gives_the_bytes_of_the_cpu(cuda):
    for name in SEARCHES:
        assert_same_bits(rf.quantize(cuda(weights()), name).data, rf.quantize(weights(), name).data)


@pytest.mark.parametrize("name", RULES + SEARCHES)
def test_bad_values_raise_with_their_cause(device, random, name):
    causes = dict.fromkeys([np.nan, np.inf, -np.inf], f"NaN or infinity, which {name}")
    causes |= dict.fromkeys([1e9, -1e9, 1e20, 3e38, -3e38], f"too large for .* scales of {name}")
    for value, cause in [*causes.items()][:: device.size(1, 3)]:
        x = random.standard_normal((3, 768), np.float32)
        x.flat[random.integers(x.size)] = value
        with raises_by_synchronize(cause):
            rf.quantize(device(x), name)


def test_the_limit_is_where_a_scale_overflows(device):
    x = np.full((2, 32), 8 * 65519, np.float64)
    assert_same_bits(rf.quantize(device(x), "Q4_0").data, by_gguf(x, "Q4_0"))
    for value, cause in [(8 * 65520, "too large"), (1e300, "too large"), (np.inf, "infinity")]:
        x[1, 3] = value
        with raises_by_synchronize(cause):
            rf.quantize(device(x), "Q4_0")
    with raises_by_synchronize("too large"):  # for the minimum alone
        rf.quantize(device(np.full((2, 32), 70000, np.float32)), "Q4_1")


def test_on_a_gpu_only_the_bad_block_decodes_to_nan(device):
    if not device.is_gpu:
        pytest.skip("the CPU raises at once")
    x = np.ones((3, 32), np.float32)
    x[1, 9] = np.inf
    table = rf.quantize(device(x), "Q4_0")
    np.testing.assert_array_equal(decoded(table), np.float32([[1], [np.nan], [1]]).repeat(32, 1))
    with pytest.raises(ValueError, match="an earlier quantize"):
        rf.quantize(device(x[:1]), "Q4_0")
    with pytest.raises(IndexError):
        rf.get_rows(device(x), device([3]))
        rf.synchronize()


@pytest.mark.parametrize(
    ("x", "format", "error", "message"),
    [
        (np.ones(256), "IQ4_XS", ValueError, "got 'IQ4_XS', expected .*Q4_0, .* Q6_K$"),
        (np.ones(256), None, ValueError, "format: got None"),
        (np.ones((2, 96)), "Q4_K", ValueError, r"shape \(2, 96\), expected .* of 256 values"),
        (1.0, "Q8_0", ValueError, r"shape \(\)"),
        (np.ones(32, np.int32), "Q8_0", TypeError, "dtype int32"),
        (np.ones(32, np.complex64), "Q8_0", TypeError, "dtype complex64"),
        (rf.QuantizedTensor(np.zeros(34, np.uint8), "Q8_0"), "Q4_0", TypeError, "dequantize it"),
    ],
)
def test_bad_arguments(x, format, error, message):
    with pytest.raises(error, match=message):
        rf.quantize(x, format)


def test_a_parameter_goes_into_a_gguf_file(random, tmp_path):
    weight = torch.nn.Parameter(torch.from_numpy(random.standard_normal((5, 256), np.float32)))
    table = rf.quantize(weight, gguf.GGMLQuantizationType.Q6_K)
    path = write_gguf(tmp_path / "table.gguf", {"table": (table.data.numpy(), table.format)})
    read = rf.open_gguf(path)["table"]
    assert (read.format, read.shape) == ("Q6_K", (5, 256))
    np.testing.assert_allclose(decoded(read), weight.detach(), atol=0.1)
