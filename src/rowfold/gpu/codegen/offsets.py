"""Splits an offset into parts that a thread's accesses share and constant distances between them.

A 32-bit sum may wrap, so the compiler will not move a constant out of it and into the instruction.
Added to the pointer part by part, most accesses need no arithmetic of their own. Each part must
then fit the kernel's index type by itself. The terms of a sum of indices do; those of a difference
may not, so it stays whole.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from rowfold.scalars.values import Value


class Parts(NamedTuple):
    """The sum of `common`, `own`, `distance`, and each stride in `steps` times its count."""

    common: Value | None = None
    own: Value | None = None  # depends on nothing but the thread's number, so its range is known
    distance: int = 0
    steps: tuple[tuple[str, int], ...] = ()

    def plus(self, other: Parts) -> Parts:
        steps = Counter(dict(self.steps))
        steps.update(dict(other.steps))
        common, own = map(_sum, self[:2], other[:2])
        return Parts(common, own, self.distance + other.distance, tuple(steps.items()))

    def times(self, factor: int) -> Parts:
        common, own = (part if part is None or factor == 1 else part * factor for part in self[:2])
        steps = tuple((stride, count * factor) for stride, count in self.steps)
        return Parts(common, own, self.distance * factor, steps)


def _sum(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a + b


class Offsets:
    """Remembers how a kernel's integers were made."""

    def __init__(self) -> None:
        self.constants: dict[str, int] = {}
        self.of_thread: set[str] = set()
        self._sources: dict[str, tuple[str, tuple[Value, ...]]] = {}

    def record(self, result: Value, op: str, args: tuple[Value, ...]) -> None:
        if all(arg.ref in self.of_thread or arg.ref in self.constants for arg in args):
            self.of_thread.add(result.ref)
        if op in ("add", "mul") or (op == "sub" and args[1].ref in self.constants):
            self._sources[result.ref] = op, args

    def split(self, offset: Value) -> Parts:
        if offset.ref in self.constants:
            return Parts(distance=self.constants[offset.ref])
        whole = Parts(own=offset) if offset.ref in self.of_thread else Parts(offset)
        if offset.ref not in self._sources:
            return whole
        op, (a, b) = self._sources[offset.ref]
        left, right = self.split(a), self.split(b)
        if op != "mul":
            return left.plus(right if op == "add" else right.times(-1))
        if b.ref in self.constants:
            return left.times(right.distance)
        if left.steps:
            return whole
        index = _sum(left.common, left.own)  # indices stand on the left, strides on the right
        steps = ((b.ref, left.distance),) if left.distance else ()
        return Parts(None if index is None else index * b, steps=steps)
