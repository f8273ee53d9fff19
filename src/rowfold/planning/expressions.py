"""Arrays that are described but not computed: what operations lower to, and kernels are cut from.

An expression has a shape and a dtype. Its values have the type that the dtype is computed with, so
those of 16-bit floats are not rounded until they are converted or stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count

from rowfold.numerics.bodies import Scan, Step
from rowfold.planning.elementwise import unchanged
from rowfold.planning.views import Shape, View, broadcast_shapes, dense_strides, same_shape
from rowfold.scalars.casts import rounded
from rowfold.scalars.tracing import Function, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import DType

_MOST_MAPPED_PARTS = 4  # of a concatenation; each takes its own copy of the maps that follow
_serials = count()


@dataclass(eq=False, repr=False)
class Expression:
    shape: Shape
    dtype: DType
    inputs: tuple[Expression, ...]
    order: Shape | None  # strides that rank its axes in memory, if it is stored; None for C order
    serial: int = field(default_factory=lambda: next(_serials), init=False)  # above its inputs'

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def like(self) -> View | None:
        return None if self.order is None else View(0, self.dtype, self.shape, self.order)

    @property
    def weak(self) -> bool:
        return False


@dataclass(eq=False, repr=False)
class Load(Expression):
    view: View

    @property
    def weak(self) -> bool:
        return self.view.weak


class Unknown(Expression):
    """Stands for an array while what is made of it is transformed. Nothing is folded into it."""


@dataclass(eq=False, repr=False)
class Mapped(Expression):
    """The one result of `function` on its inputs, which broadcast."""

    function: Function


class Converted(Mapped):
    """Its input as it would be read back after a store as `dtype`."""


@dataclass(eq=False, repr=False)
class Collective(Expression):
    """A reduction, a norm's measurement or a scan. Only its `Result`s have values.

    The first `arity` inputs broadcast to `domain` and make up an element. The rest are operands.
    """

    step: Step  # with its value numbers still to be filled in
    domain: Shape
    axes: Shape
    arity: int
    dtypes: tuple[DType, ...]

    @property
    def length(self) -> int:
        return math.prod(self.domain[axis] for axis in self.axes)


@dataclass(eq=False, repr=False)
class Result(Expression):
    number: int


@dataclass(eq=False, repr=False)
class Transposed(Expression):
    axes: Shape


@dataclass(eq=False, repr=False)
class Sliced(Expression):
    axis: int
    start: int
    step: int


class Reshaped(Expression):
    """The same elements in C order."""


@dataclass(eq=False, repr=False)
class Concatenated(Expression):
    axis: int
    leaves: int  # its parts, with those of concatenations among them

    @property
    def has_halves(self) -> bool:
        """A kernel can then compute both for each element, and choose one."""
        return len(self.inputs) == 2 and self.inputs[0].shape == self.inputs[1].shape

    def parts(self) -> list[tuple[Expression, int, int]]:
        """Each input, and where along the axis it starts and stops."""
        stops = accumulate(part.shape[self.axis] for part in self.inputs)
        pairs = zip(self.inputs, stops, strict=True)
        return [(part, stop - part.shape[self.axis], stop) for part, stop in pairs]


@dataclass(eq=False, repr=False)
class Source(Expression):
    """Rows or bags of a table. Kernels of its own can map each value before they store it.

    They are planned by `plan(job, views of the inputs, formula or None, its operands, output)`. Rows
    can also be loads of any other kernel, from the view that `virtual(job, views of the inputs)` gives.
    """

    name: str
    plan: Callable[..., None]
    virtual: Callable[..., View] | None = None
    is_decoded: bool = False
    takes_batches: bool = False  # one more first axis in its inputs gives one more in its result
    reads_all: bool = False  # of its inputs, which are no table and ids
    # From the job, the source and its gradient, to the gradients of its first inputs.
    derivative: Callable[..., Sequence[Expression | None]] | None = None


def load(view: View) -> Load:
    return Load(view.shape, view.dtype, (), view.strides, view)


def mapped(
    function: Function, inputs: Sequence[Expression], dtype: DType, kind: type[Mapped] = Mapped
) -> Expression:
    shape = broadcast_shapes([x.shape for x in inputs])
    whole = [x for x in inputs if same_shape(x.shape, shape)]
    order = whole[0].order if whole else None
    for x in whole:
        # Mapped part by part, a concatenation needs no memory of its own.
        if isinstance(x, Concatenated) and x.leaves <= _MOST_MAPPED_PARTS:
            wide, axis = [broadcast(other, shape) for other in inputs], x.axis
            parts = (
                [sliced(other, axis, start, stop) for other in wide] for _, start, stop in x.parts()
            )
            return concatenated([mapped(function, p, dtype, kind) for p in parts], axis, order)
    return kind(shape, dtype, tuple(inputs), order, function)


def _rounded(dtype: DType, x: Scalar) -> tuple[Scalar]:
    return (rounded(x, dtype),)


def converted(x: Expression, dtype: DType) -> Expression:
    return mapped(bound(_rounded, dtype), [x], dtype, Converted)


def collective(
    step: Step,
    elements: Sequence[Expression],
    operands: Sequence[Expression],
    axes: Shape,
    dtypes: Sequence[DType],
    order: Shape | None = None,
) -> list[Expression]:
    """The results of `step` over `axes` of the first element. A reduction keeps them, with size 1."""
    shape = domain = elements[0].shape
    if not isinstance(step, Scan):
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(domain))
    whole = Collective(
        shape,
        dtypes[0],
        (*elements, *operands),
        None,
        step,
        domain,
        axes,
        len(elements),
        (*dtypes,),
    )
    return [Result(shape, dtype, (whole,), order, n) for n, dtype in enumerate(dtypes)]


def broadcast(x: Expression, shape: Shape, argument: str = "operands") -> Expression:
    view = (x.view if isinstance(x, Load) else _dense(x)).broadcast(shape, argument)
    if same_shape(x.shape, shape):
        return x
    return (
        load(view) if isinstance(x, Load) else Mapped(shape, x.dtype, (x,), None, bound(unchanged))
    )


def _dense(x: Expression) -> View:
    return View(0, x.dtype, x.shape, dense_strides(x.shape, x.like))


def transposed(x: Expression, axes: Shape) -> Expression:
    view = x.view if isinstance(x, Load) else _dense(x)
    shape, strides = (tuple(each[axis] for axis in axes) for each in (view.shape, view.strides))
    if isinstance(x, Load):
        return load(view._replace(shape=shape, strides=strides))
    return Transposed(shape, x.dtype, (x,), strides, axes)


def sliced(x: Expression, axis: int, start: int, stop: int, step: int = 1) -> Expression:
    """`start` and `stop` are as in a range."""
    size = max(-((start - stop) // step), 0)
    if step == 1 and size == x.shape[axis]:
        return x
    if isinstance(x, Load):
        view = x.view.sliced(axis, start, start + 1) if size else x.view
        return load(view.with_axes(axis, axis + 1, (size,), (view.strides[axis] * step,)))
    for part, first, end in x.parts() if isinstance(x, Concatenated) and x.axis == axis else ():
        if step == 1 and first <= start and stop <= end:
            return sliced(part, axis, start - first, stop - first)
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return Sliced(shape, x.dtype, (x,), x.order, axis, start, step)


def flipped(x: Expression, axis: int) -> Expression:
    return sliced(x, axis, x.shape[axis] - 1, -1, -1)


def reshaped(x: Expression, shape: Shape) -> Expression:
    if same_shape(x.shape, shape):
        return x
    if isinstance(x, Load) and (view := x.view.reshaped(shape)) is not None:
        return load(view)
    kept = _dense(x).reshaped(shape)
    return Reshaped(shape, x.dtype, (x,), None if kept is None else kept.strides)


def concatenated(parts: Sequence[Expression], axis: int, order: Shape | None = None) -> Expression:
    """Of parts with one dtype, whose other axes match."""
    if len(parts) > 1:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    first, size = parts[0].shape, sum(part.shape[axis] for part in parts)
    shape = (*first[:axis], size, *first[axis + 1 :])
    leaves = sum(part.leaves if isinstance(part, Concatenated) else 1 for part in parts)
    return Concatenated(shape, parts[0].dtype, (*parts,), order, axis, leaves)
