"""Reductions under autograd. Each gradient is one element-wise pass over x, after any counting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowfold.api import reductions
from rowfold.frameworks.pytorch.autograd.common import (
    finished,
    incoming,
    mapped,
    real_only,
    tensors,
    working_type,
)
from rowfold.graph.derivatives import sign
from rowfold.numerics import elementary
from rowfold.numerics import math as m
from rowfold.numerics import reductions as recipes
from rowfold.numerics.monoids import Monoid, Operator
from rowfold.planning.views import reduced_axes
from rowfold.runtime.torch_arrays import torch_type
from rowfold.scalars.tracing import Bound, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import as_dtype


class _Call(NamedTuple):
    """A reduction that has run. `y` keeps the reduced axes."""

    x: Tensor
    y: Tensor
    axes: tuple[int, ...]
    where: Tensor | None
    skips_nan: bool
    options: dict[str, Any]
    extras: Sequence[Tensor]  # what the forward pass kept for a recipe in `_KEEPING`

    def again(self, function: Callable[..., Any], x: Any, **options: Any) -> Any:
        return function(x, axis=self.axes, keepdims=True, where=self.where, **options)

    def how_many(self, test: Bound, *operands: Tensor) -> Tensor:
        return self.again(reductions.count_nonzero, mapped(test, torch.bool, self.x, *operands))

    def length(self) -> Any:
        if self.where is not None or self.skips_nan:
            return self.how_many(bound(_counts, self.skips_nan)).to(self.y.dtype)
        # A tensor, so that a length that varies does not make torch.compile start again.
        return self.y.new_full((), math.prod(self.x.shape[axis] for axis in self.axes))


Slope = tuple[Bound, Sequence[Any]]  # dy/dx as a formula of x and these operands


def _counts(skips_nan: bool, x: Scalar) -> Scalar:
    return (x == x) | (not skips_nan)


def _constant(x: Scalar, slope: Scalar) -> Scalar:
    return slope


def _shared(of_size: bool, x: Scalar, y: Scalar, share: Scalar) -> Scalar:
    """Equals share the gradient, as in `torch.amax`."""
    is_result = ((abs(x) if of_size else x) == y) | (m.isnan(x) & m.isnan(y))
    return m.where(is_result, sign(x) * share if of_size else share, 0)


def _extreme(call: _Call) -> Slope:
    return bound(_shared, False), (call.y, *call.extras)


def _is_zero(x: Scalar) -> Scalar:
    return x == 0


def _zeros_as_ones(x: Scalar) -> Scalar:
    return m.where(x == 0, 1, x)


def _of_the_others(x: Scalar, zeros: Scalar, rest: Scalar) -> Scalar:
    return m.where(zeros == 0, rest / x, m.where((zeros == 1) & (x == 0), rest, 0))


def _product(call: _Call) -> Slope:
    factors = mapped(bound(_zeros_as_ones), call.y.dtype, call.x)
    return bound(_of_the_others), (
        call.how_many(bound(_is_zero)),
        call.again(reductions.prod, factors),
    )


def _softmax(x: Scalar, largest: Scalar, share: Scalar) -> Scalar:
    return m.where(x == -math.inf, 0, m.expand(elementary.decay, x - largest) * share)


def _deviation(
    root: bool, x: Scalar, mean: Scalar, count: Scalar, lost: Scalar, y: Scalar
) -> Scalar:
    share = 2 / (count - lost)
    if not root:
        return ((x - mean) * share).astype(y.dtype)
    # Halved, the deviation cannot overflow; and beside y it is an ordinary number.
    return m.where(y == 0, 0, ((x - mean) * 0.5).astype(y.dtype) / y * share.astype(y.dtype))


def _spread(root: bool, call: _Call) -> Slope:
    return bound(_deviation, root), (*call.extras, call.length(), _lost(call.options), call.y)


def _lost(options: dict[str, Any]) -> float:
    return reductions.correction_of(options.get("correction", 0), options.get("ddof", 0))


def _power(p: float, root: bool, x: Scalar, y: Scalar) -> Scalar:
    size = abs(x) / y if root else abs(x)
    return m.where(x == 0, 0, sign(x) * (1 if p == 1 else m.pow(size, p - 1)) * (1 if root else p))


def _above_floor(slope: Bound, x: Scalar, raw: Scalar, y: Scalar, *operands: Scalar) -> Scalar:
    return m.where(raw < y, 0, slope(x, *operands))


def _vector_norm(call: _Call) -> Slope:
    p, root = float(call.options.get("ord", 2)), call.options.get("root", True)
    raw = call.y
    slope: Slope = (bound(_power, p, root), [call.y]) if p else (bound(_constant), [0.0])
    if math.isinf(p):
        recipe = bound(recipes.extreme_size_and_share, p > 0)
        raw, share = reductions.with_extras(recipe, "", call.x, call.axes, call.where, raw.dtype)
        slope = bound(_shared, True), (raw, share)
    elif call.options.get("eps"):
        raw = call.again(reductions.vector_norm, call.x, ord=p, root=root, out_dtype=call.y.dtype)
    if call.options.get("eps_mode", "max") == "add":
        return slope
    return bound(_above_floor, slope[0]), (raw, call.y, *slope[1])


_SLOPES: dict[str, Callable[[_Call], Slope]] = {
    "sum": lambda call: (bound(_constant), [1.0]),
    "mean": lambda call: (bound(_constant), [1 / call.length()]),
    "prod": _product,
    "min": _extreme,
    "max": _extreme,
    "logsumexp": lambda call: (bound(_softmax), call.extras),
    "var": partial(_spread, False),
    "std": partial(_spread, True),
    "vector_norm": _vector_norm,
}
_KEEPING: dict[str, Any] = {
    prefix + name: recipe
    for prefix, skips_nan in (("", False), ("nan", True))
    for name, recipe in {
        "var": bound(recipes.variance_and_mean, False, skips_nan),
        "std": bound(recipes.variance_and_mean, True, skips_nan),
        "min": bound(recipes.extreme_and_share, False, skips_nan),
        "max": bound(recipes.extreme_and_share, True, skips_nan),
    }.items()
} | {"logsumexp": bound(recipes.logsumexp_and_state)}
_OPERATORS = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}
_OPERATORS |= {"logaddexp": "logsumexp", "hypot": "vector_norm"}
_COUNTING = ("any", "all", "count_nonzero", "argmin", "argmax")


def _gradient(
    slope: Bound, skips_nan: bool, x: Scalar, grad: Scalar, counts: Scalar, *operands: Scalar
) -> Scalar:
    return m.where(counts & _counts(skips_nan, x), grad * slope(x, *operands), 0)


class _Reduction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, where: Any, name: str, function: Any, axes: Any, options: Any
    ) -> Tensor:
        if name in _KEEPING:
            lost = _lost(options) if name.endswith(("var", "std")) else None
            manner = options["out_dtype"], options.get("dtype"), lost
            y, *extras = reductions.with_extras(_KEEPING[name], name, x, axes, where, *manner)
        else:
            y, extras = function(x, axis=axes, keepdims=True, where=where, **options), []
        needs_values = name not in ("sum", "mean") or where is not None
        # Where the slope does not depend on y, the caller may change y in place.
        kept = None if name.removeprefix("nan") in ("sum", "mean", "var") else y
        ctx.save_for_backward(*((x, kept, where, *extras) if needs_values else ()))
        ctx.call = name, axes, options, x.shape, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = incoming(grad)
        name, axes, options, shape, dtype = ctx.call
        if not (saved := ctx.saved_tensors):
            count = math.prod(shape[axis] for axis in axes) if name == "mean" else 1
            return (grad / count).to(dtype).expand(shape), *[None] * 5
        x, y, where, *extras = saved
        skips_nan = name.startswith("nan")
        slope, operands = _SLOPES[name.removeprefix("nan")](
            _Call(x, grad if y is None else y, axes, where, skips_nan, options, extras)
        )
        formula = bound(_gradient, slope, skips_nan)
        dx = mapped(formula, dtype, x, grad, True if where is None else where, *operands)
        return dx, *[None] * 5


def _reduction(
    name: str,
    function: Callable[..., Tensor],
    x: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    where: Any = None,
    out_dtype: Any = None,
    post: Any = None,
    operands: Sequence[Any] = (),
    **options: Any,
) -> Tensor:
    x, where = tensors(x, where, beside=operands)
    natural = (
        x.dtype if options.get("dtype") is None else torch_type(as_dtype(options["dtype"], "dtype"))
    )
    if name not in _COUNTING:
        real_only(x, x.new_empty(0, dtype=natural))
    if name in _COUNTING or not natural.is_floating_point:
        y = function(x.detach(), axis=axis, keepdims=keepdims, where=where, **options)
        return finished(y, y.dtype, out_dtype, post, operands)
    axes, options["out_dtype"] = reduced_axes(axis, x.ndim), working_type(natural)
    x = x.to(natural) if natural.itemsize <= x.dtype.itemsize else x
    y = _Reduction.apply(x, where, name, function, axes, options)
    return finished(y if keepdims else y.squeeze(axes), natural, out_dtype, post, operands)


def _with_operator(x: Any, op: Monoid, *args: Any, **options: Any) -> Tensor:
    if not isinstance(op, Operator):
        raise NotImplementedError("op: a user's Monoid has no derivative; use torch.no_grad()")
    return _reduction(
        _OPERATORS.get(op.name, "any"), partial(reductions.reduce, op=op), x, *args, **options
    )


_NAMES = [*_SLOPES, *_COUNTING, *(f"nan{n}" for n in ("sum", "mean", "var", "std", "min", "max"))]
RULES: dict[str, Callable[..., Any]] = {
    n: partial(_reduction, n, getattr(reductions, n)) for n in _NAMES
}
RULES["reduce"] = _with_operator
