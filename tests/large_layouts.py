"""Draws calls on large arrays in irregular layouts. Their memory is never touched."""

import math
from functools import partial

import numpy as np
from devices import DTYPES, FLOATS

import rowfold as rf

AFFINE = rf.Monoid(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1, 0))
_SHORT = [1, 2, 3, 5, 8, 16, 33, 64]


def _pick(random, choices):
    return choices[random.integers(len(choices))]


def _shape(random):
    rank, size = random.integers(1, 5), 2 ** random.uniform(18, 24)
    short = [_pick(random, _SHORT) for _ in range(random.integers(rank))]
    shares = random.dirichlet([2] * (rank - len(short)))
    long = np.ceil((size / math.prod(short)) ** shares).astype(int)
    long = [n - n % _pick(random, [1, 4, 32]) or n for n in long]
    return tuple(map(int, random.permutation(short + long)))


def _array(random, shape, dtype):
    """Contiguous or permuted, and perhaps stepped, reversed or misaligned."""
    rank = len(shape)
    order = random.permutation(rank) if random.random() < 0.6 else np.arange(rank)
    steps = [_pick(random, [1] * 10 + [2, 3, -1]) for _ in shape]
    skips = [int(random.random() < 0.1) for _ in shape]
    room = np.empty([shape[a] * abs(steps[a]) + skips[a] for a in order], dtype)
    cuts = [slice(skip, None) for skip in skips], [slice(None, None, step) for step in steps]
    return room.transpose(np.argsort(order))[*cuts[0], ...][*cuts[1], ...]


def _broadcasting(random, shape, dtype):
    return _array(random, [n if random.random() < 0.7 else 1 for n in shape], dtype)


def _axes(random, shape):
    chosen = random.permutation(len(shape))[: random.integers(len(shape)) + 1]
    return tuple(sorted(map(int, chosen)))


def _out(random, shape, dtypes):
    return _array(random, shape, _pick(random, dtypes)) if random.random() < 0.5 else None


def _reduction(random, shape):
    function = _pick(random, [rf.sum, rf.max, rf.mean, rf.var, rf.logsumexp, rf.vector_norm])
    dtype, axes = _pick(random, DTYPES if function is rf.sum else FLOATS), _axes(random, shape)
    kept = [n for axis, n in enumerate(shape) if axis not in axes]
    options = {"out": _out(random, kept, [np.complex128] if dtype.kind == "c" else FLOATS)}
    if function in (rf.sum, rf.mean, rf.var) and random.random() < 0.4:
        options["where"] = _broadcasting(random, shape, bool)
    return partial(function, _array(random, shape, dtype), axes, **options)


def _monoid(random, shape):
    dtype = _pick(random, FLOATS)
    pair = _array(random, shape, dtype), _array(random, shape, dtype)
    return partial(rf.reduce, pair, AFFINE, _axes(random, shape))


def _scan(random, shape):
    function = _pick(random, [rf.cumulative_sum, rf.cumulative_max, rf.cumulative_logsumexp])
    dtype = _pick(random, DTYPES if function is rf.cumulative_sum else FLOATS)
    out = _out(random, shape, [np.complex128] + FLOATS * (dtype.kind != "c"))
    axis, reverse = int(random.integers(len(shape))), random.random() < 0.3
    return partial(function, _array(random, shape, dtype), axis, reverse=reverse, out=out)


def _recurrence(random, shape):
    dtype = _pick(random, [*FLOATS, np.complex64, np.complex128])
    a, b = _broadcasting(random, shape, dtype), _array(random, shape, dtype)
    reset = _broadcasting(random, shape, bool) if random.random() < 0.3 else None
    return partial(rf.linear_recurrence, a, b, int(random.integers(len(shape))), reset=reset)


def _norm(random, shape):
    dtype, axes = _pick(random, FLOATS), _axes(random, shape)
    row = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    x, weight = _array(random, shape, dtype), _array(random, row, dtype)
    if random.random() < 0.3:
        gradient = _pick(random, [rf.rms_norm_backward, rf.layer_norm_backward])
        return partial(gradient, _array(random, shape, dtype), x, weight, axis=axes)
    function = _pick(random, [rf.rms_norm, rf.layer_norm])
    return partial(function, x, weight, axis=axes, out=_out(random, shape, FLOATS))


def draw_call(seed):
    kinds, random = [_reduction, _monoid, _scan, _recurrence, _norm], np.random.default_rng(seed)
    return kinds[seed % len(kinds)](random, _shape(random))
