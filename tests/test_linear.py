"""Products with tables, against float64 on the values that ggml decodes."""

import importlib
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from devices import BF16, GPU, Device, assert_close, assert_same_bits, draw, host, scrambled, wide
from test_rows import GOLDEN, NAMES

import rowfold as rf
from rowfold.numerics.factors import factored, runs_of
from rowfold.numerics.formats import FORMATS
from rowfold.operations.linear import Linear
from rowfold.runtime import calls
from rowfold.runtime.devices import backend_for
from rowfold.runtime.libraries import device_of


def sample(device, random, name, rows, width):
    """A table of ggml's blocks in a random order, and its values. Sums of them are finite."""
    if name not in FORMATS:
        values = draw(random, (rows, width), BF16 if name == "bfloat16" else name)
        return device(values), wide(values)
    format = FORMATS[name]
    values = GOLDEN[f"{name}.f32"].reshape(-1, format.values)
    picks = random.choice(np.flatnonzero(abs(values).max(1) < 1e30), (rows, width // format.values))
    data = GOLDEN[f"{name}.raw"].reshape(-1, format.block_bytes)[picks].reshape(rows, -1)
    return rf.QuantizedTensor(device(data), name), wide(values[picks].reshape(rows, -1))


def assert_product(got, x, values, bias=0, dtype=np.float32, ulps=4):
    """Each row is held to its own scale, since those of the blocks differ widely."""
    x, got = wide(x), host(got)
    expected, scales = x @ values.T + bias, abs(x) @ abs(values).T + abs(bias)
    assert got.shape == expected.shape
    for row in range(len(values)):
        assert_close(got[..., row], expected[..., row], dtype, scales[..., row].max(), ulps)


@pytest.fixture
def backend(device):
    yield backend_for(device_of(device.floats([0])))
    calls.forget_plans()


@pytest.fixture
def small_panels(backend, monkeypatch):
    """Four vectors are then many, and a panel has three rows of 256 floats."""
    limits = backend.dot_limits._replace(quantized_vectors=3, dense_vectors=3, panel_bytes=3072)
    monkeypatch.setattr(backend, "dot_limits", limits)
    calls.forget_plans()


@pytest.fixture
def dot_kernels(backend, monkeypatch):
    """The work that is planned for the dot kernel from now on."""
    planned, plan = [], backend.dots
    monkeypatch.setattr(backend, "dots", lambda job, work: planned.append(work) or plan(job, work))
    calls.forget_plans()
    return planned


@pytest.mark.parametrize("name", NAMES)
def test_every_format(device, random, name):
    table, values = sample(device, random, name, 7, 1280)
    table = table.with_layout("planar") if NAMES.index(name) % 4 == 1 else table
    x = draw(random, (3, 1280))
    assert_product(rf.linear(device(x), table), x, values)


@pytest.fixture
def float_products(monkeypatch):
    """The CPU then works as it does without integer dot products."""
    monkeypatch.setattr("rowfold.cpu.kernels.dots.SPAN", math.inf)
    calls.forget_plans()
    yield
    calls.forget_plans()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("float_products")
def test_every_format_by_float_products(random, name):
    table, values = sample(Device("cpu"), random, name, 7, 1280)
    x = draw(random, (3, 1280))
    assert_product(rf.linear(x, table), x, values)


@pytest.mark.parametrize("name", ["Q1_0", "Q5_1", "Q8_0", "NVFP4"])
def test_rows_that_end_within_a_span(random, name):
    for whole in (256, 1024, 4096):  # a span, a stretch and a tile
        table, values = sample(Device("cpu"), random, name, 7, whole + FORMATS[name].values)
        x = draw(random, (3, values.shape[1]))
        assert_product(rf.linear(x, table), x, values)


@pytest.mark.parametrize(("name", "byte"), [("Q4_1", 255), ("Q5_0", 0), ("Q8_0", 128)])
def test_the_largest_codes_times_any_mantissa(name, byte):
    data = np.full((7, 8, FORMATS[name].block_bytes), byte, np.uint8)
    data[..., :2] = 0, 60
    data[..., 2 : 4 if name == "Q4_1" else 2] = 0
    table = rf.QuantizedTensor(data.reshape(7, -1), name)
    sizes = np.float32([*(2 - 2.0 ** -np.arange(24)), 1e-36, 1e-42, 0])
    for x in np.multiply.outer(np.r_[sizes, -sizes], np.ones((3, 256), np.float32)):
        assert_product(rf.linear(x, table), x, wide(rf.dequantize(table)), ulps=8)


def test_a_huge_number_blurs_no_other_block(random):
    weights, x = draw(random, (7, 256)), draw(random, (3, 256))
    weights[:, 32:64], x[:, 40] = 0, 1e20
    table = rf.quantize(weights, "Q8_0")
    assert_product(rf.linear(x, table), x, wide(rf.dequantize(table)))


def test_infinities_that_cancel_give_nan():
    data = np.tile(np.uint8([0, 60, *range(1, 33)]), (7, 8))
    x = np.ones((3, 256), np.float32)
    x[0, :2], x[1, :2], x[2, 1] = (np.inf, -np.inf), (np.inf, np.nan), np.inf
    got = rf.linear(x, rf.QuantizedTensor(data, "Q8_0"))
    np.testing.assert_array_equal(got, np.repeat([[np.nan], [np.nan], [np.inf]], 7, 1))


@pytest.fixture
def nvidia(device, backend, monkeypatch):
    """The interpreter then runs the code for sm_80, instruction by instruction."""
    if device.name == "interpreter":
        ptx = importlib.import_module("ptx")
        monkeypatch.setattr(backend.driver, "target", SimpleNamespace(backend="cuda", arch=80))
        monkeypatch.setattr(backend, "_kernels", {})
        monkeypatch.setattr(ptx.tl, "inline_asm_elementwise", ptx.inline_asm, raising=False)
        monkeypatch.setattr("interpreter.check_with_triton", lambda program: None)  # it is for AMD


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", [GPU], indirect=True)
@pytest.mark.usefixtures("nvidia")
def test_tensor_cores(device, random, name):
    dtype = (BF16, np.float16)[NAMES.index(name) % 2]
    table, values = sample(device, random, name, 19, 3 * FORMATS[name].values)
    x = draw(random, (3, values.shape[1]), dtype)
    assert_product(rf.linear(device(x), table, out_dtype=np.float32), x, values, ulps=8)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", [GPU], indirect=True)
@pytest.mark.usefixtures("nvidia")
def test_blocks_at_every_place_in_an_aligned_piece(device, random, name):
    """The table's ends are then aligned to 16, 8 or 4 bytes, which bounds the width of its loads."""
    table, values = sample(device, random, name, 48, 3 * FORMATS[name].values)
    x = draw(random, (2, values.shape[1]), BF16)
    for first in (0, (8, 4)[NAMES.index(name) % 2]):
        got = rf.linear(device(x), table[first:], out_dtype=np.float32)
        assert_product(got, x, values[first:], ulps=8)


@pytest.mark.parametrize(("name", "dtype"), [("Q8_0", "f"), ("Q4_K", "f"), ("Q4_K", BF16)])
@pytest.mark.usefixtures("nvidia")
def test_huge_vectors_overflow_no_sooner_than_their_products(device, random, name, dtype):
    table = rf.quantize(draw(random, (19, 1280)) / 1024, name)
    x = abs(draw(random, (3, 1280))).clip(0, 3) * np.float32([[1e38], [1e-30], [-3e36]])
    x, values = x.astype(dtype), wide(rf.dequantize(table))
    got = rf.linear(device(x), table.with_data(device(table.data)), out_dtype=np.float32)
    for vector, products in zip(x, host(got), strict=True):
        assert_product(products, vector, values, ulps=8)


def test_scales_and_minima_leave_the_sum():
    def runs(name):
        format = factored(FORMATS[name])
        return [runs_of(format)[node] for node in format.formula.outputs[1:]]

    assert min(min(runs(name)) for name in NAMES) >= 8
    assert all(factored(f).scale != factored(f).code for f in FORMATS.values())
    expected = {"Q1_0": [128], "Q4_K": [32, 32], "Q6_K": [16], "IQ2_XS": [16], "IQ1_M": [16, 8]}
    assert {name: runs(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "shape", "rows", "dtype"),
    [
        ("Q4_1", (96,), 131, np.float32),
        ("Q4_1", (5, 1, 160), 7, BF16),
        ("Q8_0", (2, 96), 5, np.float64),
        ("bfloat16", (2, 200), 19, BF16),
        ("float16", (1, 37), 6, np.float32),
    ],
)
def test_odd_shapes_with_a_bias(device, random, name, shape, rows, dtype):
    table, values = sample(device, random, name, rows, shape[-1])
    x, bias = draw(random, shape, dtype), draw(random, rows)
    assert_product(rf.linear(device(x), table, device(bias)), x, values, bias, dtype)


def test_strided_arguments_and_out(device, random):
    table, values = sample(device, random, "Q4_0", 10, 64)
    x, out = scrambled(random, draw(random, (2, 3, 64))), device(np.zeros((5, 3, 2), np.float32).T)
    assert rf.linear(device(x), table[::2], out=out) is out
    assert_product(out, x, values[::2])
    columns = draw(random, (64, 9))
    assert_product(rf.linear(device(x[0, 0]), device(columns.T)), x[0, 0], wide(columns.T))


def test_out_may_be_x(device, random):
    table, values = sample(device, random, "float32", 40, 40)
    x = draw(random, 40)
    both = device(x.copy())
    assert_product(rf.linear(both, table, out=both), x, values)


def test_long_rows_stay_accurate(random):
    codes = np.tile(np.uint8([0, 60, *[3] * 32]), (2, 1 << 15))  # a million threes
    x = np.full((3, 1 << 20), 0.1, np.float32)
    got = rf.linear(x, rf.QuantizedTensor(codes, "Q8_0"))
    assert_close(got, np.full((3, 2), 3 * wide(x[0]).sum()), ulps=16)


def test_bits_depend_on_neither_threads_nor_batch(random):
    table, _ = sample(Device("cpu"), random, "Q4_K", 300, 5120)
    x, threads = draw(random, (3, 5120)), rf.get_num_threads()
    together = rf.linear(x, table)
    try:
        rf.set_num_threads(1)
        assert_same_bits(rf.linear(x, table), together)
        assert_same_bits(rf.linear(x[1], table), together[1])
    finally:
        rf.set_num_threads(threads)


@pytest.mark.parametrize("blocks", [3, 9])
def test_what_is_not_finite_stays_in_its_row_or_vector(device, blocks):
    data = np.tile(
        np.uint8([0, 60, *[2] * 32]), (5, blocks)
    )  # twos, in a row that leaves lanes idle
    data[3, 69] = 0x7E  # a scale of NaN
    x, expected = np.ones((3, 32 * blocks), np.float32), np.full((3, 5), 64.0 * blocks)
    x[0, 95], x[2, 0], expected[0], expected[2], expected[:, 3] = (
        -np.inf,
        np.nan,
        -np.inf,
        np.nan,
        np.nan,
    )
    got = rf.linear(device(x), rf.QuantizedTensor(device(data), "Q8_0"))
    np.testing.assert_array_equal(host(got), expected)


@pytest.mark.parametrize(
    ("batch", "rows", "width"), [(0, 3, 32), (2, 0, 32), (2, 3, 0), (200, 3, 0)]
)
def test_empty(device, batch, rows, width):
    table = rf.QuantizedTensor(device(np.zeros((rows, width // 32 * 34), np.uint8)), "Q8_0")
    got = rf.linear(device.floats(np.ones((batch, width))), table, device.floats(np.ones(rows)))
    assert_same_bits(got, np.ones((batch, rows), np.float32))


@pytest.mark.usefixtures("small_panels")
@pytest.mark.parametrize("name", ["Q4_K", "bfloat16", "float32"])
def test_many_vectors_go_by_panels(device, random, dot_kernels, name):
    table, values = sample(device, random, name, 8, 256)
    table = table.with_layout("planar") if name in FORMATS else table
    x, bias = draw(random, (2, 3, 256)), draw(random, 8)
    assert_product(rf.linear(device(x), table, device(bias)), x, values, bias)
    out = device(np.zeros((2, 3, 8), BF16))
    assert rf.linear(device(x), table, out=out) is out
    assert_product(out, x, values, dtype=BF16)
    assert not dot_kernels


@pytest.mark.usefixtures("small_panels")
def test_panels_are_planned_once_and_the_plan_holds_no_data(device, random, monkeypatch):
    for _ in range(2):
        table, values = sample(device, random, "Q4_K", 8, 256)
        x, bias = draw(random, (2, 3, 256)), draw(random, 8)
        assert_product(rf.linear(device(x), table, device(bias)), x, values, bias)
        monkeypatch.setattr(Linear, "by_library", lambda *_: pytest.fail("planned again"))


@pytest.mark.parametrize("batch", [1, 200])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"x": x[:, :31]}, ValueError, r"x: got shape .*expected \(\.\.\., 32\)"),
        (lambda x: {"x": x.astype(int)}, TypeError, "x: got dtype int64"),
        (lambda x: {"table": x[0]}, ValueError, r"table: got shape \(32,\)"),
        (lambda x: {"table": x * 1j}, TypeError, "table: got dtype complex"),
        (lambda x: {"table": None}, TypeError, "table: got None"),
        (lambda x: {"bias": x[0]}, ValueError, r"bias: got shape \(32,\), expected \(3,\)"),
        (lambda x: {"bias": 1.0}, ValueError, r"bias: got shape \(\)"),
        (lambda x: {"out": x.copy()}, ValueError, "out: got shape"),
    ],
)
def test_bad_arguments(batch, change, error, message):
    x, table = np.ones((batch, 32), "f"), rf.QuantizedTensor(np.zeros((3, 34), np.uint8), "Q8_0")
    with pytest.raises(error, match=message):
        rf.linear(**{"x": x, "table": table} | change(x))


FUSED = {
    "sum": (lambda t, ids, q: rf.sum(rf.get_rows(t, ids) * q[0], -1), lambda w, q: w @ q[0]),
    "own rows for each query": (
        lambda t, ids, q: rf.vecdot(q[:, None], rf.get_rows(t, ids)),
        lambda w, q: np.einsum("brc,bc->br", w, q),
    ),
    "computed query": (
        lambda t, ids, q: -rf.sum(q[0] * q[1] * rf.get_rows(t, ids), -1),
        lambda w, q: -(w * q[0] * q[1]).sum(-1),
    ),
}


@pytest.mark.parametrize(
    ("name", "case"), [*(("Q4_0", case) for case in FUSED), ("float16", "sum")]
)
def test_fused_products_of_rows_use_the_dot_kernel(device, random, dot_kernels, name, case):
    function, reference = FUSED[case]
    table, values = sample(device, random, name, 9, 64)
    ids, q = random.integers(0, 9, (2, 5)), draw(random, (2, 64))
    got = rf.fuse(function)(table, device(ids), device(q))
    assert_close(got, reference(values[ids], wide(q)), scale=abs(values).sum(1).max())
    assert dot_kernels


@pytest.mark.parametrize("name", ["Q8_0", "float16"])
def test_fused_products_of_parts_of_rows(device, random, dot_kernels, name):
    table, values = sample(device, random, name, 9, 96)
    ids, q = random.integers(0, 9, 5), draw(random, 32)
    heads = rf.fuse(lambda t, ids, q: rf.sum(rf.get_rows(t, ids).reshape(5, 3, 32) * q, -1))
    assert_product(heads(table, device(ids), device(q)).reshape(-1), q, values[ids].reshape(15, 32))
    middle = rf.fuse(lambda t, q: rf.sum(rf.dequantize(t)[:, 32:64] * q, -1))
    assert_product(middle(table, device(q)), q, values[:, 32:64])
    assert dot_kernels


@pytest.mark.skipif(GPU == "cuda", reason="watches the interpreter's loads")
@pytest.mark.parametrize("name", ["Q4_0", "Q6_K", "MXFP4"])
@pytest.mark.parametrize(
    ("start", "rows", "step"),
    [(0, 16, 1), (0, 15, 1), (0, 12, 1), (4, 16, 1), (8, 16, 1), (14, 10, -1)],
)
@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_no_load_leaves_the_table(device, random, monkeypatch, name, start, rows, step):
    table, values = sample(device, random, name, rows, FORMATS[name].values)
    room = torch.zeros(table.nbytes + 128, dtype=torch.uint8)
    own = room[64 + start :][: table.nbytes].view(rows, -1).copy_(torch.as_tensor(table.data))
    language = importlib.import_module("numpy_triton")

    def watched(pointers, *args, load=language.load, **options):
        at = pointers.data - own.data_ptr()
        at = at[(at >= -32) & (at < table.nbytes + 32)]
        assert ((at >= 0) & (at + pointers.element.itemsize <= table.nbytes)).all()
        return load(pointers, *args, **options)

    monkeypatch.setattr(language, "load", watched)
    table = table.with_data(own if step > 0 else own.numpy()[::step])
    convert = torch.as_tensor if step > 0 else np.asarray
    x, ids, values = draw(random, (1, values.shape[1])), np.arange(rows), values[::step]
    assert_product(rf.linear(convert(x), table), x, values)
    assert_product(rf.fuse(FUSED["sum"][0])(table, convert(ids), convert(x)), x[0], values)


@pytest.mark.parametrize("device", [GPU], indirect=True)
@pytest.mark.usefixtures("nvidia")
def test_fused_products_of_rows_on_tensor_cores(device, random):
    table, values = sample(device, random, "Q5_K", 9, 512)
    ids, q = random.integers(0, 9, (2, 21)), draw(random, (2, 512), BF16)
    got = rf.fuse(FUSED["own rows for each query"][0])(table, device(ids), device(q))
    for own, query, rows in zip(host(got), q, values[ids], strict=True):
        assert_product(own, query, rows, ulps=8)


def test_fused_products_of_a_whole_table(device, random, dot_kernels):
    table, values = sample(device, random, "Q4_0", 9, 64)
    q = draw(random, (2, 64))
    every = rf.fuse(lambda table, q: rf.sum(rf.dequantize(table)[:, None] * q, -1))
    assert_product(host(every(table, device(q))).T, q, values)
    assert dot_kernels
    dot_kernels.clear()
    squares = rf.fuse(lambda table, q: rf.sum((rows := rf.dequantize(table)) * (rows * q[0]), -1))
    assert_product(squares(table, device(q)), q[0], values**2)
    assert not dot_kernels


def test_a_bad_id_in_a_fused_product(device, random):
    table, values = sample(device, random, "Q4_0", 9, 64)
    ids, q = np.array([[3, 9, 5, 0, 1]] * 2), draw(random, (2, 64))
    with pytest.raises(IndexError):
        got = host(rf.fuse(FUSED["sum"][0])(table, device(ids), device(q)))
        assert (np.isnan(got) == (ids == 9)).all()
        assert_product(got[0, 2:], q[0], values[[5, 0, 1]])
        rf.synchronize()


def test_linear_in_a_fused_function(device, random):
    (gate, of_gate), (up, of_up) = (sample(device, random, "float32", 6, 64) for _ in range(2))
    x = draw(random, 64)
    gated = rf.fuse(lambda x, gate, up: rf.math.relu(rf.linear(2 * x, gate)) * rf.linear(x, up))
    expected = np.maximum(of_gate @ (2 * x), 0) * (of_up @ x)
    assert_close(gated(device(x), gate, up), expected, ulps=32)
    assert len(gated.explain(device(x), gate, up).splitlines()) == 3


@pytest.mark.usefixtures("small_panels")
@pytest.mark.parametrize("name", ["Q4_K", "float32"])
def test_gradients(device, random, name):
    table, values = sample(device, random, name, 8, 256)
    x, bias, grad = (draw(random, shape) for shape in ((2, 3, 256), 8, (2, 3, 8)))
    leaves = [torch.tensor(a, device=device.torch_device, requires_grad=True) for a in (x, bias)]
    if name not in FORMATS:
        leaves.append(table := torch.as_tensor(table).requires_grad_())
    y = rf.linear(leaves[0], table, leaves[1]).mul_(2)
    dx, dbias, *dtable = torch.autograd.grad(y, leaves, torch.tensor(grad / 2, device=y.device))
    assert_product(dx, grad, values.T)
    assert_close(dbias, wide(grad).sum((0, 1)))
    for each in dtable:
        assert_close(each, wide(grad).reshape(6, 8).T @ wide(x).reshape(6, 256))


def test_compiled_and_exported_for_any_batch(random):
    table, values = sample(Device("cpu"), random, "Q4_K", 8, 256)
    table = table.to("cpu")

    class Head(torch.nn.Module):
        def forward(self, x):
            return rf.linear(x, table)

    compiled = torch.compile(Head(), backend="aot_eager", fullgraph=True, dynamic=True)
    batch = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(Head(), (torch.ones(3, 256),), dynamic_shapes=batch).module()
    for count in (3, 150):
        x = torch.tensor(draw(random, (count, 256)), requires_grad=True)
        assert_product(exported(x.detach()), x, values)
        assert_product(y := compiled(x), x, values)
        y.sum().backward()
        assert_product(x.grad, np.ones(y.shape), values.T)
