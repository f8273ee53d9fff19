"""`astype` under autograd. Unlike a program, it saves nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import incoming, real_only
from rowfold.graph.operation import Arguments, Operation


class _Astype(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: Any) -> Tensor:
        ctx.dtype = x.dtype
        return rf.astype(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return rf.astype(incoming(grad), ctx.dtype), None


def differentiable(operation: Operation, arguments: Arguments) -> Tensor:
    y = _Astype.apply(arguments["x"], arguments["dtype"])
    real_only(arguments["x"], y)
    return y
