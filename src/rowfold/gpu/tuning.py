"""Block shapes by rule, set by measurement on an H200.

A rule that shapes a norm may look at one row, never at how many there are.
"""

import math

from rowfold.formulas.statistics import Statistic
from rowfold.gpu.memory import WIDEST_ACCESS, Teams
from rowfold.planning.backend import Reduction
from rowfold.planning.views import ceil_div, power_of_two_above

WARP = 32
THREADS = 128
_LINE = 128  # bytes that neighbouring threads should cover together
_SMALL_BYTES = 1 << 23  # below this, latency counts for more than bandwidth

NORM_BYTES, NORM_MOST, NORM_THREADS = 128, 32, 128
STREAM_THREADS, STREAM_ELEMENTS = 1024, 32
SUMMED_ELEMENTS, SUMMED_RESIDENT, SUMMED_AHEAD = 16, 1024, 1
NORM_AHEAD = 0
DECODE_LOADS, DENSE_LOADS, REUSE_LOADS, GATHER_THREADS = 4, 2, 4, 128
ROW_BYTES, ROW_THREADS, ROW_CHUNK, ROW_SHARED = 64, 128, 1 << 15, 64
COLUMN_THREADS, COLUMN_LOADS, COLUMN_FILL, STEADY_MEMBERS, STEADY_CHUNK = 128, 8, 200_000, 4, 256
BAG_SHARES, BAG_LOADS = 2, 2
NARROW_SCAN = 7
SCAN_STATE, RELAY_STATE, SCAN_COLUMN_STATE = 64, 128, 256
SCAN_SEGMENT, SCAN_THREADS, SCAN_TEAM, SCAN_RESIDENT, WALK_THREADS = 128, 256, 32, 512, 128
SCAN_AHEAD, REREAD = 0, False


def _power_of_two_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def is_long_run(count: int, by_columns: bool) -> bool:
    return count > (256 if by_columns else 1 << 15)


def folded_rows(work: Reduction) -> int:
    """How many rows to lay side by side so that they can be read in wide accesses; 0 for none."""
    lead, width = work.inputs[0], work.shape[work.kept - 1]
    run = WIDEST_ACCESS // lead.dtype.itemsize
    starts = (lead.offset, *lead.strides[: work.kept - 1], *lead.strides[work.kept : -1])
    if width % run == 0 or any(start % run for start in starts) or _is_small(work):
        return 0
    return run * ceil_div(WARP, width)


def _is_small(work: Reduction) -> bool:
    return work.inputs[0].size * work.inputs[0].dtype.itemsize < _SMALL_BYTES


def column_run(statistic: Statistic, run: int) -> int:
    """Columns for one thread, which holds a state for each."""
    return run if len(statistic.identity) == 1 else min(run, 4)


def _most_members(work: Reduction, run: int) -> int:
    covered = (32 if _is_small(work) else _LINE) // (run * work.inputs[0].dtype.itemsize)
    across = min(power_of_two_above(work.shape[work.kept - 1] // run), max(covered, 1), WARP)
    return (2 * COLUMN_THREADS if _is_small(work) else COLUMN_THREADS) // across


def column_chunk(work: Reduction, run: int) -> int:
    if work.steady:
        return STEADY_CHUNK
    members, runs = _most_members(work, run), math.prod(work.shape[: work.kept]) // run
    least = members * COLUMN_LOADS * (8 if _is_small(work) else 2)
    return max(least, work.count * runs * min(members, max(WARP * 4 // runs, 4)) // COLUMN_FILL)


def column_teams(work: Reduction, run: int) -> tuple[Teams, int]:
    loads = min(power_of_two_above(work.count), COLUMN_LOADS * (1 if work.steady or run > 1 else 2))
    members = power_of_two_above(ceil_div(work.count, loads))
    if work.steady:
        members = min(members, STEADY_MEMBERS)
    else:
        wanted = COLUMN_FILL * run // math.prod(work.shape[: work.kept])
        narrow = COLUMN_THREADS // power_of_two_above(work.shape[work.kept - 1] // run)
        members = min(members, _most_members(work, run), max(_power_of_two_below(wanted * 3 // 2), min(narrow, 8)))
    return Teams(members, max(COLUMN_THREADS // members, 1), 0), loads


def row_teams(runs: int, run_bytes: int) -> tuple[Teams, int, int]:
    """Teams, loads for each thread and row, and rows for each team."""
    most = ROW_BYTES // run_bytes if run_bytes > 1 else 32
    loads = min(most, 4 if runs <= 16 else 8 if runs <= 128 else 32)
    members = min(power_of_two_above(ceil_div(runs, loads)), ROW_THREADS)
    rows = min(max(ROW_SHARED // (loads * run_bytes), 1), 8) if runs <= members * loads else 1
    return Teams(max(THREADS // members, 1), members, 1), loads, rows


def summing_blocks(threads: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each, and should all be resident at once."""
    return processors * max(SUMMED_RESIDENT // threads, 1)


def norm_teams(runs: int, run: int, size: int, sums_columns: bool) -> tuple[Teams, int]:
    elements = SUMMED_ELEMENTS if sums_columns else min(NORM_BYTES // size, NORM_MOST)
    most = max(elements // max(run, 2), 1)
    members = max(power_of_two_above(ceil_div(runs, most)), min(power_of_two_above(runs) // 2, 8), 1)
    if members > (1024 if elements <= 32 else 512):
        return Teams(1, STREAM_THREADS, 1), max(STREAM_ELEMENTS * 2 // size // max(run, 2), 1)
    return Teams(max(NORM_THREADS // members, 1), members, 1), ceil_div(runs, members)


def gather_loads(run: int, decodes: bool, reuses: bool) -> int:
    """The most runs for one thread."""
    if decodes:
        return DECODE_LOADS
    return (REUSE_LOADS if reuses else DENSE_LOADS) * (1 if run > 2 else 2 if reuses else 4)


def bag_loads(ids_per_bag: float, run: int) -> tuple[int, int]:
    """The most runs for one thread, and ids in flight for each run."""
    wide = 1 if run > 2 else 4
    return (BAG_SHARES * wide, BAG_LOADS) if ids_per_bag < 2 else (wide, 4)


def scan_teams(
    lines: int, length: int, columns: int, across: bool, run_bytes: int, state_bytes: int, processors: int
) -> tuple[Teams, int, bool]:
    """Teams, steps for each thread, and whether a team walks its whole line.

    `columns` counts the neighbouring runs where lines are columns, and is 0 where they are rows.
    `across` says that runs lie across the axis, not along it.
    """

    def steps_for(budget: int) -> int:
        return min(power_of_two_above(length), max(_power_of_two_below(budget // state_bytes), 4), 64 if run_bytes > 4 or not across else 16)

    side = min(power_of_two_above(columns), max(SCAN_SEGMENT // run_bytes, 1), WARP) if columns else 1
    most = SCAN_THREADS // side
    # Walking needs no relay, but only fills the device if there are enough lines.
    enough = power_of_two_above(ceil_div(SCAN_RESIDENT * processors, lines))
    steps = steps_for(SCAN_COLUMN_STATE if across else RELAY_STATE)
    walks = enough <= most or length <= 2 * most * steps
    if walks:
        steps = steps_for(SCAN_COLUMN_STATE // 2 if across else SCAN_STATE)
        most = min(most, max(enough, 1 if across else SCAN_TEAM // side))
    size = min(power_of_two_above(ceil_div(length, steps)), most)
    threads = max(size * side, WALK_THREADS if across else THREADS)
    return Teams(size, threads // size, 0) if columns else Teams(threads // size, size, 1), steps, walks
