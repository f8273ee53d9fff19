"""The functions of `rowfold.math`, and casts, under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import (
    incoming,
    real_only,
    recalled,
    remember,
    tensors_and_numbers,
)
from rowfold.graph.operation import Arguments, Operation
from rowfold.operations.elementwise import APPLY
from rowfold.operations.elementwise_gradient import APPLY_GRADIENT
from rowfold.runtime.calls import call


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Arguments, *args: Any) -> Tensor:
        remember(ctx, args)
        ctx.options = options
        return call(APPLY, args=args, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        given = {"grad": incoming(grad), "args": recalled(ctx), **ctx.options}
        needs = enumerate(ctx.needs_input_grad[1:])
        return None, *(
            call(APPLY_GRADIENT, which=n, **given) if need else None for n, need in needs
        )


def differentiable(operation: Operation, arguments: Arguments) -> Tensor:
    args = tensors_and_numbers(*arguments["args"])
    real_only(*args)
    return _Apply.apply({name: arguments[name] for name in operation.options}, *args)


class _Astype(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: Any) -> Tensor:
        ctx.dtype = x.dtype
        return rf.astype(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return rf.astype(incoming(grad), ctx.dtype), None


def differentiable_cast(operation: Operation, arguments: Arguments) -> Tensor:
    y = _Astype.apply(arguments["x"], arguments["dtype"])
    real_only(arguments["x"], y)
    return y
