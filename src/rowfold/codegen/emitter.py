"""What skeletons are written against. Running a skeleton emits its kernel.

Python's own `if` and `for` act while the kernel is built; `when` and `loop` act when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rowfold.codegen.arguments import Operand
from rowfold.numerics.accumulators import Accumulator, Element, State
from rowfold.scalars.casts import stored
from rowfold.scalars.complexes import Complex, flatten
from rowfold.scalars.values import Scalar, Scope, Value, convert, select
from rowfold.support.dtypes import BOOL, FLOAT64, INT64, UINT8, DType, computed, real_part


class Variable(Protocol):
    def get(self) -> State: ...
    def set(self, values: Sequence[Value]) -> None: ...


class Run(NamedTuple):
    """Neighbouring elements in memory, `step` apart, that are read or written together."""

    base: Value
    dtype: DType
    offset: Scalar
    step: Scalar
    alignment: int = 1


class Emitter(Scope):
    """A run is one vector on the CPU, and a list of scalars for each thread on the GPU."""

    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> AbstractContextManager[Value]:
        raise NotImplementedError

    def when(self, condition: Value) -> AbstractContextManager[None]:
        raise NotImplementedError

    def repeat_while(self, condition: Variable) -> AbstractContextManager[None]:
        raise NotImplementedError

    def variable(self, *initial: Value) -> Variable:
        raise NotImplementedError

    def splat(self, value: Value) -> Value:
        """The value in every lane or thread."""
        raise NotImplementedError

    def lanes(self, offset: Scalar, step: Scalar, dtype: DType) -> list[Value]:
        raise NotImplementedError

    def load(self, run: Run, mask: Value | None) -> list[Value]:
        """In the type stored. Nothing is read where `mask` is false."""
        raise NotImplementedError

    def store(self, run: Run, values: Sequence[Value], mask: Value | None) -> None:
        raise NotImplementedError

    def identity(self, accumulator: Accumulator) -> State:
        return tuple(self.splat(self.constant(part, part.dtype)) for part in accumulator.identity)

    def scalar(self, operand: Operand) -> Value:
        """The value of an operand that is not in memory and is the same everywhere."""
        if operand.kind == "position":
            return convert(self, operand.offset, operand.dtype)
        carried = operand.base.view(FLOAT64 if computed(operand.dtype).kind == "f" else INT64)
        value = carried.astype(computed(operand.dtype))
        value.weak = operand.weak
        return value

    def read(self, operand: Operand, offset: Scalar, step: Scalar, mask: Value | None) -> list[Any]:
        if operand.kind == "position":
            return self.lanes(offset, step, operand.dtype)
        if operand.kind == "scalar":
            return [self.scalar(operand) for _ in self.lanes(0, 0, INT64)]
        parts = [self.load(run, mask) for run in runs_of(operand, offset, step)]
        if len(parts) == 2:
            return [Complex(*pair) for pair in zip(*parts, strict=True)]
        return [value.astype(computed(operand.dtype)) for value in parts[0]]

    def read_one(self, operand: Operand, offset: Scalar) -> Any:
        return self.read(operand, offset, 0, None)[0]

    def write(
        self,
        operand: Operand,
        offset: Scalar,
        step: Scalar,
        values: Sequence[Any],
        mask: Value | None,
    ) -> None:
        parts = zip(*(flatten([stored(value, operand.dtype)]) for value in values), strict=True)
        for run, part in zip(runs_of(operand, offset, step), parts, strict=True):
            self.store(run, [value.astype(run.dtype) for value in part], mask)


def runs_of(operand: Operand, offset: Scalar, step: Scalar) -> list[Run]:
    if operand.dtype.kind == "c":
        return [
            Run(operand.base, real_part(operand.dtype), 2 * offset + n, 2 * step) for n in (0, 1)
        ]
    dtype = UINT8 if operand.dtype == BOOL else operand.dtype
    return [Run(operand.base, dtype, offset, step, operand.alignment)]


def is_fixed(number: Scalar, *choices: int) -> bool:
    """Whether a stride or size is known at compile time to be one of `choices`."""
    return isinstance(number, int) and number in choices


def stacked(operands: Sequence[Operand], bases: Sequence[Value], index: Value) -> list[Operand]:
    """With the first operand's address taken from `bases`, if there are any."""
    base = operands[0].base
    for number, other in enumerate(bases):
        base = select(index == number, other, base)
    return [operands[0]._replace(base=base), *operands[1:]]


class Cursor(NamedTuple):
    """One position in several operands."""

    operands: tuple[Operand, ...]
    offsets: tuple[Scalar, ...]

    @staticmethod
    def start(operands: Sequence[Operand]) -> Cursor:
        return Cursor(tuple(operands), tuple(operand.offset for operand in operands))

    @staticmethod
    def joined(cursors: Sequence[Cursor]) -> Cursor:
        return Cursor(*(sum(parts, ()) for parts in zip(*cursors, strict=True)))

    def shifted(self, steps: Sequence[Scalar], count: Scalar) -> Cursor:
        offsets = (
            offset if is_fixed(step, 0) or is_fixed(count, 0) else offset + count * step
            for offset, step in zip(self.offsets, steps, strict=True)
        )
        return Cursor(self.operands, tuple(offsets))

    def moved(self, axis: int, count: Scalar) -> Cursor:
        return self.shifted([operand.strides[axis] for operand in self.operands], count)

    def at(self, indices: Sequence[Scalar], first_axis: int = 0) -> Cursor:
        cursor = self
        for axis, index in enumerate(indices, first_axis):
            cursor = cursor.moved(axis, index)
        return cursor

    def part(self, start: int, stop: int | None = None) -> Cursor:
        return Cursor(self.operands[start:stop], self.offsets[start:stop])

    def read(self, k: Emitter, axis: int, mask: Any = None) -> list[tuple[Any, ...]]:
        """For each place in a run along `axis`, the values of all operands."""
        runs = [
            k.read(operand, offset, operand.strides[axis], mask)
            for operand, offset in zip(self.operands, self.offsets, strict=True)
        ]
        return list(zip(*runs, strict=True)) if runs else [() for _ in k.lanes(0, 0, INT64)]

    def elements(self, k: Emitter, axis: int, mask: Any = None) -> list[Element]:
        return [Element(values, mask) for values in self.read(k, axis, mask)]

    def write(
        self, k: Emitter, axis: int, results: Sequence[Sequence[Any]], mask: Any = None
    ) -> None:
        for n, (operand, offset) in enumerate(zip(self.operands, self.offsets, strict=True)):
            k.write(operand, offset, operand.strides[axis], [row[n] for row in results], mask)
