"""Adds up the gradient of a shared parameter in a kernel that computes its terms anyway.

That kernel works row by row. A parameter that all rows share gets column sums, which the row kernel
keeps in parts. One that is constant along a row gets a sum for each row. A small reduction then adds up
what is left, in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from rowfold.numerics.passes import is_ordered
from rowfold.planning.expressions import Collective, Result, collective, load
from rowfold.planning.fusion import Kernel, Target, alignments, fused
from rowfold.planning.indexing import Coordinate, Index, axes_in, view_at
from rowfold.planning.job import Job
from rowfold.planning.kernels import Stored, arrays_read
from rowfold.planning.lineage import Lineage
from rowfold.planning.normalize import fuses
from rowfold.planning.reduce import is_along_rows
from rowfold.planning.views import View, outermost_first
from rowfold.support.dtypes import computed

_SHORTEST_ROW = 16  # elements; an elementwise kernel fills its vectors better than with such rows
_MOST_COLUMN_SUMS = 4  # each takes a register for every element that a thread holds


def gradient_sum_of(kernel: Kernel) -> Any:
    """The collective, if the kernel stores nothing but such a sum, and no other waits for it."""
    x = kernel.targets[0].expression
    whole: Any = x.inputs[0] if isinstance(x, Result) and not kernel.makes else None
    is_sum = whole and getattr(whole.step, "sums_gradient", False) and x.dtype.kind != "c"
    return whole if is_sum and math.prod(whole.domain) else None


def joined(job: Job, host: Kernel, guest: Kernel, stored: Stored) -> list[Kernel] | None:
    """The host that also does the guest's sum, and any kernel that finishes it. None if it cannot."""
    whole, view = gradient_sum_of(guest), guest.targets[0].view
    (terms,) = whole.inputs
    apart = sum(len(arrays_read(kernel, stored)) for kernel in (host, guest))
    for index in alignments(host, terms) if math.prod(host.sizes) == terms.size else ():
        summed = axes_in(tuple(index[axis] for axis in whole.axes))
        kept = axes_in(tuple(c for axis, c in enumerate(index) if axis not in whole.axes))
        row = host.row or _new_row(job, host, summed, kept)
        if summed & kept or math.prod(host.sizes[axis] for axis in row) < _SHORTEST_ROW:
            continue
        if {*row} == kept and host.column_sums < _MOST_COLUMN_SUMS:
            targets = [*host.targets, Target(terms, index, view.broadcast(terms.shape))]
            both = replace(host, targets=targets, row=row, column_sums=host.column_sums + 1)
            found = _walked(both, stored)
            if found and _suits(job, found, stored, apart):
                return [found]
        elif {*row} < summed and (pair := _by_rows(job, host, guest, index, row, stored, apart)):
            return pair
    return None


def _new_row(job: Job, host: Kernel, summed: set[int], kept: set[int]) -> list[int]:
    """For an elementwise kernel: its innermost axes in memory, as far as they are all of one kind."""
    _, index, view = host.targets[0]
    inward = outermost_first(view_at(view, index, host.sizes), summed | kept)[::-1]
    if not inward or inward[0] in kept:
        return sorted(kept)
    row: list[int] = []
    for axis in inward:
        if (
            axis in kept
            or math.prod(host.sizes[a] for a in (*row, axis)) > job.backend.longest_held_row
        ):
            break
        row.append(axis)
    return sorted(row)


def _by_rows(
    job: Job, host: Kernel, guest: Kernel, index: Index, row: list[int], stored: Stored, apart: int
) -> list[Kernel] | None:
    whole, view = gradient_sum_of(guest), guest.targets[0].view
    inner = tuple(axis for axis in whole.axes if axes_in(index[axis : axis + 1]) <= {*row})
    if axes_in(tuple(index[axis] for axis in inner)) != {*row}:
        return None
    (of_rows,) = collective(whole.step, whole.inputs, (), inner, whole.dtypes)
    at = tuple(Coordinate() if axis in inner else c for axis, c in enumerate(index))
    own = len(host.targets) - host.column_sums

    def storing(place: View) -> Any:
        targets = [*host.targets[:own], Target(of_rows, at, place), *host.targets[own:]]
        return _walked(replace(host, targets=targets, row=row), stored)

    if not (trial := storing(view.broadcast(of_rows.shape))) or not _suits(
        job, trial, stored, apart
    ):
        return None
    sums = job.scratch(of_rows.shape, computed(of_rows.dtype))
    (total,) = collective(whole.step, [load(sums)], (), whole.axes, whole.dtypes)
    return [storing(sums), _walked(Kernel.of(total, view, frozenset()), stored)]


def _walked(kernel: Kernel, stored: Stored) -> Any:
    found = fused(kernel, stored, Lineage(target.expression for target in kernel.targets))
    return found if isinstance(found, Kernel) else None


def _suits(job: Job, kernel: Kernel, stored: Stored, apart: int) -> bool:
    """Whether it reads less than the two did, and the row kernel takes it."""
    read, row = arrays_read(kernel, stored), tuple(kernel.row or ())
    summed = kernel.targets[len(kernel.targets) - kernel.column_sums :]
    along = [v for v in read if isinstance(v, View) and all(v.strides[axis] for axis in row)]
    return (
        len(read) < apart
        and all(is_along_rows(view, row) and fuses(job, view, row) for view in along)
        and not (
            summed
            and (
                math.prod(kernel.sizes[axis] for axis in row) > job.backend.longest_summed_row
                or len({computed(target.expression.dtype) for target in summed}) > 1
                or any(is_ordered(x.step) for x, _ in kernel.computed(Collective))  # type: ignore[attr-defined]
            )
        )
    )
