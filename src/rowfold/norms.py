"""The norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rowfold.dtypes import FLOATS, computed
from rowfold.formulas.norms import Forward, Norm
from rowfold.interop.calls import call
from rowfold.interop.libraries import Array
from rowfold.planning.job import Job
from rowfold.planning.normalize import normalize
from rowfold.planning.views import View, checked_axes

Post = Callable[..., Any] | None
Axis = int | tuple[int, ...]

_NORMS = {"rms": Norm(), "layer": Norm(centered=True), "l2": Norm(floored=True)}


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
    arrays = [x, residual, weight, weight_offset or None, bias, _checked(eps), out]
    return call(_plan_norm, arrays, ("rms", axis, repeat, out_dtype), post, operands)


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
    arrays = [x, residual, weight, weight_offset or None, bias, _checked(eps), out]
    return call(_plan_norm, arrays, ("layer", axis, repeat, out_dtype), post, operands)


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
    arrays = [x, None, None, None, None, _checked(eps), out]
    return call(_plan_norm, arrays, ("l2", axis, False, out_dtype), post, operands)


def _checked(eps: float) -> float:
    if not eps >= 0:
        raise ValueError(f"eps: got {eps}, expected a number that is not negative")
    return float(eps)


def _plan_norm(
    job: Job,
    x: View,
    residual: View | None,
    weight: View | None,
    weight_offset: View | None,
    bias: View | None,
    eps: View,
    out: View | None,
    kind: str,
    axis: Any,
    repeat: bool,
    out_dtype: Any,
) -> Any:
    if x.dtype not in FLOATS:
        raise TypeError(f"x: got dtype {x.dtype}, expected a real floating-point type")
    axes, dtype = checked_axes(axis, len(x.shape)), computed(x.dtype)
    named = {"residual": residual, "weight": weight, "weight_offset": weight_offset, "bias": bias}
    inputs = [
        x,
        *(view.broadcast(x.shape, name) for name, view in named.items() if view is not None),
    ]
    post, operands = job.post(dtype, x.shape)
    outputs = [job.result(x.shape, x.dtype, out, out_dtype, like=x)]
    job.in_place.update(view.slot for view in inputs)
    formulas = Forward(_NORMS[kind], dtype, None, weight is not None, False, bias is not None, post)
    normalize(job, formulas, eps, inputs + operands, outputs, axes)
    return outputs[0]
