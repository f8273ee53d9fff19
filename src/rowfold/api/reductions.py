"""Reductions over any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rowfold.api.members import element_casts, members_of
from rowfold.numerics import monoids
from rowfold.numerics import reductions as recipes
from rowfold.numerics.accumulators import Element, Prepared, State
from rowfold.numerics.math import isnan
from rowfold.numerics.monoids import ArgExtreme, Fold, Monoid, Operator
from rowfold.planning.job import Job
from rowfold.planning.reduce import is_along_rows
from rowfold.planning.reduce import reduce as plan_reduce
from rowfold.planning.views import View, number, positions, reduced_axes
from rowfold.runtime.calls import call, takes_list
from rowfold.runtime.dispatch import public
from rowfold.runtime.libraries import Array
from rowfold.runtime.options import checked_eps, frozen, real_number
from rowfold.scalars.casts import cast
from rowfold.scalars.tracing import Formula, bound
from rowfold.scalars.values import Scalar
from rowfold.support.dtypes import BOOL, DType, as_dtype, computed

Axes = int | Sequence[int] | None
Post = Callable[..., Any] | None
Recipe = Callable[[recipes.Request], Fold]

_RECIPES: dict[str, Recipe] = {}


def _with_dtype(name: str, recipe: Recipe, doc: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: Axes = None,
        *,
        dtype: Any = None,
        keepdims: bool = False,
        where: Array = None,
        out: Array = None,
        out_dtype: Any = None,
        post: Post = None,
        operands: Sequence[Any] = (),
    ) -> Array:
        return _reduce(name, x, axis, keepdims, where, None, dtype, out, out_dtype, post, operands)

    return _publish(function, name, recipe, doc)


def _without_dtype(name: str, recipe: Recipe, doc: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        where: Array = None,
        out: Array = None,
        out_dtype: Any = None,
        post: Post = None,
        operands: Sequence[Any] = (),
    ) -> Array:
        return _reduce(name, x, axis, keepdims, where, None, None, out, out_dtype, post, operands)

    return _publish(function, name, recipe, doc)


def _with_correction(name: str, root: bool, doc: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: Axes = None,
        *,
        dtype: Any = None,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        where: Array = None,
        out: Array = None,
        out_dtype: Any = None,
        post: Post = None,
        operands: Sequence[Any] = (),
    ) -> Array:
        correction = correction_of(correction, ddof)
        return _reduce(
            name, x, axis, keepdims, where, correction, dtype, out, out_dtype, post, operands
        )

    return _publish(function, name, bound(recipes.variance, root, name.startswith("nan")), doc)


def _publish(function: Callable[..., Array], name: str, recipe: Recipe, doc: str) -> Any:
    _RECIPES[name] = recipe
    return public(function, name, doc)


def _operator(op: Operator) -> Recipe:
    return bound(recipes.of_operator, op)


sum = _with_dtype("sum", _operator(monoids.ADD), "The sum; of integers, in 64 bits.")
prod = _with_dtype("prod", _operator(monoids.MULTIPLY), "The product; of integers, in 64 bits.")
mean = _with_dtype("mean", recipes.mean, "The mean; of integers, as float64.")
logsumexp = _with_dtype("logsumexp", _operator(monoids.LOGADDEXP), "log(sum(exp(x))).")
nansum = _with_dtype("nansum", _operator(monoids.ADD), "The sum of what is not NaN.")
nanmean = _with_dtype("nanmean", recipes.mean, "The mean of what is not NaN.")
min = _without_dtype("min", _operator(monoids.MINIMUM), "The smallest element; NaN if any is.")
max = _without_dtype("max", _operator(monoids.MAXIMUM), "The largest element; NaN if any is.")
nanmin = _without_dtype("nanmin", bound(recipes.extreme_number, False), "`min`, skipping NaN.")
nanmax = _without_dtype("nanmax", bound(recipes.extreme_number, True), "`max`, skipping NaN.")
any = _without_dtype("any", _operator(monoids.LOGICAL_OR), "Whether any element is not zero.")
all = _without_dtype("all", _operator(monoids.LOGICAL_AND), "Whether no element is zero.")
count_nonzero = _without_dtype("count_nonzero", recipes.count_nonzero, "How many are not zero.")
argmin = _without_dtype("argmin", bound(recipes.position, False), "The first index of `min`.")
argmax = _without_dtype("argmax", bound(recipes.position, True), "The first index of `max`.")
var = _with_correction("var", False, "The variance, with divisor n - correction.")
std = _with_correction("std", True, "The square root of `var`.")
nanvar = _with_correction("nanvar", False, "The variance of what is not NaN.")
nanstd = _with_correction("nanstd", True, "The square root of `nanvar`.")


@public
def vector_norm(
    x: Array,
    axis: Axes = None,
    *,
    ord: float = 2,
    eps: float = 0,
    eps_mode: str = "max",
    root: bool = True,
    keepdims: bool = False,
    where: Array = None,
    out: Array = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Array:
    """With S the sum of abs(x) ** ord: max(S, eps) or S + eps, then the ord-th root if `root`.

    For `ord` 0, inf and -inf, S is the count of non-zeros, the largest or the smallest magnitude.
    """
    ord, eps = real_number(ord, "ord"), checked_eps(eps)
    if not (ord >= 0 or ord == -math.inf):
        raise ValueError(f"ord: got {ord}, expected a positive number, 0, inf or -inf")
    if eps_mode not in ("max", "add"):
        raise ValueError(f"eps_mode: got {eps_mode!r}, expected 'max' or 'add'")
    lp = recipes.Lp(ord, eps_mode if eps else None, root)
    return _reduce(lp, x, axis, keepdims, where, eps, None, out, out_dtype, post, operands)


@public
def reduce(
    x: Array | tuple[Array, ...],
    op: Monoid,
    axis: Axes = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    where: Array = None,
    out: Any = None,
    out_dtype: Any = None,
    post: Post = None,
    operands: Sequence[Any] = (),
) -> Any:
    """Combine elements with `op`, from `rowfold.ops` or a `Monoid`.

    Where its identity is a tuple, so are `x`, the result and what `post` gets first.
    """
    if isinstance(op, Operator):
        return _reduce(op, x, axis, keepdims, where, None, dtype, out, out_dtype, post, operands)
    fold, xs, outs = members_of(x, op, dtype, out, single_result=post is not None)
    options = (fold, isinstance(op.identity, tuple), frozen(axis), keepdims, out_dtype)
    return call(_plan_monoid, [*xs, *outs, where], options, post, operands)


def _reduce(
    what: Any, x: Array, axis: Axes, keepdims: bool, where: Array, scalar: float | None,
    dtype: Any, out: Array, out_dtype: Any, post: Post, operands: Sequence[Any],
) -> Array:  # fmt: skip
    options = (what, frozen(axis), keepdims, dtype, out_dtype)
    return call(_plan_builtin, [x, where, scalar, out], options, post, operands)


def with_extras(
    recipe: Recipe, name: str, x: Array, axis: Axes, where: Array, out_dtype: Any,
    dtype: Any = None, correction: float | None = None,
) -> list[Array]:  # fmt: skip
    """For autograd: the reduction `name` with its axes kept, and the further results of `recipe`."""
    return _reduce(
        (name, recipe), x, axis, True, where, correction, dtype, None, out_dtype, None, ()
    )


def correction_of(correction: float, ddof: float) -> float:
    correction, ddof = real_number(correction, "correction"), real_number(ddof, "ddof")
    if correction and ddof:
        raise ValueError("ddof: given together with correction, expected only one of them")
    return correction or ddof


def _plan_builtin(
    job: Job, x: View, where: View | None, scalar: View | None, out: View | None,
    what: Any, axis: Any, keepdims: bool, dtype: Any, out_dtype: Any,
) -> Any:  # fmt: skip
    name, recipe = _named_recipe(what)
    skips_nan = name.startswith("nan") and x.dtype.kind not in "biu"
    axes = reduced_axes(axis, len(x.shape))
    count = math.prod(x.shape[a] for a in axes)
    chosen = None if dtype is None else as_dtype(dtype, "dtype")
    fold = recipe(recipes.Request(x.dtype, chosen, skips_nan or where is not None, count))
    if fold.unguarded and job.tries_unguarded():
        fold = fold.unguarded
    inputs = [x]
    if isinstance(fold.accumulator, ArgExtreme):
        if isinstance(axis, tuple):
            raise TypeError(f"axis: got {axis}, expected one int or None")
        inputs.append(positions(x.shape, axes))
    extras = [number(count), *([scalar] if scalar else [])]
    results = _plan(job, fold, inputs, where, skips_nan, extras, [out], axes, keepdims, out_dtype)
    return results if len(results) > 1 else results[0]


def _named_recipe(what: Any) -> tuple[str, Recipe]:
    if isinstance(what, str):
        return what, _RECIPES[what]
    if isinstance(what, Operator):
        return "", _operator(what)
    return ("", bound(recipes.vector_norm, what)) if isinstance(what, recipes.Lp) else what


@takes_list(lambda count: ["x"] * (count // 2) + ["out"] * (count // 2) + ["where"])
def _plan_monoid(
    job: Job, views: list[Any], fold: Fold, several: bool, axis: Any, keepdims: bool, out_dtype: Any
) -> Any:
    count = len(fold.elements)
    xs, outs, axes = views[:count], views[count:-1], reduced_axes(axis, len(views[0].shape))
    results = _plan(job, fold, xs, views[-1], False, [], outs, axes, keepdims, out_dtype, several)
    return tuple(results) if several and job.traced is None else results[0]


def _plan(
    job: Job, fold: Fold, inputs: list[View], where: View | None, skips_nan: bool,
    extras: list[View], outs: list[View | None], axes: tuple[int, ...], keepdims: bool,
    out_dtype: Any, several: bool = False,
) -> list[View]:  # fmt: skip
    full = inputs[0].shape
    if fold.needs_elements and 0 in (full[axis] for axis in axes):
        raise ValueError(f"x: got shape {full}, but this reduction has no result for an empty axis")
    if where is not None:
        if where.dtype != BOOL:
            raise TypeError(f"where: got dtype {where.dtype}, expected bool")
        inputs = [*inputs, where.broadcast(full, "where")]
    shape = tuple(1 if a in axes else n for a, n in enumerate(full) if keepdims or a not in axes)
    post, operands = job.post(fold.results if several else fold.results[0], shape)
    dtypes = fold.results if post is None else fold.results[:1]
    results = [job.result(shape, d, out, out_dtype) for d, out in zip(dtypes, outs, strict=False)]
    results += [job.new(shape, extra) for extra in dtypes[len(outs) :]]

    def with_reduced_axes(view: View) -> View:
        for axis in () if keepdims else axes:
            view = view.inserted(axis)
        return view

    prepare = bound(_prepare, element_casts(fold, inputs), where is not None, skips_nan)
    batch_invariant = (
        fold.batch_invariant and job.backend is not None and is_along_rows(inputs[0], axes)
    )
    (job.stage.reduce if job.stage else partial(plan_reduce, batch_invariant=batch_invariant))(
        job, Prepared(fold.accumulator, prepare), inputs, axes, bound(_finish, fold, len(extras), post),
        [*extras, *map(with_reduced_axes, operands)], list(map(with_reduced_axes, results)),
    )  # fmt: skip
    return results


def _prepare(dtypes: tuple[DType, ...], masked: bool, skips_nan: bool, element: Element) -> Element:
    values, valid = element
    rules = [values[-1]] if masked else []
    for rule in rules + ([~isnan(values[0])] if skips_nan else []):
        valid = rule if valid is None else valid & rule
    rest = values[len(dtypes) : len(values) - masked]
    return Element((*map(cast, values, dtypes), *rest), valid)


def _finish(fold: Fold, extras: int, post: Formula | None, state: State, *rest: Scalar) -> Any:
    results = fold.finish(state, *rest[:extras])
    results = tuple(cast(y, computed(d)) for y, d in zip(results, fold.results, strict=True))
    return results if post is None else post(*results, *rest[extras:])
