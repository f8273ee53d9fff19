"""Softmax and its logarithm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.accumulators import State
from rowfold.numerics.math import exp, log
from rowfold.numerics.monoids import Fold, floating_type
from rowfold.numerics.scaled import OnlineLogSumExp
from rowfold.operations.members import as_mask
from rowfold.operations.reduction import reduced
from rowfold.planning.expressions import Expression, mapped
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, reduced_axes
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

    def lower(self, job: Job, x: Expression, where: Expression | None, axis: Any) -> Expression:
        if x.dtype.kind == "c":
            raise TypeError(f"x: got dtype {x.dtype}, expected real numbers")
        dtype, axes = floating_type(x.dtype), reduced_axes(axis, len(x.shape))
        state = computed(dtype)
        finish = bound(_largest_and_factor, self.logarithm)
        fold = Fold(OnlineLogSumExp(state, state), finish, (dtype,), (state, state))
        row = reduced(job, fold, [x], where, False, [], axes, keepdims=True)
        masks = [] if where is None else [as_mask(where, x.shape, "where")]
        return mapped(bound(_share, self.logarithm), [x, *row, *masks], dtype)


def _largest_and_factor(logarithm: bool, state: State) -> tuple[Value, Value]:
    """They stay apart: beside a large offset, the total's logarithm would be rounded away."""
    largest, total = state
    total = select(abs(largest) < math.inf, total, math.nan)
    return largest, log(total) if logarithm else 1 / total


def _share(logarithm: bool, x: Value, largest: Value, factor: Value, *mask: Value) -> tuple[Value]:
    shifted = x.astype(largest.dtype) - largest
    y = shifted - factor if logarithm else exp(shifted) * factor
    return (select(mask[0], y, -math.inf if logarithm else 0) if mask else y,)


SOFTMAX, LOG_SOFTMAX = Softmax("softmax", False), Softmax("log_softmax", True)
