"""Softmax and its logarithm under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rowfold.frameworks.pytorch.autograd.common import (
    NO_POST,
    finished,
    incoming,
    only_rounds,
    tensors,
    working_type,
)
from rowfold.graph.operation import Arguments
from rowfold.operations.softmax import SOFTMAX_GRADIENT, Softmax
from rowfold.runtime.calls import call


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, where: Any, operation: Softmax, axis: Any, dtype: Any) -> Any:
        ctx.save_for_backward(x, where)
        ctx.options = {"axis": axis, "logarithm": operation.logarithm}
        plain = NO_POST | {"out": None, "out_dtype": dtype}
        return call(operation, x=x, where=where, axis=axis, **plain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, where = ctx.saved_tensors
        dx = call(SOFTMAX_GRADIENT, x=x, grad=incoming(grad), where=where, **ctx.options)
        return dx, None, None, None, None


def differentiable(operation: Softmax, arguments: Arguments) -> Tensor:
    x, where = tensors(arguments["x"], arguments["where"], beside=arguments["operands"])
    axis = operation.axes(arguments, x.ndim)
    if only_rounds(arguments):
        return _Softmax.apply(x, where, operation, axis, arguments["out_dtype"])
    natural = x.dtype if x.is_floating_point() else torch.float64
    y = _Softmax.apply(x, where, operation, axis, working_type(natural))
    return finished(y, natural, arguments)
