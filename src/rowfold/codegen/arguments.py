"""A kernel's arguments: nested tuples, fixed at compile time except for `Number` and `Slot`."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rowfold.planning.views import Kind, View
from rowfold.support.dtypes import DType


@dataclass(frozen=True, slots=True)
class Number:
    """An integer that is passed at launch."""

    value: int = 0
    wide: bool = False  # needs 64 bits even in a kernel that counts in 32


@dataclass(frozen=True, slots=True)
class Slot:
    """An address, or a scalar's bits, that each call supplies."""

    index: int = 0


def numbers(values: Iterable[int]) -> tuple[Any, ...]:
    return tuple(map(Number, values))


class Operand(NamedTuple):
    """A view as a kernel gets it."""

    kind: Kind
    dtype: DType
    weak: bool  # a Python scalar, which takes the type of what it meets
    base: Any  # the address, or a scalar's bits
    offset: Any  # in elements, as the strides are
    strides: tuple[Any, ...]
    alignment: int  # in bytes, of the first element of each vector
    table: Any = None  # a `TableOperand`, if that is its kind


def operand(
    view: View, vector_axis: int, fixed_steps: Container[int], aligned_to: int = 1
) -> Operand:
    """Zero strides are compiled in, and so are those of `fixed_steps` along `vector_axis`."""
    vector_axis %= max(len(view.shape), 1)
    strides = [
        stride if stride == 0 or (axis == vector_axis and stride in fixed_steps) else Number(stride)
        for axis, stride in enumerate(view.strides)
    ]
    # A vector that is read backward ends where it is aligned.
    backward = view.strides[vector_axis : vector_axis + 1] == (-1,)
    starts = (view.offset + backward, *view.strides[:vector_axis], *view.strides[vector_axis + 1 :])
    alignment = math.gcd(aligned_to, view.alignment, *(s * view.dtype.itemsize for s in starts))
    if view.kind == "position":
        offset = Number(view.offset, wide=view.offset >= 2**31)
        return Operand(
            kind=view.kind,
            dtype=view.dtype,
            weak=False,
            base=None,
            offset=offset,
            strides=tuple(strides),
            alignment=1,
        )
    return Operand(
        kind=view.kind,
        dtype=view.dtype,
        weak=view.weak,
        base=Slot(view.slot),
        offset=Number(view.offset) if view.offset else 0,
        strides=tuple(strides),
        alignment=alignment,
    )


def substitute(tree: Any, replace: Callable[[Any], Any]) -> Any:
    kind = type(tree)
    if kind is Number or kind is Slot:
        return replace(tree)
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(kind, [substitute(item, replace) for item in tree])


class Launch(NamedTuple):
    """One kernel, `skeleton(emitter, *pattern)`, and the values that fill the pattern's holes."""

    skeleton: Callable[..., None]
    pattern: tuple[Any, ...]
    values: list[Number | Slot]


_BLANKS = (Number(), Number(wide=True), Slot())


def launch(skeleton: Callable[..., None], *arguments: Any) -> Launch:
    values: list[Number | Slot] = []

    def blank(value: Number | Slot) -> Number | Slot:
        values.append(value)
        return _BLANKS[value.wide if isinstance(value, Number) else 2]

    return Launch(skeleton, substitute(arguments, blank), values)
