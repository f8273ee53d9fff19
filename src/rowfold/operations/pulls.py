"""What the derivatives of operations are written with. See `Operation.pull_back`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rowfold.graph import derivatives
from rowfold.planning.expressions import Expression, broadcast, concatenated, load, mapped
from rowfold.planning.views import Shape, number
from rowfold.scalars.tracing import Formula, Tracer, bound
from rowfold.scalars.values import Scalar, Value, convert
from rowfold.support.dtypes import DType, computed, is_real_float


class Pull(NamedTuple):
    """A call that has run, before any `post`, and what pulls on its results."""

    grads: Sequence[Any]  # for each result, an expression of its shape or None
    results: Sequence[Expression]
    statistics: Sequence[Expression]

    @property
    def grad(self) -> Expression:
        return self.grads[0]


def _zero(dtype: DType, anything: Value) -> tuple[Value]:
    return (anything.scope.constant(0, dtype),)


def zeros(shape: Shape, dtype: DType) -> Expression:
    return mapped(bound(_zero, computed(dtype)), [load(number(0).broadcast(shape))], dtype)


def padded(x: Expression, axis: int, before: int, after: int) -> Expression:
    """With so many zeros along `axis`."""
    first, last = (
        zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in (before, after)
    )
    return concatenated([first, x, last], axis, x.order)


def each_element(function: Callable[..., Scalar], args: Sequence[Any], dtype: DType) -> Expression:
    """A real `function` of expressions and numbers.

    Only those that it uses are read, and they decide its shape. So the gradient of a sum reads no term.
    """
    tracer, arrays = Tracer(), [x for x in args if isinstance(x, Expression)]
    values = [
        tracer.input(computed(x.dtype), x.weak) if isinstance(x, Expression) else x for x in args
    ]
    formula, used = tracer.finish([convert(tracer, function(*values), computed(dtype))]).pruned()
    return mapped(formula, [arrays[n] for n in used] or [load(number(0))], dtype)


def product(grad: Expression, factor: Expression) -> Expression:
    return each_element(lambda g, f: g * f.astype(g.dtype), [grad, factor], computed(grad.dtype))


def added(a: Expression, b: Expression) -> Expression:
    return each_element(lambda a, b: a + b, [a, b], computed(a.dtype))


def through_formula(formula: Formula, grad: Expression, args: Sequence[Expression]) -> list[Any]:
    """The gradient of each argument, in the shape of the result. None where it is no float."""

    def of(which: int) -> Expression:
        share = partial(derivatives.gradient, formula, which)
        return broadcast(each_element(share, [grad, *args], formula.dtypes[0]), grad.shape)

    return [of(n) if is_real_float(x.dtype) else None for n, x in enumerate(args)]


def no_monoids() -> NotImplementedError:
    return NotImplementedError("op: a user's Monoid has no derivative; use torch.no_grad()")
