"""The norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rowfold.numerics.norms import Forward, Norm
from rowfold.planning.job import Job
from rowfold.planning.norm_shapes import Cut, group_cuts, per_channel, repeat_cut
from rowfold.planning.normalize import new_factors, normalize, normalize_stack
from rowfold.planning.views import View, reduced_axes
from rowfold.runtime.calls import call, takes_list
from rowfold.runtime.dispatch import public
from rowfold.runtime.libraries import Array
from rowfold.runtime.options import checked_eps, checked_offset, frozen
from rowfold.support.dtypes import computed, is_real_float

Post = Callable[..., Any] | None
Axis = int | tuple[int, ...]

NORMS = {
    "rms": Norm(),
    "layer": Norm(centered=True),
    "group": Norm(centered=True, varying_width=True),
    "l2": Norm(floored=True),
}


@public
def rms_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-6,
    axis: Axis = -1,
    residual: Array = None,
    repeat: bool = False,
    weight_offset: float = 0.0,
    out: Array = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Array:
    """x / sqrt(mean(x²) + eps) · (weight + weight_offset) + bias.

    With `residual`, the norm of s = x + residual, and the result is (y, s).
    """
    arrays = [x, residual, weight, checked_offset(weight_offset), bias, checked_eps(eps), out]
    return call(_plan_norm, arrays, ("rms", frozen(axis), None, repeat, out_dtype), post, operands)


@public
def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    axis: Axis = -1,
    residual: Array = None,
    repeat: bool = False,
    weight_offset: float = 0.0,
    out: Array = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Array:
    """(x - mean) / sqrt(var + eps) · (weight + weight_offset) + bias.

    With `residual`, the norm of s = x + residual, and the result is (y, s).
    """
    arrays = [x, residual, weight, checked_offset(weight_offset), bias, checked_eps(eps), out]
    return call(
        _plan_norm, arrays, ("layer", frozen(axis), None, repeat, out_dtype), post, operands
    )


@public
def l2_norm(
    x: Array,
    *,
    eps: float = 1e-12,
    axis: Axis = -1,
    out: Array = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Array:
    """x / max(‖x‖, eps)."""
    arrays = [x, None, None, None, None, checked_eps(eps), out]
    return call(_plan_norm, arrays, ("l2", frozen(axis), None, False, out_dtype), post, operands)


@public
def l2_norm_many(xs: Sequence[Array], *, eps: float = 1e-12) -> list[Array]:
    """`l2_norm` of each array over its last axis, with the same bits.

    Arrays of one shape and layout share a launch, and their results share one allocation.
    """
    results: list[Array] = [None] * len(xs)
    for stack, members in call(_plan_many, [*xs, checked_eps(eps)], ()):
        for member, result in zip(members, stack, strict=True):
            results[member] = result
    return results


@public
def group_norm(
    x: Array,
    groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    out: Array = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Array:
    """`layer_norm` over each of `groups` groups of channels of an (N, C, ...) array.

    Groups hold ceil(C / groups) channels, and the last may be shorter. Weight and bias are (C,).
    """
    arrays = [x, None, weight, None, bias, checked_eps(eps), out]
    return call(_plan_norm, arrays, ("group", None, groups, False, out_dtype), post, operands)


def norm(
    x: Array, weight: Array, bias: Array, residual: Array,
    kind: str, eps: float, axis: Any, groups: Any, weight_offset: float, out_dtype: Any,
) -> Any:  # fmt: skip
    """Any of the norms, for autograd: (y, s or None, factors or None)."""
    arrays = [x, residual, weight, checked_offset(weight_offset), bias, checked_eps(eps), None]
    return call(_plan_norm, arrays, (kind, frozen(axis), groups, False, out_dtype, True))


def checked_floats(**views: View | None) -> dict[str, View]:
    """Those given. Scalars and weights may also be integers."""
    given = {name: view for name, view in views.items() if view is not None}
    for name, view in given.items():
        if view.dtype.kind == "c" or (
            not is_real_float(view.dtype) and name in ("x", "grad", "residual")
        ):
            raise TypeError(f"{name}: got dtype {view.dtype}, expected a real floating-point type")
    if "weight_offset" in given and "weight" not in given:
        raise ValueError("weight_offset: given without weight")
    return given


def cuts_of(x: View, kind: str, axis: Any, groups: Any) -> list[Cut]:
    if kind == "group":
        return group_cuts(x, groups)
    return [(lambda view: view, reduced_axes(axis, len(x.shape)))]


def fitted(view: View, x: View, kind: str, argument: str) -> View:
    by_channel = kind == "group" and argument in ("weight", "bias")
    return per_channel(view, x, argument) if by_channel else view.broadcast(x.shape, argument)


def _plan_norm(
    job: Job, x: View, residual: View | None, weight: View | None, weight_offset: View | None,
    bias: View | None, eps: View, out: View | None,
    kind: str, axis: Any, groups: Any, repeat: bool, out_dtype: Any, for_autograd: bool = False,
) -> Any:  # fmt: skip
    given = checked_floats(
        x=x, residual=residual, weight=weight, weight_offset=weight_offset, bias=bias
    )
    cuts, dtype = cuts_of(x, kind, axis, groups), computed(x.dtype)
    ready: dict[str, View] = {}
    if repeat:
        parameters: dict[str, View] = {
            name: given[name] for name in ("weight", "bias") if name in given
        }
        cuts[0], ready = repeat_cut(job, x, cuts[0][1], parameters)
    inputs = {
        name: fitted(view, x, kind, name) for name, view in given.items() if name not in ready
    }
    post, operands = job.post(dtype, x.shape)
    outputs = [job.result(x.shape, x.dtype, out, out_dtype, like=x)]
    outputs += [] if residual is None else [job.new(x.shape, x.dtype, like=x)]
    job.in_place.update(view.slot for view in inputs.values())
    formulas = Forward(
        NORMS[kind], dtype, None if residual is None else x.dtype,
        (weight is not None) + (weight_offset is not None), bias is not None, post,
    )  # fmt: skip
    factors = (
        new_factors(job, formulas, cuts[0][0](x), cuts[0][1], groups is not None)
        if for_autograd and len(cuts) == 1
        else None
    )
    for cut, axes in cuts:
        views = [ready[name] if name in ready else cut(inputs[name]) for name in given]
        normalize(
            job, formulas, eps, [*views, *map(cut, operands)], [*map(cut, outputs)], axes, factors
        )
    if for_autograd:
        return outputs[0], residual and outputs[1], factors
    return outputs[0] if residual is None else tuple(outputs)


@takes_list(lambda count: ["x"] * (count - 1) + ["eps"])
def _plan_many(job: Job, views: list[View]) -> list[Any]:
    *xs, eps = views
    layouts: dict[View, list[int]] = {}
    for n, x in enumerate(xs):
        checked_floats(x=x)
        layouts.setdefault(x._replace(slot=0), []).append(n)
    stacks = []
    for x, members in layouts.items():
        like = x.with_axes(0, 0, (len(members),), (max(map(abs, x.strides), default=0) + 1,))
        stack = job.new(like.shape, x.dtype, like)
        formulas = Forward(NORMS["l2"], computed(x.dtype), None, 0, False, None)
        rows = [xs[n] if x.shape else xs[n].inserted(0) for n in members]
        normalize_stack(job, formulas, eps, rows, stack if x.shape else stack.inserted(1))
        stacks.append((stack, members))
    return stacks
