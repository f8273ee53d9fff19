"""`vecdot` under autograd. The gradient of each array is a sum of products with the other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import (
    converted,
    finished,
    incoming,
    real_only,
    tensors,
    working_type,
)
from rowfold.graph.operation import Arguments, Operation
from rowfold.operations.dot import DOT, product_type, repeated_axes, vector_axes
from rowfold.runtime.calls import call
from rowfold.runtime.torch_arrays import torch_type
from rowfold.support.dtypes import as_dtype


class _Vecdot(torch.autograd.Function):
    """Along the last axis."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        needs_a, needs_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(b if needs_a else None, a if needs_b else None)
        ctx.kinds = [(x.shape, x.dtype) for x in (a, b)]
        return rf.vecdot(a, b, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = incoming(grad)[..., None]

        def of(other: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
            axes = repeated_axes(shape, (*grad.shape[:-1], shape[-1]))
            return call(
                DOT, a=other, b=grad, axis=axes, keepdims=True, dtype=grad.dtype, out=None,
                out_dtype=dtype,
            ).reshape(shape)  # fmt: skip

        pairs = zip(ctx.saved_tensors, ctx.kinds, strict=True)
        return *(None if other is None else of(other, *kind) for other, kind in pairs), None


def differentiable(operation: Operation, arguments: Arguments) -> Tensor:
    a, b = tensors(arguments["a"], arguments["b"], beside=arguments["operands"])
    axis, chosen = arguments["axis"], arguments["dtype"]
    natural = torch_type(product_type(as_dtype(a.dtype, "a"), as_dtype(b.dtype, "b"), chosen))
    real_only(a.new_empty(0, dtype=natural))
    axes = vector_axes(tuple(a.shape), tuple(b.shape), axis)
    a, b = (x.movedim(own, -1) for x, own in zip((a, b), axes, strict=True))
    if not natural.is_floating_point:
        y = rf.vecdot(a.detach(), b.detach(), dtype=chosen)
    elif chosen is None or natural == working_type(natural):
        y = _Vecdot.apply(a, b, working_type(natural))
    else:
        y = _Vecdot.apply(converted(a, natural), converted(b, natural), working_type(natural))
    return finished(y.unsqueeze(axis) if arguments["keepdims"] else y, natural, arguments)
