"""Scans along any axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rowfold.api.members import element_casts, members_of
from rowfold.numerics import monoids
from rowfold.numerics.accumulators import Element, Prepared, State, Swapped
from rowfold.numerics.monoids import ArgExtreme, Fold, Monoid, Operator
from rowfold.numerics.scans import Affine, Pull, share_of_length, share_of_log
from rowfold.planning.elementwise import elementwise
from rowfold.planning.job import Job
from rowfold.planning.reduce import unfinished
from rowfold.planning.scan import scan as plan_scan
from rowfold.planning.views import View, checked_axes, number, positions
from rowfold.runtime.calls import call, takes_list
from rowfold.runtime.dispatch import public
from rowfold.runtime.libraries import Array
from rowfold.scalars.casts import cast
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import BOOL, INT64, UINT8, DType, as_dtype, computed


@public
def scan(
    x: Array | tuple[Array, ...],
    op: Monoid,
    axis: int | None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Each element combined by `op` with all before it, or with `reverse` all after it.

    `exclusive` leaves the element itself out. `include_initial` gives n + 1 results, the identity
    among them. Where the identity is a tuple, so are `x` and the result.
    """
    manner = (axis, reverse, exclusive, include_initial)
    if isinstance(op, Operator):
        return call(_plan_builtin, [x, out], (op, dtype, False, *manner))
    fold, xs, outs = members_of(x, op, dtype, out)
    results = call(_plan_monoid, [*xs, *outs], (fold, *manner))
    return tuple(results) if isinstance(op.identity, tuple) else results[0]


def _cumulative(name: str, op: Operator, doc: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: int | None = None,
        *,
        reverse: bool = False,
        exclusive: bool = False,
        include_initial: bool = False,
        dtype: Any = None,
        out: Array = None,
    ) -> Array:
        return call(
            _plan_builtin, [x, out], (op, dtype, False, axis, reverse, exclusive, include_initial)
        )

    return public(function, name, doc)


def _cumulative_extreme(name: str, op: Operator, doc: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: int | None = None,
        *,
        return_indices: bool = False,
        reverse: bool = False,
        exclusive: bool = False,
        include_initial: bool = False,
        dtype: Any = None,
        out: Array = None,
    ) -> Array:
        options = (op, dtype, return_indices, axis, reverse, exclusive, include_initial)
        return call(_plan_builtin, [x, out], options)

    return public(function, name, f"{doc} With `return_indices`, also where it was last seen.")


cumulative_sum = _cumulative("cumulative_sum", monoids.ADD, "Running sums.")
cumulative_prod = _cumulative("cumulative_prod", monoids.MULTIPLY, "Running products.")
cumulative_logsumexp = _cumulative(
    "cumulative_logsumexp", monoids.LOGADDEXP, "Running log(sum(exp(x)))."
)
cumulative_max = _cumulative_extreme("cumulative_max", monoids.MAXIMUM, "The largest so far.")
cumulative_min = _cumulative_extreme("cumulative_min", monoids.MINIMUM, "The smallest so far.")


@public
def linear_recurrence(
    a: Array,
    b: Array,
    axis: int | None = None,
    *,
    initial: Array = None,
    reset: Array = None,
    reverse: bool = False,
    out: Array = None,
) -> Array:
    """h[t] = a[t] h[t-1] + b[t], or with `reverse` h[t] = a[t] h[t+1] + b[t].

    Where `reset` is true, h[t] = b[t]. `initial` is the state outside the sequence, by default 0.
    """
    if a is None:
        raise TypeError("a: got None, expected an array or a number")
    options = (axis, reverse, type(a) is complex, type(initial) is complex)
    return call(_plan_recurrence, [b, a, reset, initial, out], options)


def pull_back(op: Operator, x: Array, grad: Array, axis: int, reverse: bool) -> Array:
    """For autograd: the gradient of x in a scan by `logaddexp` or `hypot`."""
    return call(_plan_pull, [x, grad], (op, axis, reverse))


def scanned_axis(axis: Any, rank: int) -> int:
    """A 0-d array counts as one element along axis 0."""
    rank = rank or 1
    if axis is None and rank != 1:
        raise ValueError(f"axis: got None, which needs 1-D input, but the input has {rank} axes")
    if isinstance(axis, tuple):
        raise TypeError(f"axis: got {axis}, expected one int")
    return checked_axes(axis, rank)[0]


def _at_least_1d(view: View) -> View:
    return view if view.shape else view.inserted(0)


def _value_and_index(arg_extreme: ArgExtreme, state: State) -> tuple[Any, ...]:
    value, index = monoids.scalars((arg_extreme.dtype, arg_extreme.index), state)
    return value, select(index == arg_extreme.identity[-1], -1, index)


def _plan_builtin(
    job: Job, x: View, out: View | None, op: Operator, dtype: Any, indices: bool,
    axis: Any, reverse: bool, *ends: bool,
) -> Any:  # fmt: skip
    fold = op.fold((x.dtype,), None if dtype is None else as_dtype(dtype, "dtype"))
    if fold.unguarded and job.tries_unguarded():
        fold = fold.unguarded
    if not indices:
        return _plan(job, fold, [x], [out], axis, reverse, *ends)[0]
    places = positions(x.shape or (1,), [scanned_axis(axis, len(x.shape))])
    (values,) = fold.results
    state = UINT8 if values == BOOL else computed(values)
    arg_extreme = ArgExtreme(state, places.dtype, op is monoids.MAXIMUM, last=not reverse)
    fold = Fold(
        arg_extreme, bound(_value_and_index, arg_extreme), (values, places.dtype), (values, INT64)
    )
    return tuple(_plan(job, fold, [x, places], [out, None], axis, reverse, *ends))


@takes_list(lambda count: ["x"] * (count // 2) + ["out"] * (count // 2))
def _plan_monoid(job: Job, views: list[Any], fold: Fold, *manner: Any) -> list[View]:
    count = len(fold.elements)
    return _plan(job, fold, views[:count], views[count:], *manner)


def _cast(dtypes: tuple[DType, ...], element: Element) -> Element:
    return Element(tuple(map(cast, element.values, dtypes)), element.valid)


def _finish(fold: Fold, state: State) -> tuple[Any, ...]:
    return tuple(
        cast(y, computed(d)) for y, d in zip(fold.finish(state), fold.results, strict=True)
    )


def _of_nothing(fold: Fold, anything: Value) -> tuple[Any, ...]:
    return _finish(
        fold, tuple(anything.scope.constant(p, p.dtype) for p in fold.accumulator.identity)
    )


def _plan(
    job: Job, fold: Fold, inputs: list[View], outs: list[View | None],
    axis: Any, reverse: bool, exclusive: bool, include_initial: bool,
) -> list[View]:  # fmt: skip
    if exclusive and include_initial:
        raise ValueError(
            "include_initial: given together with exclusive, expected only one of them"
        )
    inputs, axis = [*map(_at_least_1d, inputs)], scanned_axis(axis, len(inputs[0].shape))
    x, length = inputs[0], inputs[0].shape[axis]
    shape = (*x.shape[:axis], length + (1 if include_initial else 0), *x.shape[axis + 1 :])
    results = targets = [
        job.result(shape, d, out, None, x) for d, out in zip(fold.results, outs, strict=True)
    ]
    if include_initial:
        edge, start = (length, 0) if reverse else (0, 1)
        edges = [view.sliced(axis, edge, edge + 1) for view in results]
        elementwise(job, bound(_of_nothing, fold), [number(0)], edges)
        targets = [view.sliced(axis, start, start + length) for view in results]
    job.in_place.update(view.slot for view in inputs if view.kind == "memory")
    accumulator = (
        Swapped(fold.accumulator)
        if reverse and not fold.accumulator.commutative
        else fold.accumulator
    )
    accumulator = Prepared(accumulator, bound(_cast, element_casts(fold, inputs)))
    (job.stage.scan if job.stage else plan_scan)(
        job, accumulator, bound(_finish, fold), inputs, targets, axis, reverse, exclusive
    )
    return results


def _recurrence_type(views: list[View], is_complex: bool) -> DType:
    """NumPy's promotion, in which Python numbers are weak; bfloat16 stays unless it meets more.

    `is_complex` stands for a Python complex number among the arguments. Integers widen as in a sum.
    """
    strong = {view.dtype for view in views if not view.weak}
    weak = [0.0 if view.dtype.kind == "f" else 0 for view in views if view.weak] + [0j] * is_complex
    if len(strong) == 1 and computed(*strong).kind in "fc" and not is_complex:
        return strong.pop()
    return monoids.summed_type(np.result_type(*map(computed, strong), *weak))


def _plan_recurrence(
    job: Job, b: View, a: View, reset: View | None, initial: View | None, out: View | None,
    axis: Any, reverse: bool, weak_a: bool, weak_initial: bool,
) -> View:  # fmt: skip
    b = _at_least_1d(b)
    axis, inputs = scanned_axis(axis, len(b.shape)), [b, a.broadcast(b.shape, "a")]
    typed = [b, None if weak_a else a, None if weak_initial else initial]
    dtype = _recurrence_type([view for view in typed if view], weak_a or weak_initial)
    if reset is not None:
        if reset.dtype != BOOL:
            raise TypeError(f"reset: got dtype {reset.dtype}, expected bool")
        inputs.append(reset.broadcast(b.shape, "reset"))
    job.in_place.update(view.slot for view in inputs)
    if initial is not None:
        outside = initial.broadcast(b.removed(axis).shape, "initial").inserted(axis, b.shape[axis])
        steps = positions(b.shape, [axis])
        inputs += [outside, steps.flipped(axis) if reverse else steps]
    result = job.result(b.shape, dtype, out, None, b)
    guarded = dtype.kind in "iu" or not job.tries_unguarded("invalid")  # as 0 * inf is
    affine = Affine(computed(dtype), reset is not None, initial is not None, guarded)
    (job.stage.scan if job.stage else plan_scan)(
        job, affine, bound(Affine.offset, affine), inputs, [result], axis, reverse
    )
    return result


def _plan_pull(job: Job, x: View, grad: View, op: Operator, axis: int, reverse: bool) -> View:
    dtype, dx = computed(x.dtype), job.new(x.shape, x.dtype, like=x)
    if job.skips(dx):
        return dx
    fold, kept = op.fold((dtype,), None), [job.scratch(x.shape, dtype, x)]
    finish, pull = fold.finish, Pull(dtype, bound(share_of_length))
    if op is monoids.LOGADDEXP:  # its rounded result would spoil the shares, so its state is kept
        finish, pull = bound(unfinished), Pull(dtype, bound(share_of_log))
        kept.append(job.scratch(x.shape, dtype, x))
    plan_scan(job, fold.accumulator, finish, [x], kept, axis, reverse)
    plan_scan(job, pull, bound(Pull.gradient, pull), [x, grad, *kept], [dx], axis, not reverse)
    return dx
