"""Scans under autograd. Each gradient is a scan that runs the other way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rowfold as rf
from rowfold import ops
from rowfold.frameworks.pytorch.autograd.common import (
    converted,
    incoming,
    mapped,
    real_only,
    summed_to,
    tensors,
    working_type,
)
from rowfold.graph.operation import Arguments, Node
from rowfold.numerics import math as m
from rowfold.numerics.monoids import Operator
from rowfold.operations.scan import SCAN, SCAN_GRADIENT, MonoidScan, Scan
from rowfold.runtime.calls import call, run
from rowfold.runtime.torch_arrays import concrete, torch_type
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import as_dtype


class _Direction(NamedTuple):
    axis: int
    reverse: bool

    def early(self, t: Tensor) -> Tensor:
        """All but the last step."""
        return t.narrow(self.axis, int(self.reverse), t.shape[self.axis] - 1)

    def late(self, t: Tensor) -> Tensor:
        return self.turned().early(t)

    def first(self, t: Tensor) -> Tensor:
        return t.narrow(self.axis, t.shape[self.axis] - 1 if self.reverse else 0, 1)

    def turned(self) -> _Direction:
        return _Direction(self.axis, not self.reverse)

    def joined(self, first: Tensor, rest: Tensor) -> Tensor:
        return torch.cat([rest, first] if self.reverse else [first, rest], self.axis)

    def pulled_back(
        self, grad: Tensor, links: Any, cuts: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """p[t] = grad[t] + links[t] p[t + 1], where `links` and `cuts` lie between the steps."""
        back = self.turned()
        result = torch.empty_like(grad, dtype=dtype or working_type(grad.dtype))
        last = back.first(result).copy_(back.first(grad)).squeeze(self.axis).clone()
        rf.linear_recurrence(
            links,
            self.early(grad),
            self.axis,
            initial=last,
            reset=cuts,
            reverse=back.reverse,
            out=self.early(result),
        )
        return result


def _times(a: Scalar, b: Scalar, skipped: Scalar = False) -> Scalar:
    return m.where(skipped, 0, a * b)


def _unless_zero(after: Scalar, before: Scalar) -> Scalar:
    return m.where(before == 0, 0, after * before)


def _of_product(way: _Direction, grad: Tensor, x: Tensor) -> Tensor:
    dtype = working_type(x.dtype)
    before = rf.scan(x, ops.multiply, way.axis, reverse=way.reverse, dtype=dtype, exclusive=True)
    # The factors after an element may overflow where those before it make up for that.
    after = way.pulled_back(grad, way.late(x), dtype=torch.float64)
    return mapped(bound(_unless_zero), x.dtype, after, before)


def _of_shares(op: Operator, way: _Direction, grad: Tensor, x: Tensor) -> Tensor:
    return call(SCAN_GRADIENT, x=x, grad=grad, op=op, axis=way.axis, reverse=way.reverse)


def _of_extreme(extreme: Callable[..., Any], way: _Direction, grad: Tensor, x: Tensor) -> Tensor:
    _, source = extreme(x, way.axis, reverse=way.reverse, return_indices=True)
    taken_over = way.early(source) != way.late(source)
    passed_over = way.joined(torch.zeros_like(way.first(source), dtype=torch.bool), ~taken_over)
    return mapped(bound(_times), x.dtype, way.pulled_back(grad, 1.0, taken_over), 1.0, passed_over)


# Of inclusive scans. That of a sum is not among them, since it does not read x.
_GRADIENTS: dict[Operator, Callable[[_Direction, Tensor, Tensor], Tensor]] = {
    ops.multiply: _of_product,
    ops.logaddexp: partial(_of_shares, ops.logaddexp),
    ops.hypot: partial(_of_shares, ops.hypot),
    ops.maximum: partial(_of_extreme, rf.cumulative_max),
    ops.minimum: partial(_of_extreme, rf.cumulative_min),
}


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Operator, way: _Direction, options: dict[str, Any]) -> Any:
        ctx.save_for_backward(*(() if op is ops.add else (x,)))
        ctx.call = op, way, options, x.dtype
        return run(Node(SCAN, options), x=x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
        grad = incoming(grad)
        op, way, options, dtype = ctx.call
        exclusive = options.get("exclusive", False)
        grad = way.late(grad) if options.get("include_initial") else grad
        if op is ops.add or grad.shape[way.axis] == 0:
            dx = rf.cumulative_sum(grad, way.axis, reverse=not way.reverse, exclusive=exclusive)
            return converted(dx, dtype), None, None, None
        if op not in _GRADIENTS:
            raise NotImplementedError(f"op: a scan by {op} has no derivative; use torch.no_grad()")
        (x,) = ctx.saved_tensors
        if not exclusive:
            return _GRADIENTS[op](way, grad, x), None, None, None
        unused = torch.zeros_like(way.first(x))
        if x.shape[way.axis] == 1:
            return unused, None, None, None
        return (
            way.turned().joined(unused, _GRADIENTS[op](way, way.late(grad), way.early(x))),
            None,
            None,
            None,
        )


def differentiable(operation: Scan, arguments: Arguments) -> Any:
    if isinstance(operation, MonoidScan):
        raise NotImplementedError("op: a user's Monoid has no derivative; use torch.no_grad()")
    x, chosen = arguments["x"], arguments["dtype"]
    dtype = x.dtype if chosen is None else torch_type(as_dtype(chosen, "dtype"))
    real_only(x, x.new_empty(0, dtype=dtype))
    x = x if x.ndim else x[None]
    x = converted(x, dtype) if dtype.is_floating_point and dtype.itemsize <= x.dtype.itemsize else x
    way = _Direction(*operation.axes(arguments, x.ndim), arguments["reverse"])
    return _Scan.apply(x, arguments["op"], way, arguments | {"x": None})


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Tensor, initial: Any, reset: Any, way: _Direction) -> Tensor:
        h = rf.linear_recurrence(a, b, way.axis, initial=initial, reset=reset, reverse=way.reverse)
        numbers = [None if isinstance(v, Tensor) else v for v in (a, initial)]
        ctx.save_for_backward(
            *(v if isinstance(v, Tensor) else None for v in (a, initial, reset)),
            h if ctx.needs_input_grad[0] else None,
        )
        ctx.call = way, numbers, b.dtype
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = incoming(grad)
        (a, initial, reset, h), (way, numbers, dtype) = ctx.saved_tensors, ctx.call
        trains_a, _, trains_initial, *_ = ctx.needs_input_grad
        if grad.shape[way.axis] == 0:
            da, dinitial = (None if v is None else torch.zeros_like(v) for v in (a, initial))
            return da, grad.to(dtype), dinitial, None, None
        slopes = grad.new_full((), numbers[0], dtype=torch.float64) if a is None else a
        slopes, cuts = (
            slopes.expand(grad.shape),
            None if reset is None else reset.expand(grad.shape),
        )
        links = numbers[0] if a is None else way.late(slopes)
        pull = way.pulled_back(grad, links, None if cuts is None else way.late(cuts))
        da = dinitial = None
        if trains_a:
            start = torch.full_like(way.first(h), numbers[1] or 0)
            if initial is not None:
                start = (
                    initial.expand(start.squeeze(way.axis).shape).unsqueeze(way.axis).to(h.dtype)
                )
            before = way.joined(start, way.early(h))
            da = summed_to(
                mapped(bound(_times), pull.dtype, pull, before, False if cuts is None else cuts),
                a.shape,
                a.dtype,
            )
        if trains_initial:
            skipped = False if cuts is None else way.first(cuts)
            first = mapped(bound(_times), pull.dtype, way.first(pull), way.first(slopes), skipped)
            dinitial = summed_to(first.squeeze(way.axis), initial.shape, initial.dtype)
        return da, converted(pull, dtype), dinitial, None, None


def differentiable_recurrence(operation: Scan, arguments: Arguments) -> Tensor:
    given = [concrete(arguments[name]) for name in ("a", "b", "initial", "reset")]
    pairs = zip(given, tensors(*given), (True, False, True, False), strict=True)
    a, b, initial, reset = (v if weak and type(v) in (int, float) else t for v, t, weak in pairs)
    real_only(a, b, initial)
    b = b if b.ndim else b[None]
    way = _Direction(*operation.axes(arguments, b.ndim), arguments["reverse"])
    return _Recurrence.apply(a, b, initial, reset, way)
