"""How thread groups hold the rows of a norm.

Each lane repeats the work that follows a row's sums, so groups are as small as registers allow. A row
is `vectors` vectors of `vector_width` elements, each of `itemsize` bytes. The thresholds mark where
one shape overtook another on an H200.
"""

from typing import NamedTuple

from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.numerics.norms import Pass
from rowfold.planning.views import ceil_div, power_of_two_above

_REGISTERS = 1 << 16  # of one multiprocessor
_THREE_BLOCKS = 168  # the most registers for each thread that leave room for 3 blocks of 128


class RowConfig(NamedTuple):
    """A row that does not fit is read in rounds, twice."""

    groups: ThreadGroups  # one for each row
    loads: int  # vectors for each lane, in one round
    registers: int | None = None  # the most for each thread
    rereads: bool = False  # a row that fits is read twice too, to spare registers


def _lanes(vectors: int, loads: int) -> int:
    """The smallest group that holds a row in at most `loads` for each lane."""
    return power_of_two_above(ceil_div(vectors, max(loads, 1)))


def _most_elements(width: int, vector_width: int, itemsize: int, gradient: bool) -> int:
    """For one thread. More take registers; fewer make the group larger."""
    if gradient:  # it holds three arrays
        return 16 if vector_width > 1 or itemsize == 8 else 32
    held = 64 if itemsize == 2 and width > (2048 if vector_width > 1 else 1024) else 32
    return held if vector_width > 1 or (itemsize == 4 and width > 4096) else held // 2


def _fewest_lanes(vectors: int, vector_width: int, itemsize: int, formulas: Pass) -> int:
    """So that a thread group's stores fill sectors."""
    if vector_width * itemsize == WIDEST_ACCESS:
        every = power_of_two_above(vectors)
        return min(every // (4 if itemsize == 2 and vectors < every else 2), 8)
    packed = itemsize == 2 and vector_width > 1
    most = 10 if formulas.extra_sums or packed else 7 if formulas.measured == 1 else 4
    lanes = max(_lanes(vectors * vector_width, most), min(power_of_two_above(vectors), 4))
    return min(lanes, 16 if formulas.measured == 1 else WARP)


def _largest_group(vector_width: int, itemsize: int, gradient: bool) -> int:
    """A row that needs more lanes is streamed instead."""
    if gradient:
        return 256 if vector_width == 1 else 512
    return 512 if itemsize == 2 or (vector_width == 1 and itemsize == 4) else 1024


def of_rows(
    vectors: int, vector_width: int, itemsize: int, formulas: Pass, parameters: int
) -> RowConfig:
    """`parameters` counts the further arrays that vary along a row."""
    width, narrow, gradient = (
        vectors * vector_width,
        vector_width * itemsize < WIDEST_ACCESS,
        formulas.extra_sums > 0,
    )
    lanes = _lanes(vectors, _most_elements(width, vector_width, itemsize, gradient) // vector_width)
    lanes = max(lanes, _fewest_lanes(vectors, vector_width, itemsize, formulas))
    # Rows that are loaded one element at a time take more for each lane, in a smaller group.
    if vector_width == 1 and vectors <= 1024 and itemsize <= 4:
        lanes = min(lanes, WARP)
    if vector_width == 1 and vectors <= 16384 and itemsize == 2 and not gradient:
        lanes = min(lanes, 256)
    if lanes > _largest_group(vector_width, itemsize, gradient):
        return _streamed(width * itemsize * formulas.measured, vector_width, gradient)
    groups = ThreadGroups.of_rows(lanes, THREADS if narrow and lanes <= WARP else 2 * WARP)
    loads = ceil_div(vectors, lanes)
    if (
        itemsize == 2
        and vector_width > 1
        and lanes > WARP
        and parameters > 1
        and formulas.measured == 1
    ):
        return RowConfig(groups=groups, loads=loads, rereads=True)
    # Under this cap two large blocks are resident, so that one loads while the other writes.
    cap = _REGISTERS // (2 * groups.threads)
    held = loads * vector_width * formulas.dtype.itemsize * (1 + formulas.extra_sums)
    # It is set where the held values take from 3/8 to 1/2 of it, at 4 bytes for each register.
    capped = lanes >= 256 and 3 * cap < 2 * held <= 4 * cap
    return RowConfig(groups=groups, loads=loads, registers=cap if capped else None)


def parameter_loads(vector_width: int) -> int:
    """How many vectors have their parameters loaded together."""
    return min(32 // vector_width, 8)


def most_loads(loads: int, vector_width: int) -> int:
    """Rounded up, so that rows of many lengths share a kernel."""
    return power_of_two_above(max(loads, 32 // vector_width))


def _streamed(row_bytes: int, vector_width: int, gradient: bool) -> RowConfig:
    """Blocks grow with the row, so that all resident rows stay in the L2 cache."""
    # Bytes of the row for each thread.
    share = 512 if gradient and vector_width > 1 else 256 if gradient or vector_width > 1 else 144
    threads = min(max(power_of_two_above(row_bytes // share), 256), 1024)
    if vector_width == 1:
        return RowConfig(groups=ThreadGroups.of_rows(threads), loads=4 if threads == 1024 else 8)
    wide = gradient and threads > 256
    return RowConfig(
        groups=ThreadGroups.of_rows(threads),
        loads=2 if wide else 4,
        registers=None if gradient and not wide else 64,
    )


def with_column_sums(vectors: int, vector_width: int, itemsize: int, sums: int) -> RowConfig:
    """Threads also hold sums for their columns, so registers decide the occupancy."""
    half = itemsize == 2  # whose sums are float32, in half the registers
    if vector_width == 1:
        return _odd_with_column_sums(vectors, half, sums)
    lanes, every = (
        _lanes(vectors, (24 if sums == 1 else 28) // vector_width),
        power_of_two_above(vectors),
    )
    wasteful = vectors * vector_width > 16 * lanes if sums == 1 else lanes > WARP
    if half and wasteful and vectors * vector_width <= 20 * lanes:
        lanes //= 2
    lanes = max(lanes, min(every // 2, 8), min(every, 2 if vector_width == 8 else 4))
    loads = ceil_div(vectors, lanes)
    crowded = half and sums == 2 and loads * vector_width == 24 and lanes <= THREADS
    return RowConfig(
        groups=ThreadGroups.of_rows(lanes, 2 * WARP),
        loads=loads,
        registers=_THREE_BLOCKS if crowded else None,
    )


def _odd_with_column_sums(width: int, half: bool, sums: int) -> RowConfig:
    """For rows that are loaded one element at a time."""
    lanes = max(_lanes(width, 6 if half else 12 // (1 + sums)), 4)
    cap = 128 if lanes > WARP or (half and sums == 2) else 64
    if lanes > WARP:
        lanes = _lanes(width, 16 if sums == 1 or width > 4096 else 10)
    if half and 1024 < width <= min(10 * lanes, 4096):
        lanes, cap = lanes // 2, _THREE_BLOCKS
    groups = ThreadGroups.of_rows(lanes, 2 * WARP)
    return RowConfig(
        groups=groups, loads=ceil_div(width, lanes), registers=cap if lanes <= 256 else None
    )


def longest_column(itemsize: int) -> int:
    """Longer ones take so large a block that two passes are faster."""
    return 512 if itemsize == 4 else 256


def of_columns(length: int, itemsize: int, formulas: Pass) -> RowConfig:
    """For rows that lie across memory. `side` groups take neighbouring ones, so loads coalesce."""
    lanes = _lanes(length, 16 if formulas.extra_sums else 32)
    side = min(WARP * max(4 // itemsize, 1), 512 // lanes)
    if length > 256 and not formulas.extra_sums:
        side = 2 * WARP
    return RowConfig(
        groups=ThreadGroups.of_columns(lanes, max(side, THREADS // lanes)),
        loads=ceil_div(length, lanes),
    )


def float32_terms(width: int, column_sums: int, itemsize: int) -> int:
    """Rows that a group may add up in float32; 0 where float64 sums are worth their registers."""
    return 256 if itemsize == 2 else 32 if width * column_sums > 8192 else 0


def summing_blocks(config: RowConfig, vector_width: int, sum_bytes: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each; whole waves of resident ones even out."""
    elements = config.loads * vector_width
    words, threads = elements * (3 + sum_bytes // 4), 1024 if elements <= 16 else 768
    if words >= 112 and config.registers is None:  # few are resident, and each leaves many sums
        threads = 256 if words < 200 else 512
    return processors * max(threads // config.groups.threads, 1)
