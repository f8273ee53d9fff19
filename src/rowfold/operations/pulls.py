"""What the derivatives of operations are written with. See `Operation.pull_back`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowfold.planning.expressions import Expression, concatenated, load, mapped
from rowfold.planning.views import Shape, number
from rowfold.scalars.complexes import choose, to_type
from rowfold.scalars.tracing import Tracer, bound
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import DType, computed


class Pull(NamedTuple):
    """A call that has run, before any `post`, and what pulls on its results."""

    grads: Sequence[Any]  # for each result, an expression of its shape or None
    results: Sequence[Expression]
    statistics: Sequence[Expression]
    wanted: Sequence[tuple[str, int]] = ()  # the arrays that need a gradient, by name and place

    @property
    def grad(self) -> Expression:
        return self.grads[0]


def _zero(dtype: DType, anything: Value) -> tuple[Value]:
    return (to_type(anything.scope, 0, dtype),)


def zeros(shape: Shape, dtype: DType) -> Expression:
    return mapped(bound(_zero, computed(dtype)), [load(number(0).broadcast(shape))], dtype)


def padded(x: Expression, axis: int, before: int, after: int) -> Expression:
    """With so many zeros along `axis`."""
    first, last = (
        zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in (before, after)
    )
    return concatenated([first, x, last], axis, x.order)


def each_element(function: Callable[..., Scalar], args: Sequence[Any], dtype: DType) -> Expression:
    """A `function` of expressions and numbers.

    Of real ones, only those that it uses are read, and they decide its shape. So the gradient of a sum
    reads no term.
    """
    tracer, arrays = Tracer(), [x for x in args if isinstance(x, Expression)]
    values = [
        tracer.input(computed(x.dtype), x.weak) if isinstance(x, Expression) else x for x in args
    ]
    formula = tracer.finish([to_type(tracer, function(*values), computed(dtype))])
    if all(x.dtype.kind != "c" for x in arrays):
        formula, used = formula.pruned()
        arrays = [arrays[n] for n in used]
        if len(formula.nodes) == len(arrays) == 1 and arrays[0].inputs and arrays[0].dtype == dtype:
            return arrays[0]
    return mapped(formula, arrays or [load(number(0))], dtype)


def is_inexact(x: Expression | None) -> bool:
    return x is not None and computed(x.dtype).kind in "fc"


def typed(x: Expression, dtype: DType) -> Expression:
    """Unlike `converted`, it does not round to fewer than 32 bits. It drops an imaginary part."""
    if x.dtype == dtype:
        return x
    is_real = x.dtype.kind == "c" and dtype.kind != "c"
    return each_element(lambda value: value.real if is_real else value, [x], dtype)


def product(grad: Expression, factor: Expression) -> Expression:
    return each_element(lambda g, f: g * f.astype(g.dtype), [grad, factor], computed(grad.dtype))


def added(a: Expression | None, b: Expression) -> Expression:
    return b if a is None else each_element(operator.add, [a, b], computed(a.dtype))


def masked(mask: Expression | None, x: Expression, otherwise: Any = 0) -> Expression:
    return x if mask is None else each_element(choose, [mask, x, otherwise], computed(x.dtype))


def refuse_complex(*arrays: Expression) -> None:
    if any(x.dtype.kind == "c" for x in arrays):
        raise NotImplementedError("this function has no derivative for complex numbers")
