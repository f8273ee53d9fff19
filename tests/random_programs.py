"""Seeded random programs, each with a float64 NumPy evaluation that shares no code with rowfold.

A step is a pair of functions, ours and NumPy's. Steps that jump (comparisons, casts, indices) take
only values that every float type holds exactly, so that both sides jump at the same place.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from devices import BF16, scrambled

import rowfold as rf

SIZES = [1, 2, 2, 3, 4, 4, 6, 8, 16, 33]
LARGEST = 20_000  # elements of one value
AFFINE = rf.Monoid(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), identity=(1.0, 0.0))
HYPOT = rf.Monoid(lambda a, b: rf.math.sqrt(a * a + b * b), identity=0.0, commutative=True)


class Step(NamedTuple):
    text: str
    ours: object  # None for an input
    reference: object
    args: tuple
    exact: bool


def is_tensor(x):
    return isinstance(x.dtype, torch.dtype)


def transpose(x, order):
    return x.permute(order) if is_tensor(x) else x.transpose(order)


def concatenate(parts, axis):
    return (torch.cat if is_tensor(parts[0]) else np.concatenate)(parts, axis)


def sliced(x, axis, picked):
    if is_tensor(x) and picked.step < 0:  # PyTorch has no negative steps
        taken, last = range(x.shape[axis])[picked], x.shape[axis] - 1
        x, picked = x.flip(axis), slice(last - taken.start, last - taken.stop, -taken.step)
    return x[(slice(None),) * axis + (picked,)]


def mean(x, axis, where=True, keepdims=True):
    count = np.broadcast_to(where, x.shape).sum(axis, keepdims=keepdims)
    return x.sum(axis, where=where, keepdims=keepdims) / count


def softmax(x, axis, where=True):
    powers = np.where(where, np.exp(x - x.max(axis, keepdims=True, initial=-np.inf)), 0)
    return np.where(where, powers / powers.sum(axis, keepdims=True), 0)


def rms_norm(x, axis):
    return x / np.sqrt(mean(x * x, axis) + 0.25)


def recurrence(a, b, axis):
    a, h = np.moveaxis(np.broadcast_to(a, b.shape), axis, 0), np.moveaxis(b, axis, 0).copy()
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    return np.moveaxis(h, 0, axis)


def backward(scan):
    return lambda x, axis: np.flip(scan(np.flip(x, axis), axis), axis)


UNARY = {
    "tanh": (rf.math.tanh, np.tanh),
    "abs": (abs, abs),
    "scaled": (lambda x: x * 0.5 - 1,) * 2,
    "bell": (lambda x: rf.math.exp(-x * x), lambda x: np.exp(-x * x)),
    "widened": (lambda x: rf.astype(x, np.float64), lambda x: x),
}
BINARY = {
    "add": (lambda x, y: x + y,) * 2,
    "subtract": (lambda x, y: x - y,) * 2,
    "multiply": (lambda x, y: x * y,) * 2,
    "divide": (lambda x, y: x / (1 + abs(y)),) * 2,
    "maximum": (rf.math.maximum, np.maximum),
}
REDUCTIONS = {
    "sum": (rf.sum, np.sum),
    "mean": (rf.mean, lambda x, axis, keepdims: mean(x, axis, keepdims=keepdims)),
    "var": (rf.var, lambda x, a, keepdims: mean((x - mean(x, a)) ** 2, a, keepdims=keepdims)),
    "logsumexp": (rf.logsumexp, np.logaddexp.reduce),
    "max": (rf.max, np.max),
    "prod": (
        lambda x, axis, **o: rf.prod(rf.math.tanh(x), axis, **o),
        lambda x, axis, **o: np.prod(np.tanh(x), axis, **o),
    ),
    "monoid": (
        lambda x, axis, **o: rf.reduce(abs(x), HYPOT, axis, **o),
        lambda x, axis, **o: np.sqrt(np.sum(x * x, axis, **o)),
    ),
    "post": (
        lambda x, axis, **o: rf.sum(x, axis, post=lambda y: y * y + 0.5, **o),
        lambda x, axis, **o: np.sum(x, axis, **o) ** 2 + 0.5,
    ),
}
NORMS = {
    "softmax": (rf.softmax, softmax),
    "rms_norm": (lambda x, axis: rf.rms_norm(x, axis=axis, eps=0.25), rms_norm),
    "layer_norm": (
        lambda x, axis: rf.layer_norm(x, axis=axis, eps=0.25),
        lambda x, axis: rms_norm(x - mean(x, axis), axis),
    ),
    "centred": (
        lambda x, axis: x - rf.mean(x, axis, keepdims=True),
        lambda x, axis: x - mean(x, axis),
    ),
}
SCANS = {
    "cumulative_sum": (rf.cumulative_sum, np.cumsum),
    "reversed sum": (lambda x, axis: rf.cumulative_sum(x, axis, reverse=True), backward(np.cumsum)),
    "cumulative_max": (rf.cumulative_max, np.maximum.accumulate),
    "with initial": (
        lambda x, axis: rf.cumulative_sum(x, axis, include_initial=True),
        lambda x, axis: np.insert(np.cumsum(x, axis), 0, 0, axis),
    ),
    "recurrence": (
        lambda x, axis: rf.linear_recurrence(0.5, x, axis),
        lambda x, axis: recurrence(0.5, x, axis),
    ),
    "monoid scan": (
        lambda x, axis: rf.scan((rf.math.tanh(x), x), AFFINE, axis)[1],
        lambda x, axis: recurrence(np.tanh(x), x, axis),
    ),
}


class RandomProgram:
    """Call it with `arguments(device)`. Its text lists its steps."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.steps, self.values, self.floats, self.inputs = [], [], [], []
        self.narrow = self.pick([np.dtype(np.float16), BF16])
        shape = [self.pick(SIZES) for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 3, 4]))]
        while math.prod(shape) > LARGEST // 8:
            shape.pop()
        if shape and random.random() < 0.06:
            shape[random.integers(len(shape))] = 0
        self.favourite = -1 - int(random.integers(2))  # so that steps often share an axis
        self.floats.append(self.array(shape))
        kinds = [self.map, self.combine, self.combine, self.reduce, self.reduce, self.normalise]
        kinds += [self.scan, self.masked, self.jump, self.look_up]
        kinds += [self.reshape, self.transpose, self.slice, self.concatenate] * self.pick([0, 1, 2])
        length = random.integers(2, 14)
        while len(self.floats) <= length:
            self.pick(kinds)(self.recent())
        read = {arg for step in self.steps for arg in step.args}
        self.outputs = [n for n in self.floats if n not in read or random.random() < 0.15]

    def __str__(self):
        lines = zip(self.steps, self.values, strict=True)
        steps = (f"{n} = {s.text} {s.args} -> {v.shape}" for n, (s, v) in enumerate(lines))
        return "\n".join([*steps, f"return {self.outputs}"])

    def arguments(self, device):
        return [
            rf.QuantizedTensor(device(array), format) if format else device(array)
            for array, format in self.inputs
        ]

    def __call__(self, *arguments):
        values, given = [], iter(arguments)
        for step in self.steps:
            values.append(step.ours(*(values[n] for n in step.args)) if step.ours else next(given))
        return tuple(values[n] for n in self.outputs)

    def expected(self):
        """Each output, and how far it moves when every step is off by a float32 rounding."""
        random, runs = np.random.default_rng(0), []
        for _ in range(6):
            runs.append(values := [])
            for step, value in zip(self.steps, self.values, strict=True):
                if not step.exact:
                    args = [values[n] for n in step.args]
                    value = _evaluated(step.reference, args)
                    noise = 2.0**-23 * max(map(_largest, [value, *args]))
                    value = np.asarray(value + noise * random.standard_normal(value.shape))
                values.append(value)
        return [
            (self.values[n], max(_largest(run[n] - self.values[n]) for run in runs))
            for n in self.outputs
        ]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def recent(self):
        return self.floats[-1] if self.random.random() < 0.6 else self.pick(self.floats)

    def input(self, array, value, format=None):
        self.inputs.append((array, format))
        text = f"input {format or array.dtype} {array.strides}"
        self.steps.append(Step(text, None, None, (), True))
        self.values.append(np.asarray(value))
        return len(self.values) - 1

    def array(self, shape):
        value = np.asarray(self.random.integers(-48, 48, shape) / 16)
        array = value.astype(self.pick([np.float32, np.float32, np.float64, self.narrow]))
        return self.input(scrambled(self.random, array) if self.pick([0, 0, 1]) else array, value)

    def partner(self, x, exact=False):
        """Something that broadcasts to `x`: an earlier value, or else a new input."""
        shape = self.values[x].shape
        known = [n for n in self.floats if _fits(self.values[n].shape, shape) and n != x]
        known = [n for n in known if self.steps[n].exact or not exact]
        if known and self.random.random() < 0.7:
            return self.pick(known)
        return self.array([self.pick([n, n, 1]) for n in shape[self.pick([0, 0, 1]) :]])

    def axis(self, x):
        rank = self.values[x].ndim
        return int(self.pick([self.favourite, self.favourite, self.random.integers(rank)]) % rank)

    def axes(self, x):
        count = self.pick([1, 1, 1, 2, 4]) if self.values[x].ndim else 0
        return tuple(sorted({self.axis(x) for _ in range(count)}))

    def add(self, text, functions, args, *rest, moves=False, **options):
        ours, reference = (lambda *xs, f=f: f(*xs, *rest, **options) for f in functions)
        value = _evaluated(reference, [self.values[n] for n in args])
        exact = moves and all(self.steps[n].exact for n in args)
        # What is not finite, or large, would hide the errors of all that follows.
        if value.size <= LARGEST and (abs(value) < 1e4).all():
            self.steps.append(Step(f"{text} {rest} {options}", ours, reference, (*args,), exact))
            self.floats.append(len(self.values))
            self.values.append(value)

    def one_of(self, table):
        return self.pick([*table.items()])

    def map(self, x):
        self.add(*self.one_of(UNARY), [x])

    def combine(self, x):
        wider = [n for n in self.floats if _fits(self.values[x].shape, self.values[n].shape)]
        other = self.pick([self.pick(wider), None])
        self.add(*self.one_of(BINARY), [x, self.partner(x) if other in (None, x) else other])

    def reduce(self, x):
        name, functions = self.one_of(REDUCTIONS)
        if name != "max" or self.values[x].size:
            self.add(name, functions, [x], self.axes(x), keepdims=self.pick([True, True, False]))

    def normalise(self, x):
        if self.values[x].ndim:
            self.add(*self.one_of(NORMS), [x], self.axes(x))

    def scan(self, x):
        if self.values[x].ndim:
            self.add(*self.one_of(SCANS), [x], self.axis(x))

    def masked(self, x):
        def pair(ours, reference):
            return [lambda x, m, a, f=f: f(x, a, where=m > -2) for f in (ours, reference)]

        masked = {
            "sum where": pair(rf.sum, np.sum),
            "mean where": pair(rf.mean, lambda x, a, where: mean(x, a, where, keepdims=False)),
            "softmax where": pair(rf.softmax, softmax),
        }
        self.add(*self.one_of(masked), [x, self.partner(x, exact=True)], self.axes(x))

    def jump(self, x):
        m, narrow = self.partner(x, exact=True), self.narrow
        jumps = {
            "where": [lambda x, m, f=f: f(m > 0, x, -x) for f in (rf.math.where, np.where)],
            "rounded": (
                lambda x, m: x + rf.astype(m * m * m, narrow),
                lambda x, m: x + (m**3).astype(narrow).astype(float),
            ),
            "truncated": (
                lambda x, m: x * rf.astype(rf.astype(m, np.int8), np.float32),
                lambda x, m: x * np.trunc(m),
            ),
        }
        if self.values[m].ndim and self.values[m].size:
            jumps["argmax"] = (
                lambda x, m: x + rf.astype(rf.argmax(m, -1, keepdims=True), np.float32),
                lambda x, m: x + m.argmax(-1, keepdims=True),
            )
        self.add(*self.one_of(jumps), [x, m])

    def look_up(self, x):
        shape, table = self.values[x].shape, x
        if self.random.random() < 0.3:
            scales = np.float16(self.random.integers(1, 4, (5, 1)) / 128)
            codes = self.random.integers(-127, 128, (5, 32), np.int8)
            blocks = np.hstack([scales.view(np.uint8), codes.view(np.uint8)])
            table = self.input(blocks, scales.astype(float) * codes, "Q8_0")
        elif len(shape) != 2 or not shape[0] or self.random.random() < 0.3:
            table = self.array((5, *(shape[-1:] or (3,))))
        bags = self.random.random() < 0.4
        places = (*(shape[:-1] or (2,))[-1:], 3) if bags else shape[:-1]
        ids = np.asarray(self.random.integers(0, len(self.values[table]), places))
        pair = (rf.get_rows, lambda table, ids: table[ids])
        if bags:
            pair = (lambda t, i: rf.embedding_bag(t, i, mode="sum"), lambda t, i: t[i].sum(1))
        self.add("bags" if bags else "get_rows", pair, [table, self.input(ids, ids)])

    def reshape(self, x):
        shape = [*self.values[x].shape, 1]
        for _ in range(self.pick([1, 1, 2])):
            at = self.random.integers(max(len(shape) - 1, 1))
            both = math.prod(shape[at : at + 2])
            first = self.pick([n for n in range(1, max(both, 1) + 1) if both % n == 0])
            shape[at : at + 2] = self.pick([[both], [first, both // first]])
        shape = shape if len(shape) <= 4 else [math.prod(shape)]
        self.add("reshape", [lambda x, s: x.reshape(s)] * 2, [x], (*shape,), moves=True)

    def transpose(self, x):
        if self.values[x].ndim > 1:
            order = tuple(self.random.permutation(self.values[x].ndim).tolist())
            self.add("transpose", (transpose, np.transpose), [x], order, moves=True)

    def slice(self, x):
        if self.values[x].ndim:
            axis = self.axis(x)
            half = self.values[x].shape[axis] // 2
            ends = self.pick([(None, None), (None, None), (1, None), (None, half), (half, None)])
            picked = slice(*ends, self.pick([1, 1, 2, 3, -1, -2]))
            self.add("slice", (sliced, sliced), [x], axis, picked, moves=True)

    def concatenate(self, x):
        if not self.values[x].ndim:
            return
        axis = self.axis(x)

        def rest(n):
            return [size for a, size in enumerate(self.values[n].shape) if a != axis]

        same = [n for n in self.floats if self.values[n].ndim == self.values[x].ndim]
        same = [n for n in same if rest(n) == rest(x)]
        parts = [x, *(self.pick(same) for _ in range(self.pick([1, 1, 1, 2, 5])))]
        pair = [lambda *xs, f=f: f(xs[:-1], xs[-1]) for f in (concatenate, np.concatenate)]
        self.add("concatenate", pair, parts, axis, moves=True)


def _evaluated(function, args):
    with np.errstate(all="ignore"):
        return np.asarray(function(*args), float)


def _largest(x):
    return float(np.max(abs(x), initial=0))


def _fits(shape, into):
    aligned = zip(shape[::-1], into[::-1], strict=False)
    return len(shape) <= len(into) and all(a in (1, b) for a, b in aligned)
