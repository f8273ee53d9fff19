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


class Vector(NamedTuple):
    """Elements in memory, `step` apart, that are read or written together.

    On the CPU they are one value of SIMD lanes. On the GPU they are `width` values in each thread.
    """

    base: Value  # an address
    dtype: DType
    offset: Scalar  # of the first element from `base`, in elements
    step: Scalar
    alignment: int = 1  # in bytes
    width: int = 1  # GPU only
    eviction: str = ""  # GPU only: Triton's cache hint for a load


class Fields(tuple[Any, ...]):
    """An offset or a stride of a virtual view, with a number for each of its fields."""

    def __add__(self, other: Any) -> Fields:
        pairs = zip(self, other or (0,) * len(self), strict=True)
        return Fields(a if is_fixed(b, 0) else a + b for a, b in pairs)

    def __mul__(self, count: Any) -> Fields:
        return Fields(0 if is_fixed(step, 0) else count * step for step in self)

    __rmul__ = __mul__


class Emitter(Scope):
    """Reads return a vector as a list: one SIMD value on the CPU, `vector_width` values on the GPU.

    Writes take such a list, whose length is the width.
    """

    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> AbstractContextManager[Value]:
        raise NotImplementedError

    def when(self, condition: Value) -> AbstractContextManager[None]:
        raise NotImplementedError

    def repeat_while(self, condition: Variable) -> AbstractContextManager[None]:
        raise NotImplementedError

    def variable(self, *initial: Value) -> Variable:
        raise NotImplementedError

    def index(self, number: Scalar) -> Value:
        """In the integer type that the kernel counts in."""
        raise NotImplementedError

    def splat(self, value: Value) -> Value:
        """The value in every lane or thread."""
        raise NotImplementedError

    def lanes(
        self, offset: Scalar, step: Scalar, dtype: DType, vector_width: int = 1
    ) -> list[Value]:
        """The vector `offset`, `offset + step`, and so on."""
        raise NotImplementedError

    def load(self, vector: Vector, mask: Value | None) -> list[Value]:
        """In the type stored. Nothing is read where `mask` is false."""
        raise NotImplementedError

    def store(self, vector: Vector, values: Sequence[Value], mask: Value | None) -> None:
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

    def read(
        self,
        operand: Operand,
        offset: Scalar,
        step: Scalar,
        mask: Value | None,
        *,
        vector_width: int = 1,
        eviction: str = "",
    ) -> list[Any]:
        """A vector of any kind of operand, in the type that is computed with."""
        if operand.kind == "position":
            return self.lanes(offset, step, operand.dtype, vector_width)
        if operand.kind == "scalar":
            return [self.scalar(operand) for _ in self.lanes(0, 0, INT64, vector_width)]
        if operand.kind == "table":
            return self.read_table(operand, offset, step, mask, vector_width)
        vectors = vectors_of(operand, offset, step, vector_width, eviction)
        parts = [self.load(vector, mask) for vector in vectors]
        if len(parts) == 2:
            return [Complex(*pair) for pair in zip(*parts, strict=True)]
        return [value.astype(computed(operand.dtype)) for value in parts[0]]

    def read_table(
        self, operand: Operand, offset: Fields, step: Any, mask: Any, vector_width: int
    ) -> list[Any]:
        raise NotImplementedError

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
        for vector, part in zip(vectors_of(operand, offset, step, len(values)), parts, strict=True):
            self.store(vector, [value.astype(vector.dtype) for value in part], mask)


def vectors_of(
    operand: Operand, offset: Scalar, step: Scalar, width: int = 1, eviction: str = ""
) -> list[Vector]:
    """One vector; or for complex numbers two, of the real and the imaginary parts."""
    if operand.dtype.kind == "c":
        real = real_part(operand.dtype)
        return [
            Vector(operand.base, real, 2 * offset + n, 2 * step, width=width, eviction=eviction)
            for n in (0, 1)
        ]
    dtype = UINT8 if operand.dtype == BOOL else operand.dtype
    return [
        Vector(
            operand.base,
            dtype,
            offset,
            step,
            alignment=operand.alignment,
            width=width,
            eviction=eviction,
        )
    ]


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
        def moved(offset: Any, step: Any) -> Any:
            if is_fixed(step, 0) or is_fixed(count, 0):
                return offset
            return offset + (step * count if isinstance(step, Fields) else count * step)

        pairs = zip(self.offsets, steps, strict=True)
        return Cursor(self.operands, tuple(moved(*pair) for pair in pairs))

    def moved(self, axis: int, count: Scalar) -> Cursor:
        return self.shifted([operand.strides[axis] for operand in self.operands], count)

    def at(self, indices: Sequence[Scalar], first_axis: int = 0) -> Cursor:
        cursor = self
        for axis, index in enumerate(indices, first_axis):
            cursor = cursor.moved(axis, index)
        return cursor

    def part(self, start: int, stop: int | None = None) -> Cursor:
        return Cursor(self.operands[start:stop], self.offsets[start:stop])

    def picked(self, places: Sequence[int]) -> Cursor:
        return Cursor(*(tuple(own[n] for n in places) for own in self))

    def read(
        self, k: Emitter, axis: int, mask: Any = None, *, vector_width: int = 1, eviction: str = ""
    ) -> list[tuple[Any, ...]]:
        """For each place in a vector along `axis`, the values of all operands."""
        if not self.operands:
            return [() for _ in k.lanes(0, 0, INT64, vector_width)]
        vectors = [
            k.read(
                operand,
                offset,
                operand.strides[axis],
                mask,
                vector_width=vector_width,
                eviction=eviction,
            )
            for operand, offset in zip(self.operands, self.offsets, strict=True)
        ]
        return list(zip(*vectors, strict=True))

    def elements(
        self, k: Emitter, axis: int, mask: Any = None, *, vector_width: int = 1
    ) -> list[Element]:
        return [
            Element(values, mask) for values in self.read(k, axis, mask, vector_width=vector_width)
        ]

    def write(
        self, k: Emitter, axis: int, results: Sequence[Sequence[Any]], mask: Any = None
    ) -> None:
        for n, (operand, offset) in enumerate(zip(self.operands, self.offsets, strict=True)):
            k.write(operand, offset, operand.strides[axis], [row[n] for row in results], mask)
