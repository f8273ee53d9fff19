"""Twins of reductions and scans."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from rowfold.api import extremes, scans, spreads, sums
from rowfold.fusion.arrays import TracedArray, converted, refused, reshape
from rowfold.fusion.dialects import TORCH
from rowfold.fusion.trace import fixed
from rowfold.fusion.twins.elementwise import formula
from rowfold.fusion.twins.shapes import broadcast, flat_without, one_axis
from rowfold.fusion.twins.twin import Request, as_array, define, twin
from rowfold.operations.elementwise import apply
from rowfold.planning.views import broadcast_shapes

Function = Callable[..., Any]


def axes(request: Request, x: TracedArray, axis: Any, empty_is_all: bool = True) -> Any:
    """As rowfold takes them. An array without axes has an axis 0 in both libraries."""
    request.likeness  # noqa: B018  (checks them)
    axis = tuple(fixed(axis)) if isinstance(axis, list | tuple) else fixed(axis)
    return (
        None if not x.ndim or (axis == () and empty_is_all and request.dialect is TORCH) else axis
    )


def _elements(request: Request, x: TracedArray, dtype: Any) -> Any:
    """The `dtype=` that gives the library's result: each has its own way with integers."""
    return request.dtype if dtype is not None or x._dtype.kind in "biu" else None


def _mask(where: Any) -> Any:
    return None if where is True else where


def _total(
    function: Function,
    request: Request,
    /,
    x: TracedArray,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = None,
) -> TracedArray:
    axis, dtype = axes(request, x, axis), _elements(request, x, dtype)
    return request.typed(function(x, axis, dtype=dtype, keepdims=keepdims, where=_mask(where)))


def _plain(
    function: Function,
    request: Request,
    /,
    x: TracedArray,
    axis: Any = None,
    keepdims: bool = False,
    where: Any = None,
) -> TracedArray:
    axis = axes(request, x, axis, empty_is_all=function not in (sums.any, sums.all))
    return request.typed(function(x, axis, keepdims=keepdims, where=_mask(where)))


def _from_axis_0(implementation: Function, request: Request, /, **arguments: Any) -> TracedArray:
    return implementation(request, **{"axis": 0} | arguments)


def _define_ufunc_method(name: str, implementation: Function, function: Function) -> None:
    keywords = ["x", "axis", "keepdims", "where", *["dtype"] * (implementation is not _plain)]
    method = partial(_from_axis_0, partial(implementation, function))
    define(method, "x axis dtype out keepdims", numpy=name, keywords=keywords)


_function: Function
for _name in ("sum", "nansum", "mean", "nanmean", "prod"):
    define(partial(_total, getattr(sums, _name)), "x axis dtype out keepdims", numpy=_name)
    define(partial(_total, getattr(sums, _name)), "x axis keepdims", torch=_name)
define(partial(_total, sums.nanprod), "x axis dtype out keepdims", numpy="nanprod")
define(partial(_total, sums.logsumexp), "x axis keepdims", torch="logsumexp special.logsumexp")
for _function, _numpy, _torch in (
    (extremes.max, "max amax", "amax"),
    (extremes.min, "min amin", "amin"),
    (extremes.nanmax, "nanmax", ""),
    (extremes.nanmin, "nanmin", ""),
    (extremes.argmax, "argmax", "argmax"),
    (extremes.argmin, "argmin", "argmin"),
    (sums.any, "any", "any"),
    (sums.all, "all", "all"),
    (sums.count_nonzero, "count_nonzero", "count_nonzero"),
):
    define(partial(_plain, _function), "x axis out keepdims", numpy=_numpy)
    define(partial(_plain, _function), "x axis keepdims", torch=_torch)


def _extreme(
    name: str,
    request: Request,
    /,
    x: TracedArray,
    axis: Any = None,
    keepdims: bool = False,
    y: Any = None,
) -> Any:
    """PyTorch's `max` and `min`, which are three functions each."""
    y = axis if isinstance(axis, TracedArray) else y
    if y is not None:
        return formula(request, f"{name}imum", x, y)
    if axis is None:
        return _plain(getattr(extremes, name), request, x)
    axis = axes(request, x, axis)
    values, indices = (
        getattr(extremes, n)(x, axis, keepdims=keepdims) for n in (name, f"arg{name}")
    )
    return request.typed((values, indices))


for _name in ("max", "min"):
    define(partial(_extreme, _name), "x axis keepdims", torch=_name)


@twin("x", torch="aminmax")
def _both_extremes(request: Request, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    axis = axes(request, x, axis)
    return request.typed(tuple(f(x, axis, keepdims=keepdims) for f in (extremes.min, extremes.max)))


@twin("x axis out keepdims", numpy="ptp")
def _range(request: Request, x: Any, axis: Any = None, keepdims: bool = False) -> TracedArray:
    axis = axes(request, x, axis)
    return extremes.max(x, axis, keepdims=keepdims) - extremes.min(x, axis, keepdims=keepdims)


def _spread(
    function: Function,
    request: Request,
    /,
    x: TracedArray,
    axis: Any = None,
    dtype: Any = None,
    correction: Any = None,
    unbiased: bool | None = None,
    keepdims: bool = False,
    where: Any = None,
) -> Any:
    if isinstance(axis, bool):  # torch.var(x, False)
        axis, unbiased = None, axis
    if correction is None:
        correction = int(request.dialect is TORCH if unbiased is None else unbiased)
    if dtype is not None and (request.dtype.kind in "biu" or x._dtype.kind == "c"):
        raise refused(f"{request.name} of {x.dtype} with `dtype={request.dtype}`")
    axis, dtype = axes(request, x, axis), _elements(request, x, dtype)
    y = function(x, axis, dtype=dtype, correction=correction, keepdims=keepdims, where=_mask(where))
    with_mean = isinstance(request.likeness, tuple)
    return request.typed((y, sums.mean(x, axis, keepdims=keepdims)) if with_mean else y)


for _name in ("var", "std", "nanvar", "nanstd"):
    _function = partial(_spread, getattr(spreads, _name))
    define(_function, "x axis dtype out correction keepdims", numpy=_name)
    if _name in ("var", "std"):
        define(_function, "x axis unbiased keepdims", torch=f"{_name} {_name}_mean")


@twin("x axis weights", numpy="average")
def _average(
    request: Request, x: Any, axis: Any = None, weights: Any = None, keepdims: bool = False
) -> TracedArray:
    if weights is None:
        return _total(sums.mean, request, x, axis, keepdims=keepdims)
    x, weights, axis = as_array(request, x), as_array(request, weights), fixed(axis)
    request.args, request.options = (
        (x,),
        {"weights": broadcast(weights[(0,) * weights.ndim], x.shape)},
    )
    if weights.shape != x.shape:
        along = one_axis(axis, x.ndim) if isinstance(axis, int) else None
        if along is None or weights.shape != (x.shape[along],):
            raise refused(f"{request.name} with weights that fit neither the array nor one axis")
        weights = reshape(weights, [-1, *[1] * (x.ndim - 1 - along)])
    weights = broadcast(converted(weights, request.dtype), x.shape)
    total, weight = (sums.sum(y, axis, keepdims=keepdims) for y in (x * weights, weights))
    return request.typed(total / weight)


@twin("x ord axis keepdims", both="linalg.vector_norm")
def _vector_norm(
    request: Request,
    x: TracedArray,
    ord: Any = 2,
    axis: Any = None,
    keepdims: bool = False,
    dtype: Any = None,
) -> TracedArray:
    if isinstance(ord, str) and ord != "fro":
        raise refused(f"{request.name} with the matrix norm {ord!r}")
    ord = 2 if ord is None or isinstance(ord, str) else fixed(ord)
    axis, dtype = axes(request, x, axis), dtype or _elements(request, x, None)
    x = x if dtype is None else converted(x, dtype)
    return request.typed(spreads.vector_norm(x, axis, ord=ord, keepdims=keepdims))


define(_vector_norm, "x ord axis keepdims out dtype", torch="norm")
define(_vector_norm, "x ord axis keepdims dtype", torch="Tensor.norm")


@twin("x ord axis keepdims", both="linalg.norm")
def _norm(
    request: Request,
    x: TracedArray,
    ord: Any = None,
    axis: Any = None,
    keepdims: bool = False,
    dtype: Any = None,
) -> TracedArray:
    count = x.ndim if axis is None else len(axis) if isinstance(axis, tuple | list) else 1
    if count > 1 and not (ord is None or isinstance(ord, str)):
        raise refused(f"{request.name} with the matrix norm {ord}", "use linalg.vector_norm")
    return _vector_norm(request, x, ord, axis, keepdims, dtype)


@twin("x y", both="linalg.vecdot", numpy="vecdot")
def _vecdot(request: Request, x: Any, y: Any, axis: Any = -1) -> TracedArray:
    x, y = as_array(request, x), as_array(request, y)
    if request.dialect is not TORCH:  # where each array has its own `axis`, which is not broadcast
        x, y = (_moved_last(each, axis) for each in (x, y))
        if x.shape[-1] != y.shape[-1]:
            raise ValueError(f"{request.name}: got vectors of {x.shape[-1]} and {y.shape[-1]}")
        axis = -1
    products = apply("mul", apply("conj", x), y, common=request.dtype)
    return request.typed(sums.sum(products, operator.index(axis)))


def _moved_last(x: TracedArray, axis: Any) -> TracedArray:
    axis = one_axis(axis, x.ndim)
    return x.transpose(*range(axis), *range(axis + 1, x.ndim), axis)


def broadcast_together(*arrays: TracedArray) -> list[TracedArray]:
    shape = broadcast_shapes([tuple(x.shape) for x in arrays])
    return [broadcast(x, shape) for x in arrays]


def _scan(
    function: Function,
    request: Request,
    /,
    x: TracedArray,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Any:
    flat, axis = flat_without(axis, x)
    if isinstance(request.likeness, tuple):
        found = function(flat, axis, return_indices=True)
    else:
        dtype = _elements(request, x, dtype)
        found = [function(flat, axis, dtype=dtype, include_initial=include_initial)]
    if request.dialect is TORCH and not x.ndim:
        found = [reshape(y, ()) for y in found]
    return request.typed(tuple(found) if len(found) > 1 else found[0])


for _function, _numpy, _torch in (
    (scans.cumulative_sum, "cumsum cumulative_sum", "cumsum"),
    (scans.cumulative_prod, "cumprod cumulative_prod", "cumprod"),
    (scans.cumulative_logsumexp, "", "logcumsumexp"),
    (scans.cumulative_max, "", "cummax"),
    (scans.cumulative_min, "", "cummin"),
):
    define(partial(_scan, _function), "x axis dtype out", numpy=_numpy, torch=_torch)

for _name, _implementation, _function, _cumulative in (
    ("add", _total, sums.sum, scans.cumulative_sum),
    ("multiply", _total, sums.prod, scans.cumulative_prod),
    ("logaddexp", _total, sums.logsumexp, scans.cumulative_logsumexp),
    ("maximum", _plain, extremes.max, scans.cumulative_max),
    ("minimum", _plain, extremes.min, scans.cumulative_min),
    ("fmax", _plain, extremes.nanmax, None),
    ("fmin", _plain, extremes.nanmin, None),
    ("logical_or", _plain, sums.any, None),
    ("logical_and", _plain, sums.all, None),
):
    _define_ufunc_method(f"{_name}.reduce", _implementation, _function)
    if _cumulative is not None:
        _define_ufunc_method(f"{_name}.accumulate", _scan, _cumulative)
