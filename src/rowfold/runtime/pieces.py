"""Runs a call on this rank's piece of a sharded axis, exchanging states with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from rowfold.graph.operation import Node, Operation, Role
from rowfold.planning.expressions import load
from rowfold.planning.job import Job
from rowfold.planning.shards import Stage
from rowfold.planning.views import Shape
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
        local = [array.local if isinstance(array, Piece) else array for array in arrays]
        pieces = tuple(n for n, array in enumerate(arrays) if isinstance(array, Piece))
        arguments = node.with_arrays(local).arguments | {"pieces": pieces, "extent": self.extent}
        staged = _staged(node.operation)
        unfinished = {"post": None, "operands": (), "out_dtype": None, "several": False}
        states = execute(staged, arguments | unfinished | {"states": ()})
        return execute(staged, arguments | {"states": tuple(map(self.exchange, states))})


@cache
def _staged(inner: Operation) -> Operation:
    """`inner`, lowered on arrays of the whole size. It gives its states, or is given everyone's."""

    class Staged(Operation):
        roles = {**inner.roles, "states": Role.WHOLE}  # noqa: RUF012
        groups = (*inner.groups, "states")
        options = (*inner.options, "pieces", "extent")

        def lower(self, job: Job, states: Any, pieces: Shape, extent: Extent, **given: Any) -> Any:
            axis, start, stop, size, rank = extent
            node = Node(inner, given | {"out": () if "out" in inner.groups else None})
            arrays = [
                load(x.view.sliced(len(x.shape) + axis, -start, size - start)) if n in pieces else x
                for n, (_, _, x) in enumerate(node.arrays())
            ]
            data = [x for x, (_, r, _) in zip(arrays, node.arrays(), strict=True) if r is Role.DATA]
            axis += max(len(x.shape) for x in data)
            stage = job.stage = Stage(axis, start, stop, rank, states)
            whole = node.with_arrays(arrays).arguments
            results = inner.lower(job, **{name: whole[name] for name in given})
            return results if states else stage.states

    return Staged(f"{inner.name}.staged")


class _Pieces(Library):
    def read(self, array: Array) -> tuple[Hashable, int]:
        raise Deferred(array.run)


LIBRARIES[Piece] = _Pieces()
