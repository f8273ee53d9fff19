"""Runs a call on this rank's piece of a sharded axis, exchanging states with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from rowfold.planning.job import Job
from rowfold.planning.shards import Stage
from rowfold.runtime import calls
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

    def run(
        self, planner: calls.Planner, arrays: list[Any], count: int, options: Any, post: Any
    ) -> Any:
        pieces = tuple(n for n, array in enumerate(arrays) if isinstance(array, Piece))
        arrays = [array.local if isinstance(array, Piece) else array for array in arrays]

        def stage(states: list[Array]) -> Any:
            staged = _staged(planner, count)
            return calls.call(
                staged,
                arrays[:count] + states,
                (options, pieces, self.extent),
                post,
                arrays[count:],
            )

        return stage([self.exchange(state) for state in stage([])])


@cache
def _staged(planner: calls.Planner, count: int) -> calls.Planner:
    @calls.takes_list(
        lambda total: calls.argument_names(planner, count, count) + ["states"] * (total - count)
    )
    def plan(
        job: Job, views: list[Any], options: Any, pieces: tuple[int, ...], extent: Extent
    ) -> Any:
        own, (axis, start, stop, size, rank) = views[:count], extent
        for n in pieces:
            view = own[n]
            own[n] = view.sliced(len(view.shape) + axis, -start, size - start)
        stage = job.stage = Stage(len(own[0].shape) + axis, start, stop, rank, views[count:])
        returned = calls.run_planner(planner, job, own, options)
        return returned if stage.gathered else stage.states

    return plan


class _Pieces(Library):
    def read(self, array: Array) -> tuple[Hashable, int]:
        raise Deferred(array.run)


LIBRARIES[Piece] = _Pieces()
