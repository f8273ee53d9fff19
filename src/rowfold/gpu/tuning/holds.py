"""How teams hold the rows of a norm.

Each member repeats the work that follows a row's sums, so teams are as small as registers allow.
"""

from typing import NamedTuple

from rowfold.formulas.norms import Pass
from rowfold.gpu.memory import WIDEST_ACCESS
from rowfold.gpu.teams import Teams
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.planning.views import ceil_div, power_of_two_above

_REGISTERS = 1 << 16  # of one multiprocessor


class Hold(NamedTuple):
    """A row that does not fit is read in rounds, twice."""

    teams: Teams
    loads: int
    registers: int | None = None  # the most for each thread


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
        return min(power_of_two_above(runs) // (4 if size == 2 and runs & runs - 1 else 2), 8)
    most = 10 if size == 2 or formulas.extra_sums else 7 if formulas.measured == 1 else 4
    return min(max(_members(runs * run, most), min(power_of_two_above(runs), 4)), WARP)


def of_rows(runs: int, run: int, size: int, formulas: Pass) -> Hold:
    width, narrow, gradient = runs * run, run * size < WIDEST_ACCESS, formulas.extra_sums > 0
    members = _members(runs, _most_elements(width, run, size, gradient) // run)
    members = max(members, _fewest_members(runs, run, size, formulas))
    if run == 1 and runs <= 1024 and size <= 4:
        members = min(members, WARP)
    largest_team = (
        256
        if gradient and run == 1
        else 512
        if gradient or size == 2 or (run == 1 and size == 4)
        else 1024
    )
    if members > largest_team:
        return _streamed(width * size * formulas.measured, run, gradient)
    teams = Teams.of_rows(members, THREADS if narrow and members <= WARP else 2 * WARP)
    loads = ceil_div(runs, members)
    # Under this cap two large blocks are resident, so that one loads while the other writes.
    cap = _REGISTERS // (2 * teams.threads)
    held = loads * run * formulas.dtype.itemsize * (1 + formulas.extra_sums)
    return Hold(teams, loads, cap if members >= 256 and 3 * cap < 2 * held <= 4 * cap else None)


def most_loads(loads: int, run: int) -> int:
    return power_of_two_above(max(loads, 32 // run))


def _streamed(row_bytes: int, run: int, gradient: bool) -> Hold:
    """Blocks grow with the row, so that all resident rows stay in the L2 cache."""
    share = 512 if gradient and run > 1 else 256 if gradient or run > 1 else 144
    threads = min(max(power_of_two_above(row_bytes // share), 256), 1024)
    if run == 1:
        return Hold(Teams.of_rows(threads), 4 if threads == 1024 else 8)
    wide = gradient and threads > 256
    return Hold(Teams.of_rows(threads), 2 if wide else 4, None if gradient and not wide else 64)


def with_column_sums(runs: int, run: int, sums: int) -> Hold:
    """Threads also hold sums for their columns, so registers decide how many are resident."""
    if run > 1:
        members = _members(runs, (24 if sums == 1 or runs * run > 4096 else 16) // run)
        every = power_of_two_above(runs)
        members = max(members, min(every // 2, 8), min(every, 4))
        return Hold(Teams.of_rows(members, 2 * WARP), ceil_div(runs, members))
    members, cap = max(_members(runs, 12 // (1 + sums)), 4), 64
    if members > WARP:
        members, cap = _members(runs, 16 if sums == 1 or runs > 4096 else 10), 128
    teams = Teams.of_rows(members, 2 * WARP)
    return Hold(teams, ceil_div(runs, members), cap if members <= 256 else None)


def longest_column(size: int) -> int:
    """Longer ones take so large a block that two passes are faster."""
    return 512 if size == 4 else 256


def of_columns(length: int, size: int, formulas: Pass) -> Hold:
    members = _members(length, 16 if formulas.extra_sums else 32)
    side = min(WARP * max(4 // size, 1), 512 // members)
    if length > 256 and not formulas.extra_sums:
        side = 2 * WARP
    return Hold(Teams(members, max(side, THREADS // members), 0), ceil_div(length, members))


def sums_in_float64(width: int, column_sums: int) -> bool:
    """Whether such column sums fit in registers beside the row."""
    return width * column_sums <= 8192


def summing_blocks(threads: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each; two rounds of them even out."""
    return processors * max(1024 // threads, 1)
