"""Twins of PyTorch's softmax, norms and embedding."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from rowfold.api import elementwise, norms, spreads, sums
from rowfold.fusion.arrays import TracedArray, converted, refused, take
from rowfold.fusion.trace import fixed
from rowfold.fusion.twins.reductions import Function, axes, broadcast_together
from rowfold.fusion.twins.twin import Request, define, twin
from rowfold.operations.elementwise import apply
from rowfold.support.dtypes import computed


def _softmax(
    function: Function, request: Request, /, x: TracedArray, axis: Any = None, dtype: Any = None
) -> TracedArray:
    if axis is None:
        raise refused(f"{request.name} without `dim=`")
    return function(converted(x, request.dtype), axes(request, x, axis))


for _name in ("softmax", "log_softmax"):
    _function = partial(_softmax, getattr(elementwise, _name))
    define(_function, "x axis dtype", torch=f"{_name} special.{_name}")


def _last_axes(x: TracedArray, normalized_shape: Any, *parameters: Any) -> tuple[int, ...]:
    shape = tuple(map(operator.index, normalized_shape))
    others = [tuple(p.shape) for p in parameters if p is not None]
    if not shape or any(other != shape for other in (x.shape[-len(shape) :], *others)):
        shapes = ", ".join(map(str, (tuple(x.shape), *others)))
        raise ValueError(f"normalized_shape: got {shape} for arrays of shape {shapes}")
    return tuple(range(-len(shape), 0))


@twin("x normalized_shape weight bias eps", torch="layer_norm")
def _layer_norm(
    request: Request,
    x: TracedArray,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> TracedArray:
    axis = _last_axes(x, normalized_shape, weight, bias)
    return converted(norms.layer_norm(x, weight, bias, eps=eps, axis=axis), x._dtype)


@twin("x normalized_shape weight eps", torch="rms_norm")
def _rms_norm(
    request: Request, x: TracedArray, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> TracedArray:
    axis = _last_axes(x, normalized_shape, weight)
    eps = float(np.finfo(computed(x._dtype)).eps) if eps is None else eps
    return converted(norms.rms_norm(x, weight, eps=eps, axis=axis), x._dtype)


@twin("x num_groups weight bias eps", torch="group_norm")
def _group_norm(
    request: Request,
    x: TracedArray,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> TracedArray:
    return converted(norms.group_norm(x, fixed(num_groups), weight, bias, eps=eps), x._dtype)


@twin("x ord axis eps out", torch="nn.functional.normalize")
def _normalize(
    request: Request, x: TracedArray, ord: Any = 2, axis: Any = 1, eps: Any = 1e-12
) -> TracedArray:
    norm = spreads.vector_norm(x, axes(request, x, axis), ord=fixed(ord), keepdims=True)
    return apply("truediv", x, apply("clip", norm, eps, None), common=request.dtype)


@twin("x y axis eps", torch="cosine_similarity")
def _cosine_similarity(
    request: Request, x: TracedArray, y: TracedArray, axis: Any = 1, eps: Any = 1e-8
) -> TracedArray:
    pair = broadcast_together(converted(x, request.dtype), converted(y, request.dtype))
    units = (_normalize(request, each, 2, axis, eps) for each in pair)
    return request.typed(sums.sum(apply("mul", *units), axes(request, pair[0], axis)))


@twin("x axis", torch="nn.functional.glu")
def _glu(request: Request, x: TracedArray, axis: Any = -1) -> TracedArray:
    if x.shape[axis] % 2:
        raise ValueError(
            f"{request.name}: got an axis of size {x.shape[axis]}, expected an even one"
        )
    value, gate = x.chunk(2, axis)
    return value * gate.sigmoid()


@twin("x p training inplace", torch="nn.functional.dropout")
def _dropout(request: Request, x: TracedArray, p: Any = 0.5, training: bool = True) -> TracedArray:
    if training and p:
        raise refused(f"{request.name} in training")
    return x


@twin("x weight padding_idx max_norm norm_type", torch="nn.functional.embedding")
def _embedding(
    request: Request,
    x: TracedArray,
    weight: TracedArray,
    padding_idx: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TracedArray:
    if scale_grad_by_freq or sparse:
        raise refused(f"{request.name} with `{'sparse' if sparse else 'scale_grad_by_freq'}=`")
    rows = take(weight, x, 0, wraps=False)
    if padding_idx is None:
        return rows
    is_padding = apply("eq", x, range(len(weight))[padding_idx])
    return apply("where", is_padding[..., None], apply("detach", rows), rows)
