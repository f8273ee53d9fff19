"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rowfold.graph import slopes
from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.accumulators import State
from rowfold.numerics.elementary import falling_exp
from rowfold.numerics.math import exp, expand, log
from rowfold.numerics.monoids import MAXIMUM, Fold, floating_type
from rowfold.numerics.scaled import OnlineLogSumExp
from rowfold.operations.members import as_mask, held
from rowfold.operations.pulls import Pull, each_element, masked, product, typed
from rowfold.operations.reduction import axes_or_subsets, mask_of, reduced, spread, summed
from rowfold.planning.expressions import Collective, Expression, mapped
from rowfold.planning.job import Job
from rowfold.planning.reduce import is_along_rows
from rowfold.planning.subsets import Subsets
from rowfold.planning.views import Shape, View, dense_strides, reduced_axes
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Value, select
from rowfold.support.dtypes import computed


@dataclass(eq=False, repr=False)
class Softmax(Operation):
    logarithm: bool

    roles: ClassVar = {"x": Role.DATA, "where": Role.BROADCAST, "out": Role.OUT}
    options = ("axis", "out_dtype")

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return reduced_axes(arguments["axis"], rank)

    merged_axes = axes

    def statistics(self, job: Job, x: Expression, where: Expression | None, axis: Any) -> Any:
        """As `exponentials` gives them."""
        if x.dtype.kind == "c":
            raise TypeError(f"x: got dtype {x.dtype}, expected real numbers")
        axes, state = axes_or_subsets(axis, len(x.shape)), computed(floating_type(x.dtype))
        if self.logarithm or not _is_held(job, x, axes):
            return exponentials(job, x, where, axes, self.logarithm)
        # A third pass then costs less than a second exp.
        fold = MAXIMUM.fold((state,), None)
        (largest,) = reduced(job, fold, [x], where, False, [], axes, True, _of_unit)
        total = summed(job, mapped(bound(_relative), [x, largest], state), axes, True, where)
        return [largest, mapped(bound(_reciprocal), [total], state)]

    def lower(
        self, job: Job, x: Expression, where: Expression | None, axis: Any, statistics: Any = ()
    ) -> Expression:
        row = spread(job, axis, statistics or self.statistics(job, x, where, axis), x.shape)
        x, *masks = (held(job, each) for each in (x, *_masks(where, x)))
        if self.logarithm:
            return mapped(bound(_log_share), [x, *row, *masks], floating_type(x.dtype))
        return _shares(x, *row, *masks)

    def pull_back(
        self, job: Job, pull: Pull, x: Expression, where: Expression | None, axis: Any
    ) -> Any:
        """From `x`: a result that was rounded to 16 bits would spoil the differences."""
        axes, dtype = axes_or_subsets(axis, len(x.shape)), computed(x.dtype)
        largest, factor = pull.statistics
        factor = each_element(lambda log: exp(-log), [factor], dtype) if self.logarithm else factor
        shares = _shares(x, *spread(job, axes, [largest, factor], x.shape), *_masks(where, x))
        terms = pull.grad if self.logarithm else product(shares, pull.grad)
        total = summed(job, typed(terms, dtype), axes, True, where)
        inputs = [shares, pull.grad, *spread(job, axes, [total], x.shape), *_masks(where, x)]
        return {"x": mapped(bound(_gradient, self.logarithm), inputs, x.dtype)}


def _shares(x: Expression, largest: Expression, *factor_and_mask: Expression) -> Expression:
    terms = mapped(bound(_relative), [x, largest], largest.dtype)
    return mapped(bound(_scaled), [terms, *factor_and_mask], floating_type(x.dtype))


def exponentials(
    job: Job, x: Expression, where: Expression | None, axes: Shape | Subsets, logarithm: bool
) -> list[Expression]:
    """Each row's largest element, and 1 over the sum of exp(x - largest), or else its logarithm."""
    dtype = floating_type(x.dtype)
    state, finish = computed(dtype), bound(largest_and_factor, logarithm)
    fold = Fold(OnlineLogSumExp(state, state), finish, (dtype,), (state, state))
    return reduced(job, fold, [x], where, False, [], axes, True, partial(_of_factor, logarithm))


def _of_unit(job: Job, whole: Collective, grads: Any) -> list[Expression]:
    """No result depends on which number is subtracted from a row."""
    return []


def _of_factor(logarithm: bool, job: Job, whole: Collective, grads: Any) -> list[Expression]:
    if grads[1] is None:
        return []
    x, where = whole.inputs[0], mask_of(whole)
    row = exponentials(job, x, where, whole.axes, logarithm=False)
    grad, *row = spread(job, whole.axes, [grads[1], *row], x.shape)
    slope = each_element(
        slopes.of_logarithm if logarithm else slopes.of_reciprocal, [x, *row], row[0].dtype
    )
    return [masked(where, product(grad, slope))]


def _is_held(job: Job, x: Expression, axes: Shape | Subsets) -> bool:
    """Whether a row kernel would keep each row's exponentials between its passes."""
    if job.backend is None or job.stage or isinstance(axes, Subsets) or not x.size:
        return False
    layout = View(0, x.dtype, x.shape, dense_strides(x.shape, x.like))
    length = math.prod(x.shape[axis] for axis in axes)
    return is_along_rows(layout, axes) and length <= job.backend.longest_held_row


def _relative(x: Value, largest: Value) -> tuple[Value]:
    return (expand(falling_exp, x.astype(largest.dtype) - largest),)


def _reciprocal(total: Value) -> tuple[Value]:
    return (1 / total,)


def _scaled(term: Value, factor: Value, *mask: Value) -> tuple[Value]:
    return (select(mask[0], term * factor, 0) if mask else term * factor,)


def _masks(where: Expression | None, x: Expression) -> list[Expression]:
    return [] if where is None else [as_mask(where, x.shape, "where")]


def largest_and_factor(logarithm: bool, state: State) -> tuple[Value, Value]:
    """They stay apart: beside a large offset, the total's logarithm would be rounded away."""
    largest, total = state
    total = select(abs(largest) < math.inf, total, math.nan)
    return largest, log(total) if logarithm else 1 / total


def _log_share(x: Value, largest: Value, log_total: Value, *mask: Value) -> tuple[Value]:
    y = x.astype(largest.dtype) - largest - log_total
    return (select(mask[0], y, -math.inf) if mask else y,)


def _gradient(logarithm: bool, share: Value, grad: Value, total: Value, *mask: Value) -> Any:
    grad = grad.astype(share.dtype)
    dx = grad - share * total if logarithm else share * (grad - total)
    return (select(mask[0], dx, 0) if mask else dx,)


SOFTMAX, LOG_SOFTMAX = Softmax("softmax", False), Softmax("log_softmax", True)
