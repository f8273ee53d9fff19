"""A format's formula as `scale * code + offset`, where only the code changes with every value.

A sum of products then takes one multiply-add for each value, and the scale and offset once for a run:

    sum(value * x) = scale * sum(code * x) + offset * sum(x)

Nothing is declared for this. The bit positions that a node reads tell over which runs it is constant.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from rowfold.numerics.blocks import Format, index_tables
from rowfold.scalars.tracing import Formula, FormulaNode, Tracer
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import FLOAT32

_SHORTEST_RUN = 8  # values; a factor that changes more often stays in the code
_ANY = (-math.inf, math.inf)
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "neg": operator.neg, "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "shl": operator.lshift, "shr": operator.rshift,
}  # fmt: skip


@cache
def runs_of(format: Format) -> list[int]:
    """For each node, the longest aligned run of values over which it is constant."""
    tables, runs = index_tables(format), list[int]()
    for number, node in enumerate(format.formula.nodes):
        if number in tables:
            changes = np.flatnonzero(tables[number][1:] != tables[number][:-1]) + 1
            runs.append(int(np.gcd.reduce([format.values, *changes])))
        elif node.op == "lookup" and node.detail.entries.ndim == 2:
            runs.append(1)
        else:
            runs.append(min(runs[arg] for arg in node.args))
    return runs


class _Affine(NamedTuple):
    scale: Value | None  # None for 1
    code: Value
    offset: Value | None = None  # None for 0

    def times(self, factor: Value) -> _Affine:
        scale = factor if self.scale is None else self.scale * factor
        return _Affine(scale, self.code, None if self.offset is None else self.offset * factor)

    def plus(self, term: Value) -> _Affine:
        return self._replace(offset=term if self.offset is None else self.offset + term)


class _Factoring:
    """Adds nodes to a copy of the formula."""

    def __init__(self, format: Format) -> None:
        self._nodes, self._runs = format.formula.nodes, runs_of(format)
        self.tracer = Tracer()
        self.tracer.nodes = {node: number for number, node in enumerate(self._nodes)}

    def _value(self, number: int) -> Value:
        return Value(self.tracer, self._nodes[number].dtype, number)

    def _is_shared(self, number: int) -> bool:
        return self._runs[number] >= _SHORTEST_RUN

    def of(self, number: int) -> _Affine:
        op, _, args, _ = self._nodes[number]
        if op in ("mul", "add", "fma") and all(map(self._is_shared, args[2:])):
            own, shared = sorted(args[:2], key=self._is_shared)
            if self._is_shared(shared):
                step = _Affine.plus if op == "add" else _Affine.times
                found = step(self.of(own), self._value(shared))
                return found.plus(self._value(args[2])) if op == "fma" else found
        if op == "where" and self._nodes[args[1]][::2] == ("neg", args[2:]):  # a choice of sign
            unit = _Affine(self._value(args[2]), self.tracer.constant(1, FLOAT32))
            size = unit if self._is_shared(args[2]) else self.of(args[2])
            if size.offset is None:
                return size._replace(code=select(self._value(args[0]), -size.code, size.code))
        return _Affine(None, self._value(number))


@dataclass(frozen=True, eq=False, repr=False)
class Factored(Format):
    """Its formula gives the code, the scale, and the offset if there is one."""

    whole: Format

    @cached_property
    def formula(self) -> Formula:
        factoring = _Factoring(self.whole)
        scale, code, offset = factoring.of(self.whole.formula.outputs[0])
        scale = factoring.tracer.constant(1, FLOAT32) if scale is None else scale
        return factoring.tracer.finish([code, scale, *([] if offset is None else [offset])])

    @property
    def code(self) -> int:
        return self.formula.outputs[0]

    @property
    def scale(self) -> int:
        return self.formula.outputs[1]

    @property
    def offset(self) -> int | None:
        return self.formula.outputs[2] if self.formula.outputs[2:] else None


@cache
def factored(format: Format) -> Factored:
    return Factored(
        format.name, format.id, format.values, format.fields, format.planes, format.decode, format
    )


@cache
def ranges_of(format: Format) -> list[tuple[float, float]]:
    """For each node, bounds on its values. They are infinite unless it is known to hold integers."""
    tables, ranges = index_tables(format), list[tuple[float, float]]()
    for number, node in enumerate(format.formula.nodes):
        known = node.detail.entries if node.op == "lookup" else tables.get(number)
        if known is None:
            ranges.append(_range(node, [ranges[arg] for arg in node.args]))
        else:
            ranges.append(_ANY if (known % 1).any() else (int(known.min()), int(known.max())))
    return ranges


def _range(node: FormulaNode, args: list[tuple[float, float]]) -> tuple[float, float]:
    if node.op == "bits":
        low = -(2 ** (node.detail.width - 1)) if node.detail.signed else 0
        return low, low + 2**node.detail.width - 1
    if node.op == "and" and (tops := [high for low, high in args if low >= 0]):
        return 0, min(tops)
    if node.op == "where":
        return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
    if _ANY in args:
        return _ANY
    if node.op == "or" and min(args)[0] >= 0:
        return 0, 2 ** int(max(high for _, high in args)).bit_length() - 1
    if node.op == "cast" and node.dtype == FLOAT32:
        return args[0]
    if node.op in _MONOTONIC:
        corners = [_MONOTONIC[node.op](*corner) for corner in product(*args)]
        return min(corners), max(corners)
    return _ANY
