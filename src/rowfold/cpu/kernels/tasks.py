"""How work is cut into tasks, and the loops that all CPU skeletons share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Launch, Number, Operand, launch, numbers, operand
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import FIXED_STEPS, Cpu
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, View, ceil_div
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import INT64, UINT64

TASK_BYTES = 1 << 16
_THREAD_BYTES = 1 << 17  # the least work that repays handing it to another thread


class Step(NamedTuple):
    launch: Launch
    tasks: int
    threads: int
    in_order: bool = False


def operands(views: Iterable[View], lane_axis: int) -> tuple[Operand, ...]:
    return tuple(operand(view, lane_axis, FIXED_STEPS) for view in views)


def bytes_per_element(views: Iterable[View]) -> int:
    """A measure of work, which counts narrow types as float32: they cost as many instructions."""
    moving = (v for v in views if v.kind == "memory" and 0 not in _long_strides(v))
    return sum(max(view.dtype.itemsize, 4) for view in moving) or 4


def _long_strides(view: View) -> list[int]:
    return [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]


class Tiling(NamedTuple):
    """A grid whose last axis is cut into pieces; a task takes several pieces in a row."""

    sizes: tuple[Any, ...]
    piece: Any
    pieces: Any  # along the last axis
    per_task: Any
    total: Any


def submit(
    job: Job,
    skeleton: Callable[..., Any],
    shape: Shape,
    piece: int,
    cell_bytes: float,
    *arguments: Any,
    in_order: bool = False,
    tasks: int | None = None,
) -> None:
    """Run `skeleton(k, task, tiling, *arguments)` over a grid; a cell costs `cell_bytes`."""
    pieces = ceil_div(shape[-1], piece)
    total = math.prod(shape[:-1]) * pieces
    work = math.prod(shape) * cell_bytes
    # Longer jobs take longer tasks, since claiming one stalls the pipeline.
    task_bytes = min(max(TASK_BYTES, work / 256), 16 * TASK_BYTES)
    per_task = 1 if in_order else max(1, int(task_bytes * total / max(work, 1)))
    per_task = per_task if tasks is None else ceil_div(total, tasks)
    tasks = ceil_div(total, per_task)
    tiling = Tiling(numbers(shape), *map(Number, (piece, pieces, per_task, total)))
    threads = max(1, min(tasks, int(work // _THREAD_BYTES)))
    job.steps.append(Step(launch(skeleton, tiling, *arguments), tasks, threads, in_order))


def unravel(index: Value, sizes: Sequence[Scalar]) -> list[Value]:
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(primitive("rem", index, size))
        index = primitive("quot", index, size)
    return [index, *reversed(indices)]


class Piece(NamedTuple):
    indices: list[Value]  # of its first cell
    count: Value  # type: ignore[assignment]


@contextmanager
def each_piece(k: Cpu, task: Value, tiling: Tiling) -> Iterator[Piece]:
    first = task * tiling.per_task
    sizes = [*tiling.sizes[:-1], tiling.pieces]
    odometer = k.variable(*unravel(first, sizes))  # cheaper than dividing for every piece
    with k.loop(first, lesser(first + tiling.per_task, tiling.total)):
        *outer, last = digits = odometer.get()
        start = last * tiling.piece
        yield Piece([*outer, start], lesser(tiling.piece, tiling.sizes[-1] - start))
        carry, advanced = k.index(1), []
        for digit, size in zip(reversed(digits), reversed(sizes), strict=True):
            wraps = digit + carry == size
            advanced.append(select(wraps, 0, digit + carry))
            carry = wraps.astype(INT64)
        odometer.set(advanced[::-1])


@contextmanager
def each_position(
    k: Cpu, cursor: Cursor, first_axis: int, sizes: Sequence[Scalar]
) -> Iterator[Cursor]:
    with ExitStack() as loops:
        yield cursor.at([loops.enter_context(k.loop(0, size)) for size in sizes], first_axis)


def along(
    k: Cpu,
    count: Value,
    unroll: int,
    body: Callable[[list[Value], Value | None], None],
    used: Scalar = LANES,
) -> None:
    """Cover `count` elements by `body(starts, mask)`: `unroll` vectors, single ones, a last part.

    Each vector takes `used` elements.
    """
    done: Scalar = 0
    whole = None if is_fixed(used, LANES) else k.first_lanes(used)
    for vectors in dict.fromkeys((unroll, 1)):
        stop = count - primitive("rem", count, vectors * used, dtype=UINT64).view(INT64)
        with k.loop(done, stop, vectors * used) as start:
            body([start + n * used for n in range(vectors)], whole)
        done = stop
    with k.when(done < count):
        body([done], k.first_lanes(count - done))


def prefetch(k: Cpu, cursor: Cursor, axis: int, bytes_on: Scalar = 0) -> None:
    """For the operands that lie along memory on `axis`."""
    for source, offset in zip(cursor.operands, cursor.offsets, strict=True):
        if source.kind == "memory" and is_fixed(source.strides[axis], 1):
            k.prefetch(source.base, offset * source.dtype.itemsize + bytes_on)
