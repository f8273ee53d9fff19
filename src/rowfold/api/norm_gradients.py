"""The gradients of the norms, for use with or without autograd."""

from __future__ import annotations

from typing import Any

from rowfold.api.norms import NORMS, Axis, checked_floats, cuts_of, fitted
from rowfold.numerics.norms import Backward
from rowfold.planning.elementwise import clear
from rowfold.planning.job import Job
from rowfold.planning.norm_gradients import differentiate
from rowfold.planning.views import View
from rowfold.runtime.calls import call
from rowfold.runtime.dispatch import public
from rowfold.runtime.libraries import Array
from rowfold.runtime.options import checked_eps, checked_offset, frozen
from rowfold.support.dtypes import computed, is_real_float

Gradients = tuple[Array, Array, Array]


@public
def rms_norm_backward(
    grad: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-6,
    axis: Axis = -1,
    weight_offset: float = 0.0,
) -> Gradients:
    """(dx, dweight, dbias) of `rms_norm`, with None for what was not given."""
    return norm_backward("rms", grad, x, weight, bias, eps, axis, weight_offset)


@public
def layer_norm_backward(
    grad: Array,
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    axis: Axis = -1,
    weight_offset: float = 0.0,
) -> Gradients:
    """(dx, dweight, dbias) of `layer_norm`, with None for what was not given."""
    return norm_backward("layer", grad, x, weight, bias, eps, axis, weight_offset)


@public
def group_norm_backward(
    grad: Array,
    x: Array,
    groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
) -> Gradients:
    """(dx, dweight, dbias) of `group_norm`, with None for what was not given."""
    return norm_backward("group", grad, x, weight, bias, eps, groups=groups)


@public
def l2_norm_backward(grad: Array, x: Array, *, eps: float = 1e-12, axis: Axis = -1) -> Array:
    """dx of `l2_norm`."""
    return norm_backward("l2", grad, x, None, None, eps, axis)[0]


def norm_backward(
    kind: str,
    grad: Array,
    x: Array,
    weight: Array,
    bias: Array,
    eps: float,
    axis: Axis = -1,
    weight_offset: float = 0.0,
    groups: int | None = None,
    added: Array = None,
    trains_weight: bool = True,
    factors: Array = None,
) -> Gradients:
    """`added` is a further gradient of x, which joins dx before it is rounded."""
    arrays = [
        x,
        grad,
        weight,
        checked_offset(weight_offset),
        added,
        bias,
        checked_eps(eps),
        factors,
    ]
    return call(_plan, arrays, (kind, frozen(axis), groups, trains_weight))


def _plan(
    job: Job, x: View, grad: View, weight: View | None, weight_offset: View | None,
    added: View | None, bias: View | None, eps: View, factors: View | None,
    kind: str, axis: Any, groups: Any, trains_weight: bool,
) -> tuple[View | None, ...]:  # fmt: skip
    if grad is None or grad.shape != x.shape:
        raise ValueError(f"grad: got shape {grad and grad.shape}, expected {x.shape}")
    given = checked_floats(x=x, grad=grad, weight=weight, weight_offset=weight_offset, added=added)
    cuts, inputs = (
        cuts_of(x, kind, axis, groups),
        [fitted(v, x, kind, name) for name, v in given.items()],
    )
    dx = job.new(x.shape, x.dtype, like=x)
    results = {
        name: view
        and job.new(
            view.shape, view.dtype if is_real_float(view.dtype) else computed(x.dtype), view
        )
        for name, view in (("weight", weight if trains_weight else None), ("bias", bias))
    }
    spread = [view and fitted(view, x, kind, name) for name, view in results.items()]
    weights = (weight is not None) + (weight_offset is not None)
    formulas = Backward(NORMS[kind], computed(x.dtype), weights, added is not None)
    for cut, axes in cuts:
        parameters = [view and cut(view) for view in spread]
        differentiate(job, formulas, eps, [*map(cut, inputs)], cut(dx), parameters, axes, factors)
    for view in () if x.size else filter(None, results.values()):
        clear(job, view)
    return dx, *results.values()
