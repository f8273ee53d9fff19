"""The norms under autograd. Backward measures x again wherever that costs no pass over memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import (
    finished,
    incoming,
    only_rounds,
    summed_to,
    tensors,
    working_type,
)
from rowfold.graph.operation import Arguments
from rowfold.operations.norm import ManyNormalizations, Normalization
from rowfold.operations.norm_gradient import NORM_GRADIENT
from rowfold.runtime.calls import call
from rowfold.runtime.options import real_number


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
        ctx.residual = residual.shape, residual.dtype
        ctx.set_materialize_grads(False)
        return y, s

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, added: Tensor | None = None) -> tuple[Any, ...]:
        grad, added = incoming(grad), incoming(added)
        x, weight, bias, factors = ctx.saved_tensors
        operation, settings, _ = ctx.node
        _, trains_weight, trains_bias, trains_residual, _ = ctx.needs_input_grad
        dx, dweight, dbias = added, None, None
        if grad is not None:
            bias = bias if trains_bias else None
            dx, dweight, dbias = call(
                NORM_GRADIENT, x=x, grad=grad, weight=weight, bias=bias, added=added,
                factors=factors, of=operation.name, trains_weight=trains_weight, **settings,
            )  # fmt: skip
        return (
            dx,
            dweight,
            dbias,
            summed_to(dx, *ctx.residual) if trains_residual and dx is not None else None,
            None,
        )


# Past the Python wrapper, which only serves torch.func and takes as long as a small kernel.
_apply = super(torch.autograd.Function, _Norm).apply


def _tiled(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """Written out, so that autograd sums its repeats. Sizes that do not divide fail later, by name."""
    if parameter is None or parameter.ndim > x.ndim:
        return parameter
    sizes = zip(parameter.shape, x.shape[x.ndim - parameter.ndim :], strict=True)
    return parameter.tile(
        [full // own if own > 1 and full % own == 0 else 1 for own, full in sizes]
    )


def differentiable(operation: Normalization, arguments: Arguments) -> Any:
    x, weight, bias, residual = tensors(
        arguments["x"],
        arguments["weight"],
        arguments["bias"],
        arguments["residual"],
        beside=arguments["operands"],
    )
    if arguments["repeat"]:
        weight, bias = _tiled(weight, x), _tiled(bias, x)
    out_dtype, offset = arguments["out_dtype"], arguments["weight_offset"]
    fused = only_rounds(arguments)
    settings = {
        "eps": arguments["eps"],
        "axis": arguments["axis"],
        "groups": arguments["groups"],
        "weight_offset": None if offset is None else real_number(offset, "weight_offset"),
    }
    stored = out_dtype if fused else working_type(x.dtype)
    result = _apply(x, weight, bias, residual, (operation, settings, stored))
    if fused:
        return result
    y = finished(result if residual is None else result[0], x.dtype, arguments)
    return y if residual is None else (y, result[1])


def each_differentiable(operation: ManyNormalizations, arguments: Arguments) -> list[Tensor]:
    return [rf.l2_norm(x, eps=arguments["eps"]) for x in arguments["xs"]]
