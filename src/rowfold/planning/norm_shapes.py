"""Brings the shapes of group norms and of repeating weights to plain broadcasting over some axes.

Both split an axis in two: channels into groups, or a row into repeats of its weight. That changes
only views, unless two parameters repeat with different periods.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from rowfold.planning.elementwise import copy
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, View, ceil_div

# A way to cut any view with the shape of x, and the axes to normalize over afterwards.
Cut = tuple[Callable[[View], View], Shape]


def per_channel(view: View, x: View, argument: str) -> View:
    if view.shape != x.shape[1:2]:
        raise ValueError(f"{argument}: got shape {view.shape}, expected {x.shape[1:2]}")
    ones = (1,) * (len(x.shape) - 2)
    return view.with_axes(1, 1, ones, ones).broadcast(x.shape)


def group_cuts(x: View, groups: Any) -> list[Cut]:
    """The groups of full size, and a shorter last one if there is one."""
    if len(x.shape) < 2:
        raise ValueError(f"x: got shape {x.shape}, expected (N, C, ...)")
    if not hasattr(groups, "__index__"):
        raise TypeError(f"groups: got {groups!r}, expected an int")
    channels, groups = x.shape[1], operator.index(groups)
    size = ceil_div(channels, max(groups, 1))
    if groups < 1 or (groups - 1) * size >= channels:
        raise ValueError(
            f"groups: got {groups}, expected a count that leaves none empty with {channels} channels"
        )
    whole, axes = channels - channels % size, tuple(range(2, len(x.shape) + 1))
    cuts: list[Cut] = [(lambda view: view.sliced(1, 0, whole).split(1, size), axes)]
    if whole < channels:
        cuts.append((lambda view: view.sliced(1, whole, channels).inserted(1), axes))
    return cuts


def repeat_cut(
    job: Job, x: View, axes: Shape, parameters: dict[str, View]
) -> tuple[Cut, dict[str, View]]:
    """Split each axis along which a parameter repeats. The parameters come back already cut."""
    rank, lined_up = len(x.shape), {}
    for name, view in parameters.items():
        extra = rank - len(view.shape)
        if extra < 0 or any(
            a != b and (not a or b % a) for a, b in zip(view.shape, x.shape[extra:], strict=True)
        ):
            raise ValueError(
                f"{name}: got shape {view.shape}, expected sizes that divide {x.shape}"
            )
        lined_up[name] = view.with_axes(0, 0, (1,) * extra, (0,) * extra)
    periods = [
        math.lcm(*(view.shape[axis] for view in lined_up.values() if view.shape[axis] != size))
        for axis, size in enumerate(x.shape)
    ]

    def split(view: View, inner: list[int]) -> View:
        for axis in reversed(range(rank)):
            view = view.split(axis, inner[axis])
        return view

    def tiled(view: View) -> View:
        """Where two parameters differ in period, each is written out to the common one."""
        shape = tuple(
            p if s not in (1, n) else s
            for s, n, p in zip(view.shape, x.shape, periods, strict=True)
        )
        if shape != view.shape:
            room, inner = job.scratch(shape, view.dtype), list(view.shape)
            copy(job, split(view, inner), split(room, inner))
            view = room
        inner = [min(size, period) or 1 for size, period in zip(view.shape, periods, strict=True)]
        return split(view, inner).broadcast(split(x, periods).shape)

    cut: Cut = (lambda view: split(view, periods), tuple(2 * a + n for a in axes for n in (0, 1)))
    return cut, {name: tiled(view) for name, view in lined_up.items()}
