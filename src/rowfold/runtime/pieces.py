"""Runs a call on this rank's piece of a sharded axis, exchanging states with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from rowfold.graph.operation import Node, Operation, Role
from rowfold.planning.job import Job
from rowfold.planning.shards import Stage
from rowfold.planning.views import Shape, View
from rowfold.runtime.calls import execute
from rowfold.runtime.libraries import LIBRARIES, Array, Deferred, Library


class Extent(NamedTuple):
    axis: int  # counted from the end, so that it holds for what broadcasts too
    start: int
    stop: int
    size: int
    rank: int


class Piece:
    """Stands in a call for the local part of an array."""

    def __init__(self, local: Array, extent: Extent, exchange: Callable[[Array], Array]) -> None:
        self.local, self.extent, self.exchange = local, extent, exchange
        self.shape, self.dtype = local.shape, local.dtype

    def run(self, node: Node) -> Any:
        arrays = [array for _, _, array in node.arrays()]
        node = node.with_arrays(
            array.local if isinstance(array, Piece) else array for array in arrays
        )
        pieces = tuple(n for n, array in enumerate(arrays) if isinstance(array, Piece))

        def stage(states: list[Array]) -> Any:
            extra = {"states": states, "pieces": pieces, "extent": self.extent}
            return execute(_staged(node.operation), node.arguments | extra)

        return stage([self.exchange(state) for state in stage([])])


@cache
def _staged(inner: Operation) -> Operation:
    """`inner`, planned on views of the whole size. It gives its states, or is given everyone's."""

    class Staged(Operation):
        roles = {**inner.roles, "states": Role.WHOLE}  # noqa: RUF012
        groups = (*inner.groups, "states")
        options = (*inner.options, "pieces", "extent")

        def plan(
            self, job: Job, states: list[View], pieces: Shape, extent: Extent, **arguments: Any
        ) -> Any:
            node, (axis, start, stop, size, rank) = Node(inner, arguments), extent
            views = [
                view.sliced(len(view.shape) + axis, -start, size - start) if n in pieces else view
                for n, (_, _, view) in enumerate(node.arrays())
            ]
            stage = job.stage = Stage(len(views[0].shape) + axis, start, stop, rank, states)
            returned = inner.plan(job, **node.with_arrays(views).arguments)
            return returned if stage.gathered else stage.states

    return Staged(f"{inner.name}.staged")


class _Pieces(Library):
    def read(self, array: Array) -> tuple[Hashable, int]:
        raise Deferred(array.run)


LIBRARIES[Piece] = _Pieces()
