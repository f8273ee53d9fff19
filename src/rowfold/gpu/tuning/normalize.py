"""How teams hold the rows of a norm.

Each member repeats the work that follows a row's sums, so teams are as small as registers allow.
"""

from typing import NamedTuple

from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.numerics.norms import Pass
from rowfold.planning.views import ceil_div, power_of_two_above

_REGISTERS = 1 << 16  # of one multiprocessor


class RowConfig(NamedTuple):
    """A row that does not fit is read in rounds, twice."""

    teams: ThreadGroups
    loads: int
    registers: int | None = None  # the most for each thread
    rereads: bool = False  # a row that fits is read twice too, to spare registers


def _members(runs: int, loads: int) -> int:
    return power_of_two_above(ceil_div(runs, max(loads, 1)))


def _most_elements(width: int, run: int, size: int, gradient: bool) -> int:
    """For one thread."""
    if gradient:  # it holds three arrays
        return 16 if run > 1 or size == 8 else 32
    held = 64 if size == 2 and width > (2048 if run > 1 else 1024) else 32
    return held if run > 1 or (size == 4 and width > 4096) else held // 2


def _fewest_members(runs: int, run: int, size: int, formulas: Pass) -> int:
    """So that a team's stores fill sectors."""
    if run * size == WIDEST_ACCESS:
        every = power_of_two_above(runs)
        return min(every // (4 if size == 2 and runs < every else 2), 8)
    packed = size == 2 and run > 1
    most = 10 if formulas.extra_sums or packed else 7 if formulas.measured == 1 else 4
    members = max(_members(runs * run, most), min(power_of_two_above(runs), 4))
    return min(members, 16 if formulas.measured == 1 else WARP)


def _largest_team(run: int, size: int, gradient: bool) -> int:
    if gradient:
        return 256 if run == 1 else 512
    return 512 if size == 2 or (run == 1 and size == 4) else 1024


def of_rows(runs: int, run: int, size: int, formulas: Pass, parameters: int) -> RowConfig:
    """`parameters` counts the further arrays that vary along a row."""
    width, narrow, gradient = runs * run, run * size < WIDEST_ACCESS, formulas.extra_sums > 0
    members = _members(runs, _most_elements(width, run, size, gradient) // run)
    members = max(members, _fewest_members(runs, run, size, formulas))
    if run == 1 and runs <= 1024 and size <= 4:
        members = min(members, WARP)
    if run == 1 and runs <= 16384 and size == 2 and not gradient:
        members = min(members, 256)
    if members > _largest_team(run, size, gradient):
        return _streamed(width * size * formulas.measured, run, gradient)
    teams = ThreadGroups.of_rows(members, THREADS if narrow and members <= WARP else 2 * WARP)
    loads = ceil_div(runs, members)
    if size == 2 and run > 1 and members > WARP and parameters > 1 and formulas.measured == 1:
        return RowConfig(teams, loads, rereads=True)
    # Under this cap two large blocks are resident, so that one loads while the other writes.
    cap = _REGISTERS // (2 * teams.threads)
    held = loads * run * formulas.dtype.itemsize * (1 + formulas.extra_sums)
    return RowConfig(
        teams, loads, cap if members >= 256 and 3 * cap < 2 * held <= 4 * cap else None
    )


def parameter_loads(run: int) -> int:
    """How many runs have their parameters loaded together."""
    return min(32 // run, 8)


def most_loads(loads: int, run: int) -> int:
    return power_of_two_above(max(loads, 32 // run))


def _streamed(row_bytes: int, run: int, gradient: bool) -> RowConfig:
    """Blocks grow with the row, so that all resident rows stay in the L2 cache."""
    share = 512 if gradient and run > 1 else 256 if gradient or run > 1 else 144
    threads = min(max(power_of_two_above(row_bytes // share), 256), 1024)
    if run == 1:
        return RowConfig(ThreadGroups.of_rows(threads), 4 if threads == 1024 else 8)
    wide = gradient and threads > 256
    return RowConfig(
        ThreadGroups.of_rows(threads), 2 if wide else 4, None if gradient and not wide else 64
    )


def with_column_sums(runs: int, run: int, size: int, sums: int) -> RowConfig:
    """Threads also hold sums for their columns, so registers decide how many are resident."""
    half = size == 2  # whose sums are float32, in half the registers
    if run == 1:
        return _odd_with_column_sums(runs, half, sums)
    members, every = _members(runs, (24 if sums == 1 else 28) // run), power_of_two_above(runs)
    wasteful = runs * run > 16 * members if sums == 1 else members > WARP
    if half and wasteful and runs * run <= 20 * members:
        members //= 2
    members = max(members, min(every // 2, 8), min(every, 2 if run == 8 else 4))
    loads = ceil_div(runs, members)
    crowded = half and sums == 2 and loads * run == 24 and members <= THREADS
    return RowConfig(ThreadGroups.of_rows(members, 2 * WARP), loads, 168 if crowded else None)


def _odd_with_column_sums(width: int, half: bool, sums: int) -> RowConfig:
    members = max(_members(width, 6 if half else 12 // (1 + sums)), 4)
    cap = 128 if members > WARP or (half and sums == 2) else 64
    if members > WARP:
        members = _members(width, 16 if sums == 1 or width > 4096 else 10)
    if half and 1024 < width <= min(10 * members, 4096):
        members, cap = members // 2, 168
    teams = ThreadGroups.of_rows(members, 2 * WARP)
    return RowConfig(teams, ceil_div(width, members), cap if members <= 256 else None)


def longest_column(size: int) -> int:
    """Longer ones take so large a block that two passes are faster."""
    return 512 if size == 4 else 256


def of_columns(length: int, size: int, formulas: Pass) -> RowConfig:
    members = _members(length, 16 if formulas.extra_sums else 32)
    side = min(WARP * max(4 // size, 1), 512 // members)
    if length > 256 and not formulas.extra_sums:
        side = 2 * WARP
    return RowConfig(
        ThreadGroups(members, max(side, THREADS // members), 0), ceil_div(length, members)
    )


def float32_terms(width: int, column_sums: int, size: int) -> int:
    """How many rows a team may add up in float32; 0 where float64 sums are worth their registers."""
    return 256 if size == 2 else 32 if width * column_sums > 8192 else 0


def summing_blocks(hold: RowConfig, run: int, sum_bytes: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each; whole rounds of resident ones even out."""
    elements = hold.loads * run
    words, threads = elements * (3 + sum_bytes // 4), 1024 if elements <= 16 else 768
    if words >= 112 and hold.registers is None:  # few are resident, and each leaves many sums
        threads = 256 if words < 200 else 512
    return processors * max(threads // hold.teams.threads, 1)
