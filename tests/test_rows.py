from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from devices import BF16, DTYPES, INTEGERS, assert_close, assert_same_bits, draw, host, scrambled

import rowfold as rf
from rowfold.numerics.formats import FORMATS

GOLDEN = np.load(Path(__file__).parent / "data" / "ggml_golden.npz")
NAMES = sorted({key.partition(".")[0] for key in GOLDEN})


def golden(device, name):
    return rf.QuantizedTensor(device(GOLDEN[f"{name}.raw"]), name), GOLDEN[f"{name}.f32"]


def test_every_format_has_golden_data():
    assert sorted(FORMATS) == NAMES
    assert len(NAMES) == 25


@pytest.mark.parametrize("name", NAMES)
def test_decoding_equals_ggml(device, name):
    table, values = golden(device, name)
    assert table.shape == values.shape
    assert_same_bits(rf.dequantize(table), values)
    ids = np.array([[15, 0, 9], [9, 3, 12]])
    with np.errstate(over="ignore"):
        assert_same_bits(rf.get_rows(table, device(ids), out_dtype=BF16), values[ids].astype(BF16))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("Q1_0", "Q2_0")])
def test_random_bytes_decode_as_in_gguf(device, random, name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    assert FORMATS[name].id == kind.value
    data = draw(random, (device.size(1 << 19, 1 << 14) // values // 2, 2 * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    got = host(rf.dequantize(rf.QuantizedTensor(device(data), kind)))
    assert np.array_equal(np.isnan(got), np.isnan(expected))
    assert_same_bits(got[~np.isnan(got)], expected[~np.isnan(got)])


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ3_XXS", "MXFP4"])
def test_table_at_an_odd_address_with_gaps(device, name):
    raw = GOLDEN[f"{name}.raw"]
    room = np.zeros((32, raw.shape[1] + 3), np.uint8)
    room[::2, 1:-2] = raw
    table = rf.QuantizedTensor(device(room[::2, 1:-2]), name)
    assert_same_bits(rf.get_rows(table, [3, 14]), GOLDEN[f"{name}.f32"][[3, 14]])


def test_bytes_that_are_not_neighbours(device):
    table = rf.QuantizedTensor(device(np.asfortranarray(GOLDEN["Q8_0.raw"])), "q8_0")
    assert_same_bits(rf.dequantize(table), GOLDEN["Q8_0.f32"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense_tables(device, random, dtype):
    for width in (24, 37):
        table, ids = draw(random, (11, width), dtype), random.integers(11, size=(2, 5))
        assert_same_bits(rf.get_rows(device(table), device(ids)), table[ids])
    assert_same_bits(rf.get_rows(device(table.T), device(ids)), table.T[ids])
    assert_same_bits(rf.dequantize(device(table)), table)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_ids_of_any_integer_type_and_stride(device, random, dtype):
    table, ids = (
        draw(random, (100, 8)),
        scrambled(random, random.integers(100, size=(3, 7), dtype=dtype)),
    )
    assert_same_bits(rf.get_rows(device(table), device(ids)), table[ids])


def test_ids_as_lists_and_numbers(device, random):
    table = draw(random, (5, 3))
    assert_same_bits(rf.get_rows(device(table), [[4], [0]]), table[[[4], [0]]])
    assert_same_bits(rf.get_rows(device(table), 2), table[2])
    assert host(rf.get_rows(device(table), [])).shape == (0, 3)
    assert host(rf.get_rows(device(table[:, :0]), [1])).shape == (1, 0)


def test_batched_tables(device, random):
    table = rf.QuantizedTensor(device(GOLDEN["Q4_0.raw"].reshape(2, 2, 4, -1)), "Q4_0")
    values, ids = GOLDEN["Q4_0.f32"].reshape(2, 2, 4, -1), random.integers(4, size=(2, 2, 3))
    expected = np.take_along_axis(values, ids[..., None], 2)
    assert_same_bits(rf.get_rows(table, device(ids)), expected)
    assert_same_bits(rf.get_rows(device(values), device(ids)), expected)
    assert_same_bits(rf.dequantize(table), values)


def test_more_ids_than_a_grid_axis_holds(device, random):
    table, ids = draw(random, (9, 4)), random.integers(9, size=device.size(70_000, 3000))
    assert_same_bits(rf.get_rows(device(table), device(ids)), table[ids])


def test_post_and_strided_out(device, random):
    table, values = golden(device, "Q5_K")
    ids, position, scale = [1, 0, 4], draw(random, (3, 512)), draw(random, (3, 1))
    room = device(np.zeros((3, 1024), np.float32))
    out, operands = room[:, ::2], (device(scale), device(position), 0.5)
    result = rf.get_rows(
        table, ids, out=out, post=lambda y, s, p, c: y * s + p * c, operands=operands
    )
    assert result is out
    assert_close(out, values[ids] * scale + position * 0.5)
    assert not host(room)[:, 1::2].any()


@pytest.mark.parametrize("width", [2, 3, 4])
def test_dense_values_keep_their_memory_order(device, random, width):
    x, scale = draw(random, (70, width)).T, draw(random, (width, 1))
    got = rf.dequantize(device(x), post=lambda y, s: y * s, operands=(device(scale),))
    assert_same_bits(got, x * scale)
    assert host(got).strides == x.strides


def test_out_may_be_the_table(device):
    table = device.floats([[1, 2], [3, 4], [5, 6]])
    rf.get_rows(table, [2, 0, 1], out=table)
    assert host(table).tolist() == [[5, 6], [1, 2], [3, 4]]


@pytest.mark.parametrize("bad", [3, -1, 2**40, -(2**32)])
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int16], ids=str)
def test_bad_id(device, bad, dtype):
    table, ids = device(np.ones((3, 8), dtype)), device([0, bad, 2])
    out = device(np.full((3, 8), 7, dtype))
    if not device.is_gpu:
        with pytest.raises(IndexError, match=f"got {bad}, expected 0 <= id < 3"):
            rf.get_rows(table, ids, out=out)
        assert (out == 7).all()
        return
    rf.get_rows(table, ids, out=out)
    with pytest.raises(IndexError, match="out of range"):
        rf.synchronize()
    fill = 0 if dtype == np.int16 else np.nan
    assert_close(out, np.array([[1] * 8, [fill] * 8, [1] * 8]))
    assert_close(rf.get_rows(table, device([1])), np.ones((1, 8)))
    rf.synchronize()


def test_bad_id_on_a_gpu_stops_the_next_lookup(device):
    if not device.is_gpu:
        pytest.skip("the CPU raises at once")
    table, _ = golden(device, "Q4_0")
    assert np.isnan(host(rf.get_rows(table, device([16])))).all()
    with pytest.raises(IndexError):
        rf.get_rows(table, device([0]))
    rf.synchronize()


def test_host_ids_are_checked_before_upload(cuda):
    table = cuda(np.ones((3, 8), np.float32))
    for ids in ([3], np.array([-1]), torch.tensor([7])):
        with pytest.raises(IndexError, match="expected 0 <= id < 3"):
            rf.get_rows(table, ids)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: rf.QuantizedTensor(np.zeros((2, 19), np.uint8), "Q4_0"),
            ValueError,
            "whole number",
        ),
        (lambda: rf.QuantizedTensor(np.zeros((2, 18), np.uint8), "Q9_9"), ValueError, "Q9_9"),
        (lambda: rf.QuantizedTensor(np.zeros((2, 18), np.int8), "Q4_0"), TypeError, "uint8"),
        (lambda: rf.QuantizedTensor(bytes(18), "Q4_0"), TypeError, "data"),
        (
            lambda: rf.QuantizedTensor(np.zeros(18, np.uint8), "Q4_0", layout="x"),
            ValueError,
            "layout",
        ),
        (lambda: rf.get_rows(np.ones((2, 2)), [0.5]), TypeError, "ids"),
        (lambda: rf.get_rows(np.ones((2, 2)), [True]), TypeError, "ids"),
        (lambda: rf.get_rows(np.ones(2), [0]), ValueError, "table"),
        (lambda: rf.get_rows(np.ones((0, 2)), [0]), IndexError, "no rows"),
        (lambda: rf.get_rows(np.ones((2, 2, 2)), [[0]] * 3), ValueError, "ids"),
        (lambda: rf.get_rows(np.ones((2, 2)), np.uint64([2**63])), IndexError, str(2**63)),
        (lambda: rf.get_rows(np.ones((2, 2)), [0], out=np.ones((2, 2))), ValueError, "out"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_quantized_tensor_attributes():
    raw = GOLDEN["Q4_K.raw"]
    table = rf.QuantizedTensor(raw, "Q4_K")
    assert (table.format, table.layout, table.nbytes, table.device) == (
        "Q4_K",
        "blocks",
        raw.size,
        "cpu",
    )
    assert np.shares_memory(table[2:5].data, raw)
    assert_same_bits(rf.dequantize(table[2:5]), GOLDEN["Q4_K.f32"][2:5])
    assert isinstance(table.to("cpu").data, torch.Tensor)
    assert isinstance(rf.get_rows(table.to("cpu"), [1]), torch.Tensor)
    assert isinstance(rf.get_rows(table, torch.tensor([1])), torch.Tensor)
    assert isinstance(rf.get_rows(table, [1]), np.ndarray)


@pytest.mark.parametrize("name", NAMES)
def test_planar_layout(device, name):
    table, values = golden(device, name)
    planar = table.with_layout("planar")
    assert (planar.shape, planar.data.shape) == (table.shape, table.data.shape)
    assert_same_bits(planar.with_layout("blocks").data, table.data)
    assert_same_bits(rf.get_rows(planar, [15, 2, 8]), values[[15, 2, 8]])


@pytest.mark.parametrize(
    ("name", "planes"),
    [
        ("Q4_0", [(2, 18), (0, 2)]),
        ("Q8_0", [(2, 34), (0, 2)]),
        ("Q2_K", [(16, 80), (0, 16), (80, 84)]),
        ("Q3_K", [(32, 96), (0, 32), (96, 108), (108, 110)]),
        ("Q4_K", [(16, 144), (4, 16), (0, 4)]),
        ("Q5_K", [(48, 176), (16, 48), (4, 16), (0, 4)]),
        ("Q6_K", [(0, 128), (128, 192), (192, 208), (208, 210)]),
        ("IQ3_XXS", [(2, 98), (0, 2)]),
    ],
)
def test_planes_are_in_ggml_order(name, planes):
    raw = GOLDEN[f"{name}.raw"]
    blocks = raw.reshape(-1, max(stop for _, stop in planes))
    expected = np.concatenate([blocks[:, start:stop].ravel() for start, stop in planes])
    assert_same_bits(rf.QuantizedTensor(raw, name).with_layout("planar").data.ravel(), expected)


def test_planar_slices_and_batches(device):
    table, values = golden(device, "Q6_K")
    planar = table.with_layout("planar")
    for rows in (slice(3, 8), slice(None, None, -3), slice(4, 4), -1):
        assert_same_bits(rf.dequantize(planar[rows]), values[rows])
    stack = rf.QuantizedTensor(table.data.reshape(4, 4, -1), "Q6_K").with_layout("planar")
    assert_same_bits(rf.dequantize(stack[1:3]), values.reshape(4, 4, -1)[1:3])
    assert_same_bits(rf.get_rows(stack, [[0], [1], [2], [3]]), values[::5, None])
