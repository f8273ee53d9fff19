"""Twins that only move elements. Where the library gives a view, that of a sample shows which."""

from __future__ import annotations

import math
import operator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from rowfold.fusion.arrays import (
    TracedArray,
    converted,
    refused,
    reshape,
    sliced,
    take,
    take_along,
    transpose,
)
from rowfold.fusion.dialects import TORCH
from rowfold.fusion.trace import fixed
from rowfold.fusion.twins.twin import Request, as_array, define, twin
from rowfold.operations.elementwise import apply
from rowfold.operations.rearranging import BROADCAST, CONCATENATE
from rowfold.planning.views import broadcast_shapes, checked_axes
from rowfold.runtime.calls import call


def one_axis(axis: Any, rank: int) -> int:
    return checked_axes(operator.index(axis), rank)[0]


def broadcast(x: TracedArray, shape: Any) -> TracedArray:
    return call(BROADCAST, x=x, shape=tuple(shape))


def flat_without(axis: Any, x: TracedArray) -> tuple[TracedArray, int]:
    """For functions that work on the flattened array if they are given no axis."""
    x = reshape(x, [math.prod(x.shape)]) if axis is None or not x.ndim else x
    return x, 0 if axis is None else one_axis(axis, x.ndim)


@twin(
    "x ...",
    both="reshape squeeze",
    numpy="expand_dims",
    torch="view view_as reshape_as unsqueeze flatten unflatten",
)
def _reshape(request: Request, x: TracedArray) -> TracedArray:
    like = request.as_view()
    if like.dtype != x.dtype:
        raise refused(f"{request.name} with a dtype")
    return reshape(x, like.shape)


@twin("x order", both="ravel")
def _ravel(request: Request, x: TracedArray) -> TracedArray:
    return flat_without(None, x)[0]


define(lambda request, x: apply("copy", _ravel(request, x)), "x order", numpy="flatten")


@twin("x ...", both="broadcast_to", torch="expand expand_as")
def _broadcast(request: Request, x: TracedArray) -> TracedArray:
    return broadcast(x, request.as_view().shape)


@twin(
    "x ...",
    both="T mT transpose swapaxes moveaxis",
    numpy="permute_dims matrix_transpose",
    torch="t permute movedim swapdims",
)
def _transpose(request: Request, x: TracedArray) -> TracedArray:
    """Each axis of the sample has its own number as its size."""
    return transpose(x, request.as_view(lambda shape: tuple(range(len(shape)))).shape)


@twin("x axis ...", both="flip")
def _flip(request: Request, x: TracedArray, axis: Any = None) -> TracedArray:
    request.likeness  # noqa: B018  (checks the axes)
    axes = request.args[1:] if len(request.args) > 2 else range(x.ndim) if axis is None else axis
    for each in np.ravel(fixed(axes)) if x.ndim else ():
        x = sliced(x, one_axis(each, x.ndim), None, None, -1)
    return apply("copy", x) if request.dialect is TORCH else x


@twin("x axis start length", torch="narrow")
def _narrow(request: Request, x: TracedArray, axis: Any, start: Any, length: Any) -> TracedArray:
    request.as_view()
    axis = one_axis(axis, x.ndim)
    start = start + x.shape[axis] if start < 0 else start
    return sliced(x, axis, start, start + length)


@twin("x axis ids", torch="select")
def _select(request: Request, x: TracedArray, axis: Any, ids: Any) -> TracedArray:
    return x[(*[slice(None)] * one_axis(axis, x.ndim), operator.index(ids))]


@twin("x sections axis ...", both="split", numpy="array_split", torch="chunk tensor_split")
def _split(request: Request, x: TracedArray, axis: Any = 0) -> Any:
    parts, axis = request.as_view(), one_axis(axis, x.ndim)
    stops = [*accumulate(part.shape[axis] for part in parts)]
    if stops[-1] != x.shape[axis]:
        raise refused(f"{request.name} at positions that decrease")
    return type(parts)(map(partial(sliced, x, axis), [0, *stops], stops))


@twin("x axis", numpy="unstack", torch="unbind")
def _unbind(request: Request, x: TracedArray, axis: Any = 0) -> tuple[TracedArray, ...]:
    return tuple(_select(request, x, axis, n) for n in range(x.shape[one_axis(axis, x.ndim)]))


def _joined(request: Request, parts: Any, axis: Any) -> TracedArray:
    parts = tuple(converted(part, request.dtype) for part in parts)
    return call(CONCATENATE, parts=parts, axis=operator.index(axis))


@twin("x axis out", both="concatenate concat", torch="cat")
def _concatenate(request: Request, x: Any, axis: Any = 0, dtype: Any = None) -> TracedArray:
    parts = [as_array(request, part) for part in x]
    if request.dialect is TORCH:  # which skips these, whatever the others' shape
        parts = [part for part in parts if part.ndim != 1 or part.shape[0]] or parts
    if axis is None:
        parts, axis = [_ravel(request, part) for part in parts], 0
    return _joined(request, parts, axis)


@twin("x axis out", both="stack")
def _stack(request: Request, x: Any, axis: Any = 0, dtype: Any = None) -> TracedArray:
    parts = [as_array(request, part) for part in x]
    axis = one_axis(axis, parts[0].ndim + 1)
    return _joined(request, [part[(*[slice(None)] * axis, None)] for part in parts], axis)


@twin("x shift axis", both="roll")
def _roll(request: Request, x: TracedArray, shift: Any, axis: Any = None) -> TracedArray:
    request.likeness  # noqa: B018  (checks the arguments)
    y = _ravel(request, x) if axis is None else x
    for count, each in np.broadcast(fixed(shift), 0 if axis is None else fixed(axis)):
        each = one_axis(each, y.ndim)
        if cut := -int(count) % max(y.shape[each], 1):
            y = _joined(request, [sliced(y, each, cut, None), sliced(y, each, None, cut)], each)
    return apply("copy", reshape(y, x.shape))


def _repeated(
    x: TracedArray, pairs: list[tuple[int, int]], inner: bool, counts: Any
) -> TracedArray:
    spread = reshape(x, [n for pair in pairs for n in pair])
    wide = [(a, n) if inner else (n, b) for (a, b), n in zip(pairs, counts, strict=True)]
    y = broadcast(spread, [n for pair in wide for n in pair])
    return apply("copy", reshape(y, [a * b for a, b in wide]))


@twin("x repeats axis", numpy="repeat", torch="repeat_interleave")
def _repeat(request: Request, x: TracedArray, repeats: Any = None, axis: Any = None) -> TracedArray:
    if not isinstance(repeats, int | np.integer):
        raise refused(f"{request.name} with a count for each element")
    request.likeness  # noqa: B018  (checks the count)
    x, axis = flat_without(axis, x)
    counts = [operator.index(repeats) if n == axis else 1 for n in range(x.ndim)]
    return _repeated(x, [(size, 1) for size in x.shape], True, counts)


@twin("x ...", both="tile", torch="repeat")
def _tile(request: Request, x: TracedArray) -> TracedArray:
    counts = request.as_view(lambda shape: (1,) * len(shape)).shape
    sizes = (*[1] * (len(counts) - x.ndim), *x.shape)
    return _repeated(x, [(1, size) for size in sizes], False, counts)


@twin("x n axis", both="diff")
def _diff(request: Request, x: TracedArray, n: Any = 1, axis: Any = -1) -> TracedArray:
    request.likeness  # noqa: B018  (checks the arguments)
    axis = one_axis(axis, x.ndim)
    for _ in range(n):
        later, earlier = sliced(x, axis, 1, None), sliced(x, axis, None, -1)
        x = operator.ne(later, earlier) if x._dtype.kind == "b" else operator.sub(later, earlier)
    return x


@twin("x ids axis out", numpy="take")
def _take(request: Request, x: Any, ids: Any, axis: Any = None) -> TracedArray:
    x, axis = flat_without(axis, as_array(request, x))
    return take(x, as_array(request, ids), axis, wraps=True)


@twin("x ids axis", numpy="take_along_axis")
def _take_along_axis(request: Request, x: Any, ids: Any, axis: Any = -1) -> TracedArray:
    x, axis = flat_without(axis, x)
    _check_ranks(x, ids)
    shape = broadcast_shapes([(*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, ids)])
    x, ids = (broadcast(y, (*shape[:axis], y.shape[axis], *shape[axis + 1 :])) for y in (x, ids))
    return take_along(x, ids, axis, wraps=True)


@twin("x axis ids", torch="gather")
def _gather(request: Request, x: TracedArray, axis: Any, ids: TracedArray) -> TracedArray:
    _check_ranks(x, ids)
    axis = one_axis(axis, x.ndim)
    for other, size in enumerate(ids.shape):
        if other != axis and size > x.shape[other]:
            raise ValueError(f"index: got shape {tuple(ids.shape)}, beyond {tuple(x.shape)}")
        x = x if other == axis else sliced(x, other, 0, size)
    return take_along(x, ids, axis, wraps=False)


def _check_ranks(x: TracedArray, ids: TracedArray) -> None:
    if ids.ndim != x.ndim:
        raise ValueError(f"got indices with {ids.ndim} axes, expected the array's {x.ndim}")


@twin("x axis ids", torch="index_select")
def _index_select(request: Request, x: TracedArray, axis: Any, ids: TracedArray) -> TracedArray:
    if ids.ndim > 1:
        raise IndexError(f"index: got shape {tuple(ids.shape)}, expected one axis")
    return take(x, ids if ids.ndim else ids[None], one_axis(axis, x.ndim), wraps=False)
