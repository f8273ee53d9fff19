"""Reductions, softmax and scans by segment or by group.

Each position belongs to one subset at most. So a result of the full shape, or a gradient, looks its
subset's values up by the position's label, and is otherwise the same map as over a whole axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.bodies import Reduce
from rowfold.operations.pulls import each_element, zeros
from rowfold.operations.reduction import Reduction
from rowfold.operations.softmax import Softmax
from rowfold.planning import segments
from rowfold.planning.expressions import Expression, mapped, reshaped, sliced
from rowfold.planning.job import Job
from rowfold.planning.sources import OwnReduction, own_indices, own_reduction, picked
from rowfold.planning.subsets import Subsets
from rowfold.planning.views import Shape, View
from rowfold.runtime.libraries import HOST, LIBRARIES, Array, as_numpy, device_of
from rowfold.scalars.casts import stored
from rowfold.scalars.complexes import choose
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Scalar, Value, primitive
from rowfold.support.dtypes import INT8, INT16, INT64, DType, computed


def as_indices(values: Any, argument: str) -> Array:
    """An array, which is in NumPy unless it has a device of its own."""
    if device_of(values) is not None:
        return values
    values = as_numpy(values, argument)
    return values if values.size else values.astype(np.int64)


def _check_list(x: Expression, argument: str) -> None:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{argument}: got dtype {x.dtype}, expected integers")
    if len(x.shape) != 1:
        raise ValueError(f"{argument}: got shape {x.shape}, expected one axis")


class Division(Subsets):
    """Subsets that do not overlap."""

    @classmethod
    def serves(cls, operation: Operation) -> bool:
        return isinstance(operation, Reduction | Softmax)

    @classmethod
    def checked(cls, operation: Operation, arguments: Arguments) -> Arguments:
        """Offsets and labels follow the data to a GPU, and are checked before they travel."""
        name, data = next(iter(cls.roles)), arguments[next(iter(operation.roles))]
        if type(arguments[name]) is np.ndarray is type(data):
            return arguments
        data = data[0] if operation.groups else data
        indices = arguments[name] = as_indices(arguments[name], name)
        if (device := device_of(data)) not in (HOST, None) and device_of(indices) == HOST:
            if error := cls.of(arguments).fault(tuple(data.shape)):
                raise error
            arguments[name] = LIBRARIES[type(data)].upload(np.asarray(indices), device)
        return arguments

    def fault(self, shape: Shape) -> IndexError | None:
        """What is wrong with the values of its arrays, which are on the host."""
        raise NotImplementedError

    def bad_indices(self, shape: Shape) -> Exception:
        return self.fault(shape) or IndexError(
            "axis: its offsets or labels changed during the call"
        )

    @property
    def number(self) -> int:
        """Of subsets."""
        raise NotImplementedError

    def check(self, shape: Shape) -> None:
        raise NotImplementedError

    def labelled(self, job: Job, length: int) -> Expression:
        """Each position's subset; any, for one that is skipped."""
        raise NotImplementedError

    def unless_skipped(self, x: Expression, otherwise: float) -> Expression:
        return x

    def along_axis(self, x: Expression, rank: int) -> Expression:
        return reshaped(x, (x.shape[0], *(1,) * (rank - 1 - self.along(rank))))

    def lower(self, job: Job, operation: Operation, /, **arguments: Any) -> Any:
        data = arguments[next(iter(operation.roles))]
        self.check((data[0] if operation.groups else data).shape)
        found = super().lower(job, operation, **arguments)
        return found if operation.reduces else self.unless_skipped(found, math.nan)

    def pull_back(self, job: Job, operation: Operation, pull: Any, /, **arguments: Any) -> Any:
        found = super().pull_back(job, operation, pull, **arguments)
        if found is NotImplemented:
            return found
        return {name: self.unless_skipped(grad, 0) for name, grad in found.items()}

    def spread(self, job: Job, y: Expression, shape: Shape) -> Expression:
        axis = self.along(len(shape))
        if self.number == 0:
            return zeros(shape, y.dtype)
        if (key := ("labels", getattr(self, next(iter(self.roles))))) not in job.shared:
            job.shared[key] = self.labelled(job, shape[axis])
        return picked(y, job.shared[key], axis)

    def _reduce(
        self,
        plan: Any,
        indices: Sequence[Expression],
        step: Reduce,
        elements: Sequence[Expression],
        operands: Sequence[Expression],
        dtypes: Sequence[DType],
    ) -> list[Expression]:
        x = elements[0]
        self.check(x.shape)
        axis = self.along(len(x.shape))
        shape = (*x.shape[:axis], self.number, *x.shape[axis + 1 :])
        return own_reduction(
            self.name, partial(plan, axis), step, elements, operands, indices, shape, dtypes,
            x.order, looks_up=True,
        )  # fmt: skip


class BySegment(Division):
    """See `rowfold.Segments`."""

    name = "segments"
    roles: ClassVar = {"offsets": Role.INDICES}
    offsets: Any

    def fault(self, shape: Shape) -> IndexError | None:
        offsets, length = np.asarray(self.offsets), shape[self.along(len(shape))]
        if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not offsets.size:
            return None
        for n in np.flatnonzero(offsets[1:] < offsets[:-1])[:1]:
            return IndexError(
                f"offsets: got {offsets[n + 1]} after {offsets[n]}, at index {n + 1}, expected them "
                "not to decrease"
            )
        if offsets[0] == 0 and offsets[-1] == length:
            return None
        return IndexError(
            f"offsets: got {offsets[0]} to {offsets[-1]}, expected 0 to the axis's length, {length}"
        )

    @property
    def number(self) -> int:
        return self.offsets.shape[0] - 1

    def check(self, shape: Shape) -> None:
        _check_list(self.offsets, "offsets")
        if self.number < 0 or (self.number == 0 and shape[self.along(len(shape))] != 0):
            raise ValueError(
                f"offsets: got {self.number + 1} of them, expected 0, then where each segment ends"
            )

    def sizes(self, shape: Shape) -> Expression:
        self.check(shape)
        edges = [sliced(self.offsets, 0, n, n + self.number) for n in (0, 1)]
        edges = [self.along_axis(edge, len(shape)) for edge in edges]
        return mapped(bound(_distance), edges, INT64)

    def labelled(self, job: Job, length: int) -> Expression:
        dtype = segments.position_type(self.number)
        return own_indices("segment labels", _plan_labels, [self.offsets], length, dtype)

    def reduce(self, job: Job, *arguments: Any) -> list[Expression]:
        return self._reduce(_plan_segments, [self.offsets], *arguments)


def _distance(start: Value, end: Value) -> tuple[Value]:
    return (end.astype(INT64) - start.astype(INT64),)


def _plan_segments(axis: int, job: Job, work: OwnReduction) -> None:
    segments.check_offsets(job, work.indices[0], work.inputs[0].shape[axis])
    segments.reduce_segments(job, segments.arranged(work, axis), work.indices[0])


def _plan_labels(job: Job, offsets: View, labels: View) -> None:
    segments.check_offsets(job, offsets, labels.size)
    job.backend.segments.label(job, offsets, labels)


class ByGroup(Division):
    """See `rowfold.Groups`. Without an `ordering`, a call that needs one makes its own."""

    name = "groups"
    roles: ClassVar = {"labels": Role.INDICES, "ordering": Role.INDICES}
    options = ("count",)
    labels: Any
    ordering: Any
    count: int

    def fault(self, shape: Shape) -> IndexError | None:
        labels = np.asarray(self.labels)
        if labels.dtype.kind not in "iu" or labels.ndim != 1:
            return None
        for n in np.flatnonzero(labels >= self.count)[:1]:
            more = " or more" * (int(labels[n]) == np.iinfo(labels.dtype).max)
            return IndexError(
                f"labels: got {labels[n]}{more} at index {n}, expected less than count, {self.count}"
            )
        return None

    @property
    def number(self) -> int:
        return self.count

    def check(self, shape: Shape) -> None:
        _check_list(self.labels, "labels")
        if self.labels.shape[0] != (length := shape[self.along(len(shape))]):
            raise ValueError(
                f"labels: got {self.labels.shape[0]} of them, expected the axis's length, {length}"
            )

    def labelled(self, job: Job, length: int) -> Expression:
        if self.labels.dtype.kind == "u":
            return self.labels
        return mapped(bound(_not_negative), [self.labels], self.labels.dtype)

    def unless_skipped(self, x: Expression, otherwise: float) -> Expression:
        otherwise = otherwise if computed(x.dtype).kind in "fc" else 0
        labels = self.along_axis(self.labels, len(x.shape))
        return each_element(partial(_if_labelled, otherwise), [x, labels], x.dtype)

    def reduce(self, job: Job, *arguments: Any) -> list[Expression]:
        return self._reduce(_plan_groups, [*filter(None, (self.labels, self.ordering))], *arguments)


def _not_negative(label: Value) -> tuple[Value]:
    return (primitive("maximum", label, 0),)


def _if_labelled(otherwise: float, x: Scalar, label: Value) -> Scalar:
    return choose(label >= 0, x, otherwise)


def _plan_groups(axis: int, job: Job, work: OwnReduction) -> None:
    labels, ordering = (*work.indices, None)[:2]
    assert labels
    segments.reduce_groups(job, segments.arranged(work, axis), labels, ordering)


class Snapshot(Operation):
    """A copy of the labels, in the narrowest type that tells those of `count` or more from the rest."""

    roles: ClassVar = {"labels": Role.DATA}
    options = ("count",)

    def lower(self, job: Job, labels: Expression, count: int) -> Expression:
        _check_list(labels, "labels")
        narrow = (dtype for dtype in (INT8, INT16) if count <= np.iinfo(dtype).max)
        dtype = next(narrow, segments.position_type(count))
        return mapped(bound(_saturated, dtype), [labels], dtype)


def _saturated(dtype: DType, label: Value) -> tuple[Scalar]:
    return (stored(label, dtype),)


class Ordering(Operation):
    """See `Segmenting.sort`."""

    roles, options = Snapshot.roles, Snapshot.options

    def lower(self, job: Job, labels: Expression, count: int) -> Expression:
        def plan(job: Job, labels: View, ordering: View) -> None:
            job.backend.segments.sort(job, labels, count, ordering)

        dtype = segments.position_type(labels.size)
        return own_indices(self.name, plan, [labels], labels.size + count + 1, dtype)


SNAPSHOT, ORDERING = Snapshot("groups.snapshot"), Ordering("groups.ordering")
