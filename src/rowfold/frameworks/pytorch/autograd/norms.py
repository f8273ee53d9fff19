"""A plain norm under autograd, with the kernels of the `*_backward` functions.

They measure x again in the pass that forms the gradient, so the forward pass stores nothing more. And
after a residual, the sum is saved in place of its two terms.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd import single_calls
from rowfold.frameworks.pytorch.autograd.common import (
    differentiated_anew,
    incoming,
    is_recorded,
    tensors,
)
from rowfold.graph.operation import Arguments
from rowfold.operations.norm import ManyNormalizations, Normalization
from rowfold.operations.norm_gradient import NORM_GRADIENT
from rowfold.runtime.calls import call
from rowfold.runtime.options import real_number
from rowfold.runtime.torch_arrays import is_transforming


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, node: Any) -> Any:
        operation, settings, out_dtype = ctx.node = node
        y, s, factors = call(
            operation, x=x, weight=weight, bias=bias, residual=residual, out=None,
            out_dtype=out_dtype, repeat=False, keeps_factors=True, **settings,
        )  # fmt: skip
        ctx.save_for_backward(x if s is None else s, weight, bias, factors)
        if s is None:
            return y
        ctx.set_materialize_grads(False)
        return y, s

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, added: Tensor | None = None) -> tuple[Any, ...]:
        grad, added = incoming(grad), incoming(added)
        x, weight, bias, factors = ctx.saved_tensors
        operation, settings, out_dtype = ctx.node
        _, trains_weight, trains_bias, trains_residual, _ = ctx.needs_input_grad
        dx, dweight, dbias = added, None, None
        if grad is not None and is_recorded():

            def again(x: Tensor, weight: Any, bias: Any) -> list[Tensor]:
                given = {"x": x, "weight": weight, "bias": bias, "out_dtype": out_dtype}
                return [single_calls.differentiable(operation, _PLAIN | settings | given)]

            needs = x.requires_grad, trains_weight, trains_bias
            dx, dweight, dbias = differentiated_anew(again, (x, weight, bias), needs, [grad])
            dx = dx if added is None else dx + added
        elif grad is not None:
            bias = bias if trains_bias else None
            dx, dweight, dbias = call(
                NORM_GRADIENT, x=x, grad=grad, weight=weight, bias=bias, added=added,
                factors=factors, of=operation.name, trains_weight=trains_weight, **settings,
            )  # fmt: skip
        return dx, dweight, dbias, dx if trains_residual else None, None


_PLAIN = {"residual": None, "out": None, "repeat": False, "keeps_factors": False}
# Past the Python wrapper, which only serves torch.func and takes as long as a small kernel.
_apply = super(torch.autograd.Function, _Norm).apply


def differentiable(operation: Normalization, arguments: Arguments) -> Any:
    out_dtype, offset = arguments["out_dtype"], arguments["weight_offset"]
    if (
        arguments["post"] is not None
        or arguments["operands"]
        or arguments["repeat"]
        or not (out_dtype is None or getattr(out_dtype, "is_floating_point", False))
        or is_transforming()
    ):
        return single_calls.differentiable(operation, arguments)
    x, weight, bias, residual = tensors(
        arguments["x"], arguments["weight"], arguments["bias"], arguments["residual"]
    )
    if residual is not None and (residual.shape != x.shape or residual.dtype != x.dtype):
        return single_calls.differentiable(operation, arguments)
    settings = {
        "eps": arguments["eps"],
        "axis": arguments["axis"],
        "groups": arguments["groups"],
        "weight_offset": None if offset is None else real_number(offset, "weight_offset"),
    }
    return _apply(x, weight, bias, residual, (operation, settings, out_dtype))


def each_differentiable(operation: ManyNormalizations, arguments: Arguments) -> list[Tensor]:
    return [rf.l2_norm(x, eps=arguments["eps"]) for x in arguments["xs"]]
