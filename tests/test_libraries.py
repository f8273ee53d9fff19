"""Arrays of every library in and out, however they are stored."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from devices import BF16, assert_close, assert_same_bits, draw
from test_rows import GOLDEN

import rowfold as rf


def test_odd_storage_gives_what_a_clean_copy_gives(random, tmp_path):
    x = draw(random, (5, 40))
    records = np.zeros(x.shape, [("tag", "u1"), ("value", "f4")])
    records["value"] = x
    shifted = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=x.shape)
    mapped[:] = x
    for function in (rf.layer_norm, lambda v: rf.sum(v, 1), lambda v: rf.cumulative_sum(v, 0)):
        for stored in (records["value"], x.astype(">f4"), shifted, mapped):
            assert_same_bits(function(stored), function(x))
        assert_same_bits(function(np.broadcast_to(x[0], x.shape)), function(np.tile(x[0], (5, 1))))
    for out in (records["value"], x.astype(">f4")):
        assert rf.cumulative_sum(x, 1, out=out) is out
        assert np.array_equal(out, rf.cumulative_sum(x, 1))


def test_lists_and_numbers_follow_the_other_arguments():
    assert rf.sum([[1, 2], [3, 4]], 0).tolist() == [4, 6]
    assert rf.sum(2.5) == 2.5 and isinstance(rf.sum(np.ones(2)), np.float64)
    assert isinstance(rf.rms_norm([3.0, 4.0], torch.ones(2)), torch.Tensor)
    assert rf.rms_norm(torch.ones(2), [2, 3], 1, eps=0).tolist() == [3, 4]
    assert rf.sum(np.ones(2), post=lambda y, z: y * z, operands=(1j,)) == 2j


def test_lazy_conjugates_and_negations():
    z = torch.tensor([1 + 2j, 3 + 4j])
    assert rf.sum(z.conj()) == 4 - 6j
    assert rf.sum(z.conj().imag) == -6 and rf.sum(z.imag) == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rf.sum(np.ma.array([1, 2])), TypeError, "masked"),
        (lambda: rf.sum(np.array(["a"])), TypeError, "x: got dtype"),
        (lambda: rf.sum("text"), TypeError, "x: got dtype"),
        (lambda: rf.sum(None), TypeError, "x: got None"),
        (lambda: rf.sum(np.ones(2), out_dtype="int3"), TypeError, "out_dtype"),
        (lambda: rf.sum(torch.ones(2, device="meta")), ValueError, "meta"),
        (lambda: rf.sum(torch.ones(2).to_sparse()), TypeError, "sparse"),
        (lambda: rf.rms_norm(np.ones(2), torch.ones(2, device="meta")), ValueError, "on meta"),
        (lambda: rf.rms_norm(np.ones(2), out=[0, 0]), TypeError, "out"),
        (lambda: rf.rms_norm(np.ones(2), out=np.frombuffer(bytes(16))), ValueError, "read-only"),
        (lambda: rf.rms_norm(torch.ones(2), out=torch.ones(1).expand(2)), ValueError, "overlap"),
        (lambda: rf.rms_norm(np.ones(2), eps=None), TypeError, "eps: got None"),
        (lambda: rf.vector_norm(np.ones(2), ord="fro"), TypeError, "ord: got 'fro'"),
        (lambda: rf.embedding_bag(np.eye(3), [[1, 2]], weights=2.0), ValueError, "weights"),
        (lambda: rf.embedding_bag(np.eye(3), [1, 2], 0), ValueError, "offsets"),
        (
            lambda: rf.sum(rf.QuantizedTensor(np.zeros((2, 18), "u1"), "Q4_0")),
            TypeError,
            "x: got a Q",
        ),
        (lambda: rf.sum(np.ones(2), post=np.exp), TypeError, "rf.math"),
        (lambda: rf.set_num_threads(0), ValueError, "threads"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_neighbours_are_not_disturbed():
    threads, x = torch.get_num_threads(), torch.ones(1 << 21)
    result, reference = rf.cumulative_sum(x), weakref.ref(x)
    for tensor in (x, result):
        tensor.untyped_storage().resize_(0)  # as FSDP does
    gc.disable()
    try:
        del x, tensor
        assert reference() is None
    finally:
        gc.enable()
    assert torch.get_num_threads() == threads


def test_freed_storage_is_refused_even_with_a_cached_plan():
    x = torch.ones(64)
    rf.sum(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="without storage"):
        rf.sum(x)


def test_jax(random):
    jax = pytest.importorskip("jax")
    values = draw(random, (300, 70))
    x = jax.numpy.asarray(values)
    for _ in range(3):  # the input is still being computed, and is dropped at once
        y = rf.cumulative_sum(jax.numpy.cos(x @ x.T), 1)
        assert isinstance(y, jax.Array) and y.device == x.device
        assert_close(np.asarray(y * 2), 2 * np.cumsum(np.asarray(jax.numpy.cos(x @ x.T), float), 1))
    assert_same_bits(np.asarray(rf.max(x.astype(BF16), 0)), values.astype(BF16).max(0))
    assert np.asarray(rf.argmax(x)) == values.argmax()
    table = rf.QuantizedTensor(jax.numpy.asarray(GOLDEN["Q4_0.raw"]), "Q4_0")
    assert_same_bits(np.asarray(rf.get_rows(table, [3])), GOLDEN["Q4_0.f32"][[3]])
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(rf.sum)(x)
    with pytest.raises(TypeError, match="out"):
        rf.rms_norm(x, out=x)


def test_cupy(cuda, random):
    cupy = pytest.importorskip("cupy")
    values = draw(random, (3000, 70))
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(values)
        for _ in range(200):
            x = -x
        y = rf.cumulative_sum(x[::-1, ::-1], 0)
        assert isinstance(y, cupy.ndarray)
        assert_close((y * 2).get(), 2 * np.cumsum(values[::-1, ::-1], 0, float))
        assert_close(rf.sum(x[::-1, ::-2], 1).get(), values[::-1, ::-2].sum(1, float))
        assert_same_bits(rf.get_rows(x[::-1], [0, 5]).get(), values[::-1][[0, 5]])
        assert rf.get_rows_backward(cupy.ones((2, 3)), [1, 1], 2).tolist() == [[0] * 3, [2] * 3]
        assert rf.layer_norm(x, out=x) is x
    with pytest.raises(ValueError, match="weight: got an array on cpu"):
        rf.rms_norm(x, values[0])


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_options_in_arrays_count_by_their_present_value(make):
    x, option = np.float32([[1, 2, 3], [4, 5, 6]]), make(0)
    for value in (0, 1):
        option[...] = value
        assert rf.sum(x, option).tolist() == rf.sum(x, (option,)).tolist() == x.sum(value).tolist()
        assert rf.embedding_bag(x, [[0, 1]], padding_idx=option).tolist() == [x[1 - value].tolist()]
        assert len(rf.get_rows_backward(x, [0, 0], option + 1)) == value + 1


def test_fused_and_elementwise_functions_on_jax_arrays(random):
    jax = pytest.importorskip("jax")
    values = draw(random, (5, 7))
    x, powers = jax.numpy.asarray(values), np.exp(values.astype(float))

    @rf.fuse
    def shares(x, scale):
        y = rf.math.exp(x) * scale
        return y / y.sum(-1, keepdims=True)

    expected = powers / powers.sum(-1, keepdims=True)
    for got, wanted in (
        (shares(x, 2.0), expected),
        (shares(x, 3.0), expected),
        (rf.softmax(x), expected),
        (rf.math.exp(x), powers),
        (rf.vecdot(x, x), np.vecdot(values, values)),
        (rf.astype(x, "int8"), values.astype("int8")),
        (rf.nanargmax(x, 1), values.argmax(1)),
    ):
        assert isinstance(got, jax.Array) and got.device == x.device
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    assert shares.explain(x, 2.0) == shares.explain(values, 2.0)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(shares)(x, 2.0)


def test_a_jax_weight_beside_a_tensor():
    jax = pytest.importorskip("jax")
    weight = jax.numpy.full(2, 3.0, device=jax.devices("cpu")[0])
    assert rf.rms_norm(torch.ones(2), weight, eps=0).equal(torch.full((2,), 3.0))


class Foreign:
    """Like an array of xarray, h5py, netCDF4 or polars."""

    dtype = "a type of its own"

    def __init__(self, values):
        self.values, self.shape, self.reads = values, values.shape, 0

    def __array__(self, dtype=None, copy=None):
        self.reads += 1
        return self.values


def test_foreign_arrays_are_read_once_and_not_copied():
    plus = rf.Monoid(lambda a, b: a + b, 0)
    for function in (rf.sum, lambda v: rf.reduce(v, plus)):
        x = Foreign(np.ones(1 << 19))
        function(x.values)
        tracemalloc.start()
        total, (_, peak) = function(x), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert total == 1 << 19 and x.reads == 1 and peak < x.values.nbytes / 2
    assert rf.scan(Foreign(np.arange(3)), plus).tolist() == [0, 1, 3]


@pytest.mark.parametrize("wrap", [lambda a: a, Foreign, lambda a: [a, a], lambda a: [Foreign(a)]])
def test_masks_are_never_dropped(wrap):
    values, ids = (wrap(np.ma.array([0, 1], kind, mask=[0, 1])) for kind in (np.float32, np.int64))
    trained = torch.ones(2, 2, requires_grad=True)
    for call in (
        lambda: rf.nanmean(values),
        lambda: rf.reduce(values, rf.Monoid(lambda a, b: a + b, 0)),
        lambda: rf.rms_norm(np.ones((2, 2)), values),
        lambda: rf.rms_norm(trained, values),
        lambda: rf.sum(trained, 0, post=lambda y, z: y * z, operands=(values,)),
        lambda: rf.get_rows(np.eye(2), ids),
        lambda: rf.get_rows(trained, ids),
        lambda: rf.embedding_bag(np.eye(2), ids, [0]),
    ):
        with pytest.raises(TypeError, match="masked"):
            call()
