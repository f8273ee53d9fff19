"""Operations of a fused function that only move elements. They change how a kernel indexes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.planning import expressions
from rowfold.planning.elementwise import unchanged
from rowfold.planning.expressions import Expression
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, checked_axes, dense_strides
from rowfold.scalars.tracing import bound


class Rearrangement(Operation):
    """What gives a view in NumPy."""

    roles: ClassVar = {"x": Role.DATA}


class Reshape(Rearrangement):
    options, shape_option = ("shape",), "shape"

    def result_axes(
        self, arguments: Arguments, name: str, shape: Shape, rank: int
    ) -> list[int | None]:
        """An axis becomes the one that has as many elements outside it."""
        new = () if -1 in arguments["shape"] or 0 in shape else arguments["shape"]
        by_outer = {math.prod(new[:n]): n - len(new) for n in range(len(new))}
        return [by_outer.get(math.prod(shape[:n])) for n in range(rank)]

    def lower(self, job: Job, x: Expression, shape: Shape) -> Expression:
        known = math.prod(size for size in shape if size != -1)
        sizes = tuple(x.size // (known or 1) if size == -1 else size for size in shape)
        unknown = sum(1 for size in shape if size == -1)
        if math.prod(sizes) != x.size or any(n < 0 for n in sizes) or unknown > bool(known):
            raise ValueError(f"shape: got {shape}, which does not fit an array of shape {x.shape}")
        return expressions.reshaped(x, sizes)


class Transpose(Rearrangement):
    options = ("order",)

    def result_axes(
        self, arguments: Arguments, name: str, shape: Shape, rank: int
    ) -> list[int | None]:
        order = [axis % rank for axis in arguments["order"]]
        return [order.index(axis) - rank for axis in range(rank)]

    def lower(self, job: Job, x: Expression, order: Shape) -> Expression:
        rank = len(x.shape)
        axes = tuple(checked_axes(axis, rank)[0] for axis in order)
        if sorted(axes) != list(range(rank)):
            raise ValueError(f"axes: got {order}, expected each of the array's {rank} axes once")
        return expressions.transposed(x, axes)


class Slice(Rearrangement):
    """`start`, `stop` and `step` are those of a Python slice."""

    options = ("axis", "start", "stop", "step")

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return checked_axes(arguments["axis"], rank)

    def lower(self, job: Job, x: Expression, axis: int, start: Any, stop: Any, step: Any) -> Any:
        return expressions.sliced(x, axis, *slice(start, stop, step).indices(x.shape[axis]))


class Broadcast(Rearrangement):
    options, shape_option = ("shape",), "shape"

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return ()

    def lower(self, job: Job, x: Expression, shape: Shape) -> Expression:
        return expressions.broadcast(x, shape, "x")


class Arrange(Operation):
    """A copy whose axes lie in memory in `order`, the outermost first."""

    roles: ClassVar = {"x": Role.DATA}
    options = ("order",)

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return ()

    def lower(self, job: Job, x: Expression, order: Shape) -> Expression:
        if sorted(order) != list(range(len(x.shape))):
            raise ValueError(f"order: got {order}, expected each of {len(x.shape)} axes once")
        copy = expressions.mapped(bound(unchanged), [x], x.dtype)
        copy.order = tuple(len(order) - order.index(axis) for axis in range(len(order)))
        is_so = dense_strides(x.shape, x.like) == dense_strides(x.shape, copy.like)
        return x if is_so and not isinstance(x, expressions.Load) else copy


class Concatenate(Operation):
    """Of parts with one dtype."""

    roles: ClassVar = {"parts": Role.DATA}
    groups = ("parts",)
    options = ("axis",)

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return checked_axes(arguments["axis"], rank)

    def lower(self, job: Job, parts: Sequence[Expression], axis: int) -> Expression:
        (axis,) = checked_axes(axis, len(parts[0].shape))
        rests = [(len(x.shape), *x.shape[:axis], *x.shape[axis + 1 :]) for x in parts]
        if any(rest != rests[0] for rest in rests):
            shapes = ", ".join(str(x.shape) for x in parts)
            raise ValueError(f"got shapes {shapes}, expected them to differ along axis {axis} only")
        return expressions.concatenated(parts, axis)


RESHAPE, TRANSPOSE, SLICE = Reshape("reshape"), Transpose("transpose"), Slice("slice")
BROADCAST, CONCATENATE = Broadcast("broadcast"), Concatenate("concatenate")
ARRANGE = Arrange("arrange")
