"""The norms under autograd. Backward measures x again wherever that costs no pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rowfold.api import norms
from rowfold.api.norm_gradients import norm_backward
from rowfold.frameworks.pytorch.autograd.common import (
    finished,
    incoming,
    summed_to,
    tensors,
    working_type,
)
from rowfold.runtime.options import real_number


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, settings: Any) -> Any:
        y, s, factors = norms.norm(x, weight, bias, residual, *settings)
        ctx.settings = settings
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
        kind, eps, axis, groups, offset, _ = ctx.settings
        _, trains_weight, trains_bias, trains_residual, _ = ctx.needs_input_grad
        dx, dweight, dbias = added, None, None
        if grad is not None:
            bias = bias if trains_bias else None
            dx, dweight, dbias = norm_backward(
                kind,
                grad,
                x,
                weight,
                bias,
                eps,
                axis,
                offset,
                groups,
                added,
                trains_weight,
                factors,
            )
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


def norm(
    kind: str,
    default_eps: float,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float | None = None,
    axis: Any = -1,
    groups: int | None = None,
    residual: Any = None,
    repeat: bool = False,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
    post: Any = None,
    operands: Sequence[Any] = (),
) -> Any:
    x, weight, bias, residual = tensors(x, weight, bias, residual, beside=operands)
    if repeat:
        weight, bias = _tiled(weight, x), _tiled(bias, x)
    fused = (
        post is None
        and not operands
        and (out_dtype is None or getattr(out_dtype, "is_floating_point", False))
    )
    settings = (
        kind,
        default_eps if eps is None else eps,
        axis,
        groups,
        real_number(weight_offset, "weight_offset"),
        out_dtype if fused else working_type(x.dtype),
    )
    result = _apply(x, weight, bias, residual, settings)
    if fused:
        return result
    y = finished(result if residual is None else result[0], x.dtype, out_dtype, post, operands)
    return y if residual is None else (y, result[1])


def _group_norm(x: Any, groups: int, *args: Any, **options: Any) -> Tensor:
    return norm("group", 1e-5, x, *args, groups=groups, **options)


def _many(xs: Iterable[Tensor], **options: Any) -> list[Tensor]:
    return [norms.l2_norm(x, **options) for x in xs]


RULES: dict[str, Callable[..., Any]] = {
    "rms_norm": partial(norm, "rms", 1e-6),
    "layer_norm": partial(norm, "layer", 1e-5),
    "l2_norm": partial(norm, "l2", 1e-12),
    "group_norm": _group_norm,
    "l2_norm_many": _many,
}
