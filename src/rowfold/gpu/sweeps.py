"""Deals the runs of an element-wise pass out to threads.

A thread's runs differ along one axis only, so whatever does not vary along it (an id, a row's
address, a weight) is loaded once for all of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.formulas.values import Value, select
from rowfold.gpu.blocks import Space, space
from rowfold.gpu.memory import Gpu
from rowfold.planning.arguments import Number
from rowfold.planning.views import Shape, ceil_div

_LEAST_STRETCH = 16  # runs that neighbouring threads must still take side by side


class Sweep(NamedTuple):
    """With `team`, the last axis is a quantized block, and that many threads share it."""

    starts: Space
    run: int
    team: int
    axis: int
    loads: int
    gap: Any
    end: Any

    def blocks(self, threads: int) -> int:
        return ceil_div(self.starts.total.value * max(self.team, 1), threads)

    def places(self, k: Gpu) -> list[tuple[list[Value], Value]]:
        """The indices of each run, and whether it exists. One that does not repeats another."""
        team = max(self.team, 1)
        flat = k.block * (k.threads // team) + k.thread // team
        first = self.starts.indices(k, self.starts.clamped(flat))
        first += [k.index(k.thread % team * self.run)] if self.team else []
        places = [(first, flat < self.starts.total)]
        for load in range(1, self.loads):
            index = first[self.axis] + load * self.gap
            inside = index < self.end
            indices = [*first[: self.axis], select(inside, index, first[self.axis]), *first[self.axis + 1 :]]
            places.append((indices, places[0][1] & inside))
        return places


def sweep(shape: Shape, run: int, in_blocks: bool, most: int, axis: int | None, fallback: bool = True) -> Sweep:
    """Along `axis`; or if that is None along the row, unless it is too short and `fallback` holds."""
    team = shape[-1] // run if in_blocks else 0
    shape, unit = (shape[:-1], 1) if in_blocks else (shape, run)
    last, loads = len(shape) - 1, most
    if axis is None:
        axis, count = last, shape[-1] // unit
        fitting = [n for n in range(2, most + 1) if count // n >= ceil_div(_LEAST_STRETCH, max(team, 1))]
        if count >= 16 * most * _LEAST_STRETCH // max(team, 1) or (not fitting and last == 0):
            loads = most
        elif fitting:
            loads = min(fitting, key=lambda n: (ceil_div(count, n) * n / count + 0.25 / n))
        else:
            axis, loads = (last - 1, min(most, 2)) if fallback else (last, 1)
    unit = unit if axis == last else 1
    gap = ceil_div(shape[axis], loads * unit) * unit
    starts = space((*shape[:axis], gap, *shape[axis + 1 :]), 1 if in_blocks else run)
    return Sweep(starts, run, team, axis, loads, Number(gap), Number(shape[axis]))
