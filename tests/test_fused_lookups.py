"""Looked-up and decoded rows as the loads of each kind of kernel."""

import numpy as np
import pytest
from devices import BF16, assert_close, assert_same_bits, draw, host, scrambled, wide
from test_rows import GOLDEN, NAMES

import rowfold as rf


def rms_of(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


# What each program does with the rows, and the same in NumPy.
PROGRAMS = {
    "norm": (rf.rms_norm, rms_of),
    "sum along": (lambda x: rf.sum(x, -1), lambda x: x.sum(-1)),
    "variance across": (lambda x: rf.var(x, 1), lambda x: x.var(1)),
    "largest of all": (lambda x: rf.argmax(x), lambda x: x.argmax()),
    "scan along": (lambda x: rf.cumulative_sum(x, -1), lambda x: x.cumsum(-1)),
    "scan across": (lambda x: rf.cumulative_sum(x, 1), lambda x: x.cumsum(1)),
    "scan backward": (
        lambda x: rf.cumulative_sum(x, -1, reverse=True),
        lambda x: x[..., ::-1].cumsum(-1)[..., ::-1],
    ),
    "first half": (lambda x: rf.max(x[..., :100], -1), lambda x: x[..., :100].max(-1)),
    "odd slice": (lambda x: rf.max(x[..., 3:90:2], -1), lambda x: x[..., 3:90:2].max(-1)),
    "one column": (lambda x: x[..., 77] * 2, lambda x: x[..., 77] * 2),
    "two results": (
        lambda x: (x + 1, x * 2)[1] - (x + 1)[:, ::-1],
        lambda x: x * 2 - (x + 1)[:, ::-1],
    ),
}


def run(device, program, table, ids):
    function = rf.fuse(lambda table, ids: program(rf.get_rows(table, ids)))
    assert len(function.explain(table, device(ids)).splitlines()) == 1
    return function(table, device(ids))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("kind", ["dense", "Q4_K"])
def test_rows_are_loads_of_every_kernel(device, random, kind, name):
    program, reference = PROGRAMS[name]
    ids = scrambled(random, random.integers(0, 16, (3, 19), np.int32))
    if kind == "dense":
        values = draw(random, (16, 131))
        table = device(values)
    else:
        table, values = rf.QuantizedTensor(device(GOLDEN["Q4_K.raw"]), kind), GOLDEN["Q4_K.f32"]
    assert_close(run(device, program, table, ids), reference(wide(values)[ids]), ulps=16)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_is_a_load(device, name):
    layout = "planar" if NAMES.index(name) % 2 else "blocks"
    table = rf.QuantizedTensor(device(GOLDEN[f"{name}.raw"]), name).with_layout(layout)
    ids = np.array([15, 0, 9])
    both = rf.fuse(lambda table, ids: (rows := rf.get_rows(table, ids), -rows))
    rows, negated = both(table, device(ids))
    assert_same_bits(rows, GOLDEN[f"{name}.f32"][ids])
    assert_same_bits(negated, -GOLDEN[f"{name}.f32"][ids])


def test_a_whole_table_in_batches_is_a_load(device, random):
    raw, values = (GOLDEN[f"Q5_1.{part}"].reshape(2, 8, -1) for part in ("raw", "f32"))
    table, query = rf.QuantizedTensor(device(raw), "Q5_1").with_layout("planar"), draw(random, 512)
    farthest = rf.fuse(lambda table, query: rf.max(abs(rf.dequantize(table) - query), -1))
    assert_close(farthest(table, device(query)), abs(wide(values) - query).max(-1))


def test_three_tables_and_a_norm_are_one_kernel(device, random):
    words, places, kinds = (draw(random, (rows, 96), BF16) for rows in (50, 7, 2))
    ids = random.integers(0, 50, (4, 7)), np.arange(7), random.integers(0, 2, (4, 1), np.uint8)

    @rf.fuse
    def embedded(words, places, kinds, *ids):
        return rf.rms_norm(sum(map(rf.get_rows, (words, places, kinds), ids)))

    arguments = [*map(device, (words, places, kinds, *ids))]
    assert len(embedded.explain(*arguments).splitlines()) == 1
    expected = rms_of(wide(words)[ids[0]] + wide(places)[ids[1]] + wide(kinds)[ids[2]])
    assert_close(embedded(*arguments), expected, BF16)


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.int8])
def test_narrow_rows_are_gathered(device, random, dtype):
    table, ids = draw(random, (40, 1), dtype), random.integers(0, 40, 1003)
    got = run(device, lambda x: x[:, 0] + x[::-1, 0], device(table), ids)
    with np.errstate(over="ignore"):
        assert_close(got, table[ids, 0] + table[ids[::-1], 0], dtype)


@pytest.mark.parametrize("kind", ["dense", "Q8_0"])
@pytest.mark.parametrize("bad", [16, -1, 2**40])
def test_a_bad_id_is_reported(device, kind, bad):
    values, ids = GOLDEN["Q8_0.f32"], np.array([3, bad, 5])
    table = (
        device(values) if kind == "dense" else rf.QuantizedTensor(device(GOLDEN["Q8_0.raw"]), kind)
    )
    with pytest.raises(IndexError):
        got = host(run(device, lambda x: rf.max(x, -1), table, ids))
        np.testing.assert_array_equal(got, [values[3].max(), np.nan, values[5].max()])
        rf.synchronize()


def test_what_lies_between_ids_is_no_id(device):
    room = np.full((5, 3), 10**6)
    room[:, 1] = [4, 0, 2, 2, 1]
    got = run(device, lambda x: rf.sum(x, 0), device(GOLDEN["Q8_0.f32"]), room[:, 1])
    rf.synchronize()
    assert_close(got, wide(GOLDEN["Q8_0.f32"])[room[:, 1]].sum(0))


def test_no_ids(device):
    total = rf.fuse(lambda table, ids: rf.sum(rf.get_rows(table, ids), 0))
    assert not host(total(device(GOLDEN["Q8_0.f32"]), device(np.zeros(0, int)))).any()


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_only_the_rows_picked_are_mapped(device, random, shape):
    table, scales, shift = (
        draw(random, (50, 40), np.int8),
        draw(random, (50, 1)),
        draw(random, (1, 40)),
    )
    ids = random.integers(0, 50, shape)
    picked = rf.fuse(lambda table, scales, shift, ids: rf.get_rows(table * scales + shift, ids))
    arguments = [*map(device, (table, scales, shift, ids))]
    (line,) = picked.explain(*arguments).splitlines()
    assert f"writes {160 * np.size(ids):,} bytes" in line
    assert_close(picked(*arguments), (table * wide(scales) + shift)[ids], np.float32)
