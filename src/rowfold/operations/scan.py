"""Scans along any axis."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics import bodies, monoids
from rowfold.numerics.accumulators import Element, Prepared, State, Swapped
from rowfold.numerics.monoids import ArgExtreme, Fold, Operator
from rowfold.numerics.scans import Affine, ScanAdjoint, share_of_length, share_of_log
from rowfold.operations.members import as_mask, collective_of, element_casts, finished, with_members
from rowfold.operations.pulls import Pull, each_element, no_monoids, padded, zeros
from rowfold.planning.expressions import (
    Expression,
    broadcast,
    concatenated,
    converted,
    load,
    mapped,
    reshaped,
    sliced,
)
from rowfold.planning.job import Job
from rowfold.planning.reduce import unfinished
from rowfold.planning.scan import scan as plan_scan
from rowfold.planning.views import View, checked_axes, number, positions
from rowfold.scalars.casts import cast
from rowfold.scalars.tracing import Bound, bound
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import BOOL, INT64, UINT8, DType, as_dtype, computed


class Scan(Operation):
    """Combines each element of `x` with all before it along `axis`, by `op` from `rowfold.ops`."""

    roles: ClassVar = {"x": Role.DATA, "out": Role.OUT}
    options: ClassVar[tuple[str, ...]] = (
        "op", "dtype", "return_indices", "axis", "reverse", "exclusive", "include_initial",
    )  # fmt: skip

    def axes(self, arguments: Arguments, rank: int) -> tuple[int]:
        return (scanned_axis(arguments["axis"], rank),)

    def merged_axes(self, arguments: Arguments, rank: int) -> tuple[int, ...]:
        return () if arguments.get("include_initial") else self.axes(arguments, rank)

    def lower(
        self, job: Job, x: Expression, op: Operator, dtype: Any, return_indices: bool, **manner: Any
    ) -> Any:
        fold = op.fold((x.dtype,), None if dtype is None else as_dtype(dtype, "dtype"))
        if fold.unguarded and job.tries_unguarded(*fold.exceptions):
            fold = fold.unguarded
        if not return_indices:
            return _scanned(job, fold, [x], **manner)[0]
        places = positions(x.shape or (1,), [scanned_axis(manner["axis"], len(x.shape))])
        (values,) = fold.results
        state = UINT8 if values == BOOL else computed(values)
        best = ArgExtreme(state, places.dtype, op is monoids.MAXIMUM, last=not manner["reverse"])
        fold = Fold(best, bound(_value_and_index, best), (values, places.dtype), (values, INT64))
        return tuple(_scanned(job, fold, [x, load(places)], **manner))

    def pulls_back(self, arguments: Arguments) -> bool:
        return arguments.get("op", monoids.ADD) is monoids.ADD

    def pull_back(self, job: Job, pull: Pull, /, **arguments: Any) -> Any:
        """Of a sum."""
        x, grad, reverse = arguments["x"], pull.grad, arguments["reverse"]
        axis = scanned_axis(arguments["axis"], len(x.shape))
        if arguments["include_initial"]:
            grad = _without_first(grad, axis, reverse)
        fold = monoids.ADD.fold((grad.dtype,), None)
        (dx,) = _scanned(job, fold, [grad], axis, not reverse, arguments["exclusive"], False)
        return {"x": dx}


class MonoidScan(Scan):
    """With a user's `op`. Where its identity is a tuple, so are `x` and the result."""

    groups = ("x", "out")
    options = ("fold", "several", "axis", "reverse", "exclusive", "include_initial")

    def checked(self, arguments: Arguments) -> Arguments:
        return with_members(arguments)

    def lower(self, job: Job, x: Any, fold: Fold, several: bool, **manner: Any) -> Any:  # type: ignore[override]
        results = _scanned(job, fold, [*x], **manner)
        return tuple(results) if several else results[0]

    def pull_back(self, job: Job, pull: Pull, /, **arguments: Any) -> Any:
        raise no_monoids()


class Recurrence(Scan):
    roles: ClassVar = {
        "b": Role.DATA,
        "a": Role.BROADCAST,
        "reset": Role.BROADCAST,
        "initial": Role.PER_SEQUENCE,
        "out": Role.OUT,
    }
    options = ("axis", "reverse", "weak_a", "weak_initial", "negative")

    def checked(self, arguments: Arguments) -> Arguments:
        a, initial = arguments["a"], arguments["initial"]
        if a is None:
            raise TypeError("a: got None, expected an array or a number")
        # A Python complex number travels as an array, but must not decide the precision.
        arguments["weak_a"] = type(a) is complex
        arguments["weak_initial"] = type(initial) is complex
        arguments["negative"] = (type(a) is int and a < 0) or (type(initial) is int and initial < 0)
        return arguments

    def lower(  # type: ignore[override]
        self,
        job: Job,
        b: Expression,
        a: Expression,
        reset: Expression | None,
        initial: Expression | None,
        axis: Any,
        reverse: bool,
        weak_a: bool,
        weak_initial: bool,
        negative: bool,
    ) -> Expression:
        b = _at_least_1d(b)
        axis, inputs = scanned_axis(axis, len(b.shape)), [b, broadcast(a, b.shape, "a")]
        typed = [b, None if weak_a else a, None if weak_initial else initial]
        dtype = _recurrence_type([x for x in typed if x], weak_a or weak_initial)
        if negative and dtype.kind == "u":
            dtype = INT64
        if reset is not None:
            inputs.append(as_mask(reset, b.shape, "reset"))
        if initial is not None:
            before, after = b.shape[:axis], b.shape[axis + 1 :]
            outside = reshaped(broadcast(initial, before + after, "initial"), (*before, 1, *after))
            steps = positions(b.shape, [axis])
            inputs += [outside, load(steps.flipped(axis) if reverse else steps)]
        exceptions = ("overflow", "underflow", "invalid")  # 0 * inf is invalid
        guarded = dtype.kind in "iu" or not job.tries_unguarded(*exceptions)
        affine = Affine(computed(dtype), reset is not None, initial is not None, guarded)
        step = bodies.Scan((), (), affine, bound(Affine.offset, affine), reverse, False)
        return collective_of(job)(step, inputs, (), (axis,), [dtype], b.order)[0]

    def pull_back(self, job: Job, pull: Pull, /, **arguments: Any) -> Any:
        """db[t] = grad[t] + a[t + 1] db[t + 1], which is a recurrence the other way."""
        a, reset, initial, reverse = (arguments[n] for n in ("a", "reset", "initial", "reverse"))
        (h,), dtype = pull.results, computed(pull.results[0].dtype)
        axis = scanned_axis(arguments["axis"], len(h.shape))
        if h.shape[axis] == 0:
            given = {"a": a, "b": h, "initial": initial}
            return {name: zeros(x.shape, dtype) for name, x in given.items() if x}

        def following(x: Expression) -> Expression:
            own = axis - len(h.shape) + len(x.shape)
            if own < 0 or x.shape[own] == 1:
                return x
            return padded(_without_first(x, own, reverse), own, int(reverse), int(not reverse))

        def first(x: Expression) -> Expression:
            start = h.shape[axis] - 1 if reverse else 0
            return sliced(broadcast(x, h.shape), axis, start, start + 1)

        cuts = reset and following(reset)
        db = self.lower(job, pull.grad, following(a), cuts, None, axis, not reverse, *[False] * 3)
        edge, rest = first(h).shape, h.shape[:axis] + h.shape[axis + 1 :]
        start = reshaped(broadcast(initial, rest), edge) if initial else zeros(edge, dtype)
        parts = [converted(x, dtype) for x in (start, _without_first(h, axis, not reverse))]
        before = concatenated(parts[:: -1 if reverse else 1], axis, h.order)
        da = each_element(_unless_reset, [db, before, reset or False], dtype)
        opening = [first(db), first(a), first(reset) if reset else False]
        dinitial = reshaped(each_element(_unless_reset, opening, dtype), rest)
        return {"b": db, "a": da, "initial": dinitial}


def _without_first(x: Expression, axis: int, reverse: bool) -> Expression:
    return sliced(x, axis, int(not reverse), x.shape[axis] - int(reverse))


def _unless_reset(grad: Value, factor: Value, reset: Value) -> Value:
    return select(reset, 0, grad * factor.astype(grad.dtype))


class ScanGradient(Operation):
    """The gradient of `x` in a scan by `logaddexp` or `hypot`."""

    roles: ClassVar = {"x": Role.DATA, "grad": Role.DATA}
    options = ("op", "axis", "reverse")

    def plan(self, job: Job, x: View, grad: View, op: Operator, axis: int, reverse: bool) -> View:
        dtype, dx = computed(x.dtype), job.new(x.shape, x.dtype, like=x)
        if job.skips(dx):
            return dx
        fold, kept = op.fold((dtype,), None), [job.scratch(x.shape, dtype, x)]
        finish, pull = fold.finish, ScanAdjoint(dtype, bound(share_of_length))
        if (
            op is monoids.LOGADDEXP
        ):  # its rounded result would spoil the shares, so its state is kept
            finish, pull = bound(unfinished), ScanAdjoint(dtype, bound(share_of_log))
            kept.append(job.scratch(x.shape, dtype, x))
        plan_scan(job, fold.accumulator, bound(_of_state, finish), [x], kept, axis, reverse)
        plan_scan(
            job, pull, bound(ScanAdjoint.gradient, pull), [x, grad, *kept], [dx], axis, not reverse
        )
        return dx


SCAN, MONOID_SCAN = Scan("scan"), MonoidScan("scan.monoid")
RECURRENCE, SCAN_GRADIENT = Recurrence("linear_recurrence"), ScanGradient("scan.gradient")


def scanned_axis(axis: Any, rank: int) -> int:
    """A 0-d array counts as one element along axis 0."""
    rank = rank or 1
    if axis is None and rank != 1:
        raise ValueError(f"axis: got None, which needs 1-D input, but the input has {rank} axes")
    if isinstance(axis, tuple):
        raise TypeError(f"axis: got {axis}, expected one int")
    return checked_axes(axis, rank)[0]


def _at_least_1d(x: Expression) -> Expression:
    return reshaped(x, x.shape or (1,))


def _value_and_index(arg_extreme: ArgExtreme, state: State) -> tuple[Any, ...]:
    value, index = monoids.scalars((arg_extreme.dtype, arg_extreme.index), state)
    return value, select(index == arg_extreme.identity[-1], -1, index)


def _cast(dtypes: tuple[DType, ...], element: Element) -> Element:
    return Element(tuple(map(cast, element.values, dtypes)), element.valid)


def _of_state(finish: Bound, state: State, *_: Value) -> tuple[Any, ...]:
    return finish(state)


def _of_nothing(fold: Fold, number: int, anything: Value) -> tuple[Any]:
    identity = tuple(anything.scope.constant(p, p.dtype) for p in fold.accumulator.identity)
    return (finished(fold, identity)[number],)


def _scanned(
    job: Job,
    fold: Fold,
    inputs: list[Expression],
    axis: Any,
    reverse: bool,
    exclusive: bool,
    include_initial: bool,
) -> list[Expression]:
    if exclusive and include_initial:
        raise ValueError(
            "include_initial: given together with exclusive, expected only one of them"
        )
    inputs, axis = [*map(_at_least_1d, inputs)], scanned_axis(axis, len(inputs[0].shape))
    x, accumulator = inputs[0], fold.accumulator
    accumulator = Swapped(accumulator) if reverse and not accumulator.commutative else accumulator
    accumulator = Prepared(accumulator, bound(_cast, element_casts(fold, inputs)))
    step = bodies.Scan((), (), accumulator, bound(finished, fold), reverse, exclusive)
    results = collective_of(job)(step, inputs, (), (axis,), fold.results, x.order)
    if not include_initial:
        return results
    edge = load(number(0).broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :])))
    pairs = (
        [mapped(bound(_of_nothing, fold, n), [edge], y.dtype), y] for n, y in enumerate(results)
    )
    return [concatenated(pair[:: -1 if reverse else 1], axis, x.order) for pair in pairs]


def _recurrence_type(views: list[Expression], is_complex: bool) -> DType:
    """NumPy's promotion, in which Python numbers are weak; bfloat16 stays unless it meets more.

    `is_complex` stands for a Python complex number among the arguments. Integers widen as in a sum.
    """
    strong = {view.dtype for view in views if not view.weak}
    weak = [0.0 if view.dtype.kind == "f" else 0 for view in views if view.weak] + [0j] * is_complex
    if len(strong) == 1 and computed(*strong).kind in "fc" and not is_complex:
        return strong.pop()
    return monoids.summed_type(np.result_type(*map(computed, strong), *weak))
