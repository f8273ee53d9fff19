"""Block shapes by rule, set by measurement on an H200.

A rule that shapes a norm may look at one row, never at how many there are.
"""

import math

from rowfold.formulas.norms import Pass
from rowfold.formulas.statistics import Statistic
from rowfold.gpu.memory import WIDEST_ACCESS, Teams
from rowfold.planning.backend import Reduction
from rowfold.planning.views import ceil_div, power_of_two_above

WARP = 32
THREADS = 128
ROW_CHUNK = 1 << 15
NARROW_SCAN = 7  # columns; up to this many are read along the scanned axis
_LINE = 128  # bytes that neighbouring threads should cover together
_SMALL_BYTES = 1 << 23  # below this, latency counts for more than bandwidth
_RESIDENT = 100_000  # threads that are all on the device at once, whatever registers they need
_COLUMN_LOADS = 8
_REGISTERS = 1 << 16  # of one multiprocessor


def _power_of_two_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def is_long_run(count: int, by_columns: bool) -> bool:
    return count > (256 if by_columns else ROW_CHUNK)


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
    return min(
        run, 16 if len(statistic.identity) == 1 else 8 if len(statistic.identity) == 2 else 4
    )


def _most_members(work: Reduction, run: int) -> int:
    covered = (32 if _is_small(work) else _LINE) // (run * work.inputs[0].dtype.itemsize)
    across = min(power_of_two_above(work.shape[work.kept - 1] // run), max(covered, 1), WARP)
    return (2 * THREADS if _is_small(work) else THREADS) // across


def column_chunk(work: Reduction, run: int) -> int:
    if work.steady:
        return 256
    members, runs = _most_members(work, run), math.prod(work.shape[: work.kept]) // run
    least = members * _COLUMN_LOADS * (8 if _is_small(work) else 2)
    return max(least, work.count * runs * min(members, max(THREADS // runs, 4)) // _RESIDENT)


def column_teams(work: Reduction, run: int) -> tuple[Teams, int]:
    loads = min(
        power_of_two_above(work.count), _COLUMN_LOADS * (1 if work.steady or run > 1 else 2)
    )
    members = power_of_two_above(ceil_div(work.count, loads))
    if work.steady:
        members = min(members, 4)
    else:
        filling = _power_of_two_below(
            _RESIDENT * run * 7 // (4 * math.prod(work.shape[: work.kept]))
        )
        narrow = min(THREADS // power_of_two_above(work.shape[work.kept - 1] // run), 8)
        members = min(members, _most_members(work, run), max(filling, narrow))
    return Teams(members, max(THREADS // members, 1), 0), loads


def is_tiny(lines: int, length: int) -> bool:
    """Such a job takes no longer than its launch, so one kernel serves all lengths and alignments."""
    return lines <= 4096 and length <= 2048 and lines * length <= 1 << 19


TINY_TEAMS, TINY_STEPS = Teams(THREADS // WARP, WARP, 1), 8


def row_teams(runs: int, run_bytes: int, state_size: int) -> tuple[Teams, int, int]:
    """Teams, loads for each thread and row, and rows for each team: about 64 bytes in flight."""
    loads = min(64 // run_bytes, 4 if runs <= 16 else 8 if runs <= 128 else 32)
    most = 2 * THREADS if state_size <= 2 and runs * run_bytes >= 1 << 17 else THREADS
    members = min(power_of_two_above(ceil_div(runs, loads)), most)
    if state_size > 1:  # merging such states across a team is dear, so each thread takes more
        members = min(
            members, max(power_of_two_above(ceil_div(runs, 4 * loads)), 8 if run_bytes < 16 else 16)
        )
    rows = min(max(64 // (loads * run_bytes), 1), 8) if runs <= members * loads else 1
    return Teams(max(THREADS // members, 1), members, 1), loads, rows


def sums_in_float64(width: int, column_sums: int) -> bool:
    """Whether such column sums fit in registers beside the row."""
    return width * column_sums <= 8192


def summing_blocks(threads: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each; two rounds of them even out."""
    return processors * max(1024 // threads, 1)


def norm_teams(runs: int, run: int, size: int, formulas: Pass) -> tuple[Teams, int]:
    """A thread holds up to 32 elements, or 64 narrow ones of a wide row; wider rows are streamed."""
    elements = 64 if size == 2 and runs * run > (2048 if run > 1 else 1024) else 32
    if formulas.extra_sums:  # a gradient holds three arrays, and perhaps column sums
        few_sums = formulas.column_sums == 1 or runs * run > 4096
        elements = 16 if not few_sums else 32 if run == 1 else 24 if formulas.column_sums else 16
    most = max(elements // max(run, 2), 1)
    members = max(
        power_of_two_above(ceil_div(runs, most)), min(power_of_two_above(runs) // 2, 8), 1
    )
    if members > min(1024, (1 << 15) // elements):
        return Teams(1, 1024, 1), max((16 if formulas.extra_sums else 64) // size // max(run, 2), 1)
    return Teams(max(2 * WARP // members, 1), members, 1), ceil_div(runs, members)


def norm_registers(threads: int, held_bytes: int) -> int | None:
    """A cap under which two large blocks are resident, so that one loads while the other writes."""
    cap = _REGISTERS // (2 * threads)
    return cap if threads >= 256 and 3 * cap < 2 * held_bytes <= 4 * cap else None


def gather_loads(run: int, decodes: bool, reuses: bool) -> int:
    """The most runs for one thread."""
    return 8 if run <= 2 else 4 if decodes or reuses else 2


def bag_loads(ids_per_bag: float, run: int) -> tuple[int, int]:
    """The most runs for one thread, and ids in flight for each run."""
    wide = 1 if run > 2 else 4
    return (2 * wide, 1) if ids_per_bag < 2 else (wide, 4)


def scan_teams(
    lines: int,
    length: int,
    columns: int,
    across: bool,
    run_bytes: int,
    state_bytes: int,
    run: int,
    processors: int,
) -> tuple[Teams, int, bool]:
    """Teams, steps for each thread, and whether a team walks its whole line.

    `columns` counts the neighbouring runs where lines are columns, and is 0 where they are rows.
    `across` says that runs lie across the axis, not along it.
    """

    def steps_within(held_bytes: int, most: int) -> int:
        return min(
            power_of_two_above(length),
            max(_power_of_two_below(held_bytes // (run * state_bytes)), 4),
            most,
        )

    scalar_columns = across and run_bytes <= 4
    side = min(power_of_two_above(columns), max(_LINE // run_bytes, 1), WARP) if columns else 1
    most = (THREADS if across and not scalar_columns else 2 * THREADS) // side
    most *= 2 if across and state_bytes > 4 else 1  # taller tiles keep the relay's memory small
    # Walking needs no relay, but only fills the device if there are enough lines.
    enough = power_of_two_above(ceil_div(512 * processors, lines))
    steps = (
        steps_within(256, 32 if run_bytes * state_bytes <= 8 else 16)
        if across
        else steps_within(128, 32)
    )
    walks = enough <= (most if across else 2 * WARP // side) or length <= 2 * most * steps
    if walks:
        steps = steps_within(128, steps if across else 16)
        most = min(most, max(enough, 1 if across else WARP // side))
    size = min(power_of_two_above(ceil_div(length, steps)), most)
    while walks and size > max(enough, 8) and -length % (size * steps) > length // 4:
        size //= 2  # more rounds, but fewer idle threads in the last
    threads = max(size * side, THREADS)
    if scalar_columns and (walks or (run_bytes == 4 and columns > 512)):
        # Unaligned rows are best written in wide strips, which have few ragged edges.
        threads = 4 * THREADS
    elif scalar_columns and not walks:
        size, threads = 4 * THREADS // side, 4 * THREADS
    teams = Teams(size, threads // size, 0) if columns else Teams(threads // size, size, 1)
    return teams, steps, walks
