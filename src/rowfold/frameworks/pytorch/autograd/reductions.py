"""Reductions under autograd. Each gradient is one element-wise pass over x, after any counting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import (
    NO_POST,
    converted,
    finished,
    incoming,
    mapped,
    real_only,
    tensors,
    working_type,
)
from rowfold.graph import slopes
from rowfold.graph.operation import Arguments, Node
from rowfold.operations.reduction import EXTREME_SIZE, MonoidReduction, Reduction
from rowfold.runtime.calls import run
from rowfold.runtime.torch_arrays import torch_type
from rowfold.scalars.tracing import Bound, bound
from rowfold.support.dtypes import as_dtype


@dataclass
class _Reduced:
    """See `graph.slopes.Reduced`."""

    operation: Reduction
    arguments: Arguments
    x: Tensor
    y: Tensor
    extras: Sequence[Tensor]

    def again(self, first: Bound | None = None, share: bool = False, **changes: Any) -> Any:
        x = self.x if first is None else mapped(first, self.y.dtype, self.x)
        return run(Node(EXTREME_SIZE if share else self.operation, self.arguments), x=x, **changes)

    def how_many(self, test: Bound) -> Tensor:
        axis, where = self.arguments["axis"], self.arguments["where"]
        return rf.count_nonzero(mapped(test, torch.bool, self.x), axis, keepdims=True, where=where)

    def share(self) -> Any:
        return 1 / self.length()

    def length(self) -> Any:
        skips_nan = self.operation.skips_nan
        if self.arguments["where"] is not None or skips_nan:
            return self.how_many(bound(slopes.is_counted, skips_nan)).to(self.y.dtype)
        # A tensor, so that a length that varies does not make torch.compile start again.
        return self.y.new_full((), math.prod(self.x.shape[axis] for axis in self.arguments["axis"]))


class _Reduction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, where: Any, operation: Any, arguments: Arguments) -> Tensor:
        result = run(Node(operation.with_extras, arguments), x=x, where=where)
        y, *extras = result if isinstance(result, list) else [result]
        slope = operation.slope
        if slope.divisor is None or operation.skips_nan or where is not None:
            ctx.save_for_backward(x, y if slope.reads_result else None, where, *extras)
        ctx.call = operation, arguments, x.shape, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = incoming(grad)
        operation, arguments, shape, dtype = ctx.call
        if not (saved := ctx.saved_tensors):
            divisor = operation.slope.divisor(math.prod(shape[axis] for axis in arguments["axis"]))
            return converted(grad / divisor, dtype).expand(shape), None, None, None
        x, y, where, *extras = saved
        call = _Reduced(
            operation, arguments | {"where": where}, x, grad if y is None else y, extras
        )
        slope, operands = operation.slope.terms(call)
        formula = bound(slopes.gradient, slope, operation.skips_nan)
        dx = mapped(formula, dtype, x, grad, True if where is None else where, *operands)
        return dx, None, None, None


def differentiable(operation: Reduction, arguments: Arguments) -> Tensor:
    if isinstance(operation, MonoidReduction):
        raise NotImplementedError("op: a user's Monoid has no derivative; use torch.no_grad()")
    x, where = tensors(arguments["x"], arguments["where"], beside=arguments["operands"])
    chosen = arguments["dtype"]
    natural = x.dtype if chosen is None else torch_type(as_dtype(chosen, "dtype"))
    if operation.slope is not None:
        real_only(x, x.new_empty(0, dtype=natural))
    if operation.slope is None or not natural.is_floating_point:
        y = run(Node(operation, arguments | NO_POST), x=x.detach(), where=where)
        return finished(y, y.dtype, arguments)
    axes = operation.axes(arguments, x.ndim)
    x = converted(x, natural) if natural.itemsize <= x.dtype.itemsize else x
    # The tensors go through `save_for_backward`, not through the arguments.
    plain = {"x": None, "where": None, "axis": axes, "keepdims": True}
    y = _Reduction.apply(
        x, where, operation, arguments | NO_POST | plain | {"out_dtype": working_type(natural)}
    )
    return finished(y if arguments["keepdims"] else y.squeeze(axes), natural, arguments)
