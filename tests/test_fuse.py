"""`rf.fuse` as a decorator: its arguments, its results, what it captures and what it refuses."""

import collections
import functools
import gc
import math
import pickle
import queue
import random
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import rowfold as rf
from rowfold.fusion import fused, trace
from rowfold.runtime import calls

X = np.arange(24, dtype=np.float32).reshape(4, 6) / 4 - 2
SCALE, TABLE, OPTIONS = 2.0, np.ones(6, np.float32), SimpleNamespace(shift=1.0, axis=0)
THIS = sys.modules[__name__]


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each call that is traced."""
    seen, traced = [], fused.traced
    monkeypatch.setattr(fused, "traced", lambda *a, **k: seen.append(1) or traced(*a, **k))
    calls.forget_plans()
    return seen


def scaled(x):
    return x * SCALE


@rf.fuse
def doubled(x):
    return x * 2.0


def test_numbers_in_arithmetic_trace_nothing_new(traces):
    def body(x, scale, count, *, shift=0.5):
        if not isinstance(scale, float):
            raise TypeError
        return x * (rf.math.rsqrt(count) / -(scale**2)) + np.sqrt(shift) * x.shape[-1]

    f = rf.fuse(body)
    for scale, count, shift in [(2.0, 4, 1.0), (-3.0, 9, 4.0), (0.1, 2**40, 0.0)]:
        got, expected = (g(X, scale, count, shift=shift) for g in (f, body))
        assert got.dtype == expected.dtype
        assert_allclose(got, expected, rtol=1e-6)
    assert len(traces) == 1


def test_new_constants_and_lengths_compile_nothing_new(monkeypatch):
    from rowfold.cpu.runtime import compiler

    def run(scale, rows):
        x = np.ones((rows, 40), np.float32)
        return rf.fuse(lambda x: x * math.sqrt(scale) + len(x) * 7)(x)

    run(3.0, 50)
    monkeypatch.setattr(compiler, "_emitted", None)
    assert_allclose(run(16.0, 61), np.full((61, 40), 4 + 61 * 7))


def test_axes_sizes_conditions_and_options_specialise(traces):
    def body(x, axis, width, limit, negate, mode, dtype):
        y = rf.sum(x[:, :width], axis) * (limit if limit > 0 else 1.0)
        return rf.astype(-y if negate or mode == "minus" else y, dtype)

    f, first = rf.fuse(body), (0, 6, 2.0, False, None, np.float32)
    changes = [(0, 1), (1, 5), (2, -1.0), (3, True), (4, "minus"), (5, np.float64), (2, 3.0)]
    for _ in range(2):
        for place, value in [(0, 0), *changes]:
            args = (*first[:place], value, *first[place + 1 :])
            got, expected = f(X, *args), body(X, *args)
            assert got.dtype == expected.dtype
            assert_allclose(got, expected)
    assert len(traces) == len(changes)  # the last one takes the same branch as the first


def test_a_number_keeps_its_kind_and_sign():
    f, ints = rf.fuse(lambda x, n: x * n), np.array([3, -4], np.int8)
    for number in (2, 2.0, True, np.float32(2), np.int16(2), 2):
        assert f(ints, number).dtype == (ints * number).dtype
        assert_array_equal(f(ints, number), ints * number)
    with pytest.raises(OverflowError, match="300"):
        f(ints, 300)
    signed = rf.fuse(lambda x, n: x * math.copysign(1, n))
    assert [signed(X, zero)[0, 0] for zero in (0.0, -0.0)] == [-2, 2]
    divided = rf.fuse(lambda x, n: x * (1 / n))
    assert divided(X, 2)[0, 0] == -1
    with pytest.raises(ZeroDivisionError):
        divided(X, 0)


def test_changed_globals_take_effect_without_a_new_trace(traces, monkeypatch):
    f = rf.fuse(lambda x: scaled(x) * TABLE + OPTIONS.shift)
    assert_allclose(f(X), X * 2 + 1)
    monkeypatch.setattr(THIS, "SCALE", 5.0)
    monkeypatch.setattr(THIS, "TABLE", np.full(6, 3, np.float32))
    monkeypatch.setattr(OPTIONS, "shift", -1.0)
    assert_allclose(f(X), X * 15 - 1)
    TABLE[:] = 0
    assert_allclose(f(X), np.full_like(X, -1))
    assert len(traces) == 1
    monkeypatch.setattr(THIS, "TABLE", np.ones((4, 1)))
    assert f(X).dtype == np.float64
    monkeypatch.setattr(THIS, "scaled", lambda x: x * 7.0)
    assert_allclose(f(X), X * 7 - 1)
    monkeypatch.delattr(THIS, "scaled")
    with pytest.raises(NameError, match="scaled"):
        f(X)


def test_changed_cells_defaults_and_modules_take_effect(monkeypatch):
    def helper(x, factor=2.0, *, extra=0.0):
        return x * factor + extra

    offset, step = 1.0, functools.partial(helper, extra=1.0)
    f = rf.fuse(lambda x: abs(step(helper(x))) + offset * math.pi)
    assert_allclose(f(X), abs(X * 4 + 1) + math.pi, rtol=1e-6)
    offset, helper.__defaults__, helper.__kwdefaults__ = 3.0, (5.0,), {"extra": 2.0}
    step.keywords["extra"] = 4.0
    monkeypatch.setattr(math, "pi", 3.0)
    assert_allclose(f(X), abs((X * 5 + 2) * 5 + 4) + 9)
    monkeypatch.setattr(THIS, "abs", lambda x: x, raising=False)
    assert_allclose(f(X), (X * 5 + 2) * 5 + 4 + 9)


class Holder:
    value = 1.0

    def __call__(self):
        return self.value


def _imports():
    import test_fuse

    return test_fuse.Holder.value


@pytest.mark.parametrize(
    "read",
    [
        Holder(),
        Holder().__call__,
        _imports,
        lambda: vars(Holder)["value"],
        lambda: getattr(Holder, "val" + "ue"),
        lambda: eval("Holder.value"),
        lambda: globals()["Holder"].value,
        lambda kind=Holder: kind.value,
        lambda holders=[Holder]: holders[0].value,
        lambda: [kind.value for kind in (Holder,)].pop(),
        lambda: (lambda: Holder.value)(),
    ],
)
def test_state_takes_effect_however_it_is_reached(read, monkeypatch):
    f = rf.fuse(lambda x: x * read())
    assert_allclose(f(X), X)
    monkeypatch.setattr(Holder, "value", 3.0)
    assert_allclose(f(X), X * 3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: np.random.default_rng().random(),
        lambda: float(torch.rand(())),
        lambda: float(torch.ones(1).uniform_()),
        lambda: float(torch.nn.init.uniform_(torch.ones(1))),
    ],
)
def test_random_numbers_are_drawn_on_each_call(draw):
    f = rf.fuse(lambda x: x * draw())
    assert len({f(X)[0, 0] for _ in range(3)}) == 3


def test_captured_arrays_may_meet_any_function_of_their_library():
    weights = np.eye(6, dtype=np.float32)
    f = rf.fuse(lambda x: x * (weights @ weights)[0] * (2.0 if weights.any() else 1.0))
    assert_allclose(f(X), X * weights[0] * 2)
    weights += 1
    assert_allclose(f(X), X * (weights @ weights)[0] * 2)


def test_constant_arrays_are_made_once_but_never_shared(traces):
    f = rf.fuse(lambda x: x * np.arange(x.shape[1], dtype=np.float32))
    for _ in range(2):
        assert_allclose(f(X), X * np.arange(6))
    assert len(traces) == 1
    g = rf.fuse(lambda x: (x * 2.0, np.zeros(2)))
    g(X)[1][:] = 1
    assert_array_equal(g(X)[1], [0, 0])


class Block(torch.nn.Module):
    def __init__(self, weight, eps):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.full((6,), weight)), eps

    def gain(self):
        return self.weight + 1.0

    @rf.fuse
    def forward(self, x):
        return x * self.gain() + self.eps


def test_methods_share_a_trace_and_do_not_keep_their_objects(traces):
    x, blocks = torch.from_numpy(X), [Block(1.0, 0.5), Block(2.0, 0.25)]
    with torch.no_grad():
        assert_allclose(blocks[0](x), X * 2 + 0.5)
        assert_allclose(blocks[1](x), X * 3 + 0.25)
        blocks[0].weight.add_(3)
        assert_allclose(Block.forward(blocks[0], x=x), X * 5 + 0.5)
        assert len(traces) == 2
        assert blocks[0].forward.explain(x).count("kernel") == 1
    blocks[0](x).sum().backward()
    assert_allclose(blocks[0].weight.grad.sum(), X.sum(), rtol=1e-5)
    kept = [weakref.ref(item) for item in (x, blocks[0], blocks[0].weight)]
    del x, blocks
    gc.collect()
    assert [ref() for ref in kept] == [None] * 3


def test_functions_and_monoids_as_arguments_and_nested_fused_functions(traces):
    def body(x, activation, op, shift):
        return rf.reduce(activation(doubled(x)), op, 1, post=lambda y: y + shift)

    f, add = rf.fuse(body), rf.Monoid(lambda a, b: a + b, 0.0)
    for factor in (1.0, 3.0):
        got = f(X, lambda v, factor=factor: v * factor, add, 1.0)
        assert_allclose(got, X.sum(1) * 2 * factor + 1)
    assert len(traces) == 1
    assert_allclose(f(X, rf.math.relu, rf.ops.maximum, 2.0), np.maximum(X * 2, 0).max(1) + 2)
    assert f.explain(X, rf.math.relu, add, 1.0).count("kernel") == 1


def test_arguments_and_results_may_be_nested():
    pair = collections.namedtuple("pair", "low high")

    @rf.fuse
    def f(arrays, limits, named):
        total = sum(arrays) * named["gain"]
        return pair(total, total), [arrays[0], None, limits.high + 1], {"n": len(arrays)}

    for high in (1, 2):
        first, second, third = f([X, X], pair(0, high), {"gain": 3.0})
        assert_allclose(first.low, X * 6)
        assert first.low is first.high
        assert second[0] is X
        assert (second[1:], third) == ([None, high + 1], {"n": 2})
    assert_allclose(rf.fuse(lambda x: rf.sum(x) * 2.0)([1.0, 2.0]), 6)


def test_lookups_take_quantized_tables_and_host_ids(device):
    blocks = np.zeros((5, 34), np.uint8)
    blocks[:, :2], blocks[:, 2:] = np.ones(1, np.float16).view(np.uint8), np.arange(5)[:, None]
    table = rf.QuantizedTensor(device(blocks), "Q8_0")
    f = rf.fuse(lambda table, ids: rf.sum(rf.get_rows(table[1:], ids), -1) / table.shape[1])
    for ids in (np.array([3, 0]), device(np.array([3, 0])), [3, 0]):
        assert f(table, ids).tolist() == [4, 1]
    with pytest.raises(IndexError):
        f(table, device(np.array([4, 0])))
        rf.synchronize()


def test_a_bad_id_is_named_even_if_it_was_computed():
    f = rf.fuse(lambda table, ids: rf.get_rows(table, ids + 1) * 2.0)
    with pytest.raises(IndexError, match="got 4, expected 0 <= id < 4"):
        f(X, np.array([0, 3]))


def test_layouts_that_need_a_copy_and_arguments_that_are_not_read():
    f = rf.fuse(lambda x, unused: x * 2.0)
    for _ in range(2):
        assert_allclose(f(X.astype(">f4"), torch.ones(2, requires_grad=True)), X * 2)


def _writes(x):
    x[0] = 1


def _adds_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (lambda x: x if rf.sum(x) > 0 else -x, "`if`"),
        (_writes, "writing to an array"),
        (_adds_in_place, "__iadd__"),
        (lambda x: rf.cumulative_sum(x, 0, out=x), "out"),
        (lambda x: x @ x, "matrix product"),
        (lambda x: math.exp(rf.sum(x)), "float"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: rf.rms_norm_backward(x, x), "gradient|backward"),
        (lambda x: rf.rms_norm(x, eps=rf.sum(x)), "value"),
        (lambda x: SimpleNamespace(y=x), "returned SimpleNamespace"),
    ],
)
def test_what_cannot_be_traced_is_named(body, named):
    x = X.copy()
    with pytest.raises(TypeError, match=named):
        rf.fuse(body)(x)
    assert_array_equal(x, X)


def test_a_stand_in_that_escapes_is_refused():
    hidden = queue.SimpleQueue()  # whose contents Python cannot see
    rf.fuse(lambda x: hidden.put(x) or x)(X)
    kept = [hidden.get()]
    for use in (lambda: kept[0] + 1, lambda: rf.fuse(lambda x: x + kept[0])(X)):
        with pytest.raises(TypeError, match="kept from another call"):
            use()


def test_a_program_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(trace, "MOST_CALLS", 20)

    @rf.fuse
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(ValueError, match="at most 20 calls"):
        endless(X)


def test_threads_pickles_and_metadata():
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: doubled(X[: n + 1])}))
        for n in range(4)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for n in range(4):
        assert_allclose(results[n], X[: n + 1] * 2)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert doubled.__name__ == "doubled"
