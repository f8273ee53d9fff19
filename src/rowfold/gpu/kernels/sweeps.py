"""Deals the runs of an element-wise pass out to threads.

A thread's runs differ along one axis only, so whatever does not vary along it (an id, a row's
address, a weight) is loaded once for all of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number
from rowfold.gpu.codegen.thread_groups import Gpu
from rowfold.gpu.kernels.blocks import Space, space
from rowfold.gpu.tuning import STRETCH
from rowfold.planning.views import Shape, ceil_div
from rowfold.scalars.values import Value, select

_STRIPE = 128  # runs
_PACKED_TOGETHER, _PACKED_GAP = 4, 32


class MapConfig(NamedTuple):
    """With `team`, the last axis is a quantized block, and that many threads share it."""

    starts: Space
    run: int
    team: int
    axis: int
    loads: int
    gap: Any
    end: Any
    stripe: int = 0  # on a long axis, `loads` stripes of this length lie together

    def blocks(self, threads: int) -> int:
        return ceil_div(self.starts.total.value * max(self.team, 1), threads)

    @property
    def in_block(self) -> bool:
        """Whether a thread's runs lie in one quantized block."""
        return self.axis > len(self.starts.inner)

    def places(self, k: Gpu) -> list[tuple[list[Value], Value]]:
        """The indices of each run, and whether it exists. One that does not repeats another."""
        team = max(self.team, 1)
        flat = k.block * (k.threads // team) + k.thread // team
        first, exists = self.starts.indices(k, self.starts.clamped(flat)), flat < self.starts.total
        first += [k.index(k.thread % team * self.run)] if self.team else []
        start, places = first[self.axis], []
        if self.stripe:
            start = start // self.stripe * (self.stripe * self.loads) + start % self.stripe
        for load in range(self.loads):
            index, real = start + load * self.gap, exists
            if not self.in_block and (load or self.stripe):
                inside = index < self.end
                index, real = select(inside, index, 0 if self.stripe else start), exists & inside
            places.append(([*first[: self.axis], index, *first[self.axis + 1 :]], real))
        return places


def within_blocks(shape: Shape, run: int) -> MapConfig:
    """Large blocks pack values that lie 32 apart into the same bytes, so one thread takes those."""
    team = shape[-1] // (run * _PACKED_TOGETHER)
    return MapConfig(
        space(shape[:-1]),
        run,
        team,
        len(shape) - 1,
        _PACKED_TOGETHER,
        _PACKED_GAP,
        None,
        _PACKED_GAP,
    )


def sweep(
    shape: Shape,
    run: int,
    in_blocks: bool,
    most: int,
    axis: int | None,
    fallback: bool = True,
    least_stretch: int = STRETCH,
) -> MapConfig:
    """Along `axis`; or if that is None along the row, unless it is too short and `fallback` holds.

    Neighbouring threads take at least `least_stretch` runs side by side.
    """
    team = shape[-1] // run if in_blocks else 0
    shape, unit = (shape[:-1], 1) if in_blocks else (shape, run)
    last, loads, stripe = len(shape) - 1, most, 0
    if axis is None:
        axis, count, threads = last, shape[-1] // unit, max(team, 1)
        fitting = [n for n in range(2, most + 1) if count // n * threads >= least_stretch]
        if count * threads >= 16 * most * _STRIPE or last == 0:
            stripe = _STRIPE // threads * unit
        elif fitting:
            loads = min(fitting, key=lambda n: ceil_div(count, n) * n / count + 0.25 / n)
        else:
            axis, loads = (last - 1, min(most, 4 if run == 1 else 2)) if fallback else (last, 1)
    grain = stripe or (unit if axis == last else 1)
    share = ceil_div(shape[axis], loads * grain) * grain
    starts = space((*shape[:axis], share, *shape[axis + 1 :]), 1 if in_blocks else run)
    return MapConfig(
        starts, run, team, axis, loads, stripe or Number(share), Number(shape[axis]), stripe
    )
