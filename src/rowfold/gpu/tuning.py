"""Block shapes by rule. A rule that shapes a norm may look at one row, never at how many there are."""

from rowfold.formulas.statistics import Statistic
from rowfold.gpu.memory import Teams
from rowfold.planning.backend import Reduction
from rowfold.planning.views import ceil_div, power_of_two_above

THREADS = 128
NORM_ELEMENTS = 32
NORM_THREADS = 128
GATHER_LOADS = 4
GATHER_THREADS = 128
DENSE_LOADS = 2
ROW_ELEMENTS = 32
ROW_THREADS = 256
ROW_CHUNK = 1 << 15
COLUMN_THREADS = 256
COLUMN_LOADS = 8
COLUMN_CHUNK = 256
STREAM_THREADS = 1024
BAG_THREADS, BAG_SHARES, BAG_LOADS = 128, 2, 2
NARROW_SCAN = 7
SCAN_STATE = 64
SCAN_COLUMN_STATE = 128
SCAN_SEGMENT = 128
SCAN_THREADS = 256
SCAN_TEAM = 128
SCAN_RESIDENT = 768
SUMMED_ELEMENTS = 16
SUMMED_RESIDENT = 1024


def is_long_run(count: int, by_columns: bool) -> bool:
    return count > (512 if by_columns else 1 << 16)


def chunk_length(work: Reduction) -> int:
    if not work.by_columns:
        return ROW_CHUNK
    return (
        COLUMN_CHUNK if work.steady else max(COLUMN_CHUNK, ROW_CHUNK // work.shape[work.kept - 1])
    )


def _loads(run: int, elements: int) -> int:
    return max(1, min(elements // run, elements // 2))


def row_teams(runs: int, run: int) -> tuple[Teams, int]:
    loads = min(_loads(run, ROW_ELEMENTS), 4 if runs <= 32 else 8 if runs <= 256 else 16)
    members = min(power_of_two_above(ceil_div(runs, loads)), ROW_THREADS)
    return Teams(max(THREADS // members, 1), members, 1), loads


def most_columns(statistic: Statistic) -> int:
    """For one thread, which holds a state for each."""
    return 16 if len(statistic.identity) == 1 else 4


def column_teams(runs: int, count: int, run: int, steady: bool) -> tuple[Teams, int]:
    loads = min(power_of_two_above(count), COLUMN_LOADS if steady or run > 1 else 2 * COLUMN_LOADS)
    across = 32 if steady else min(power_of_two_above(runs), 32)
    members = min(power_of_two_above(ceil_div(count, loads)), COLUMN_THREADS // across)
    return Teams(members, COLUMN_THREADS // members, 0), loads


def summing_blocks(threads: int, processors: int) -> int:
    """Blocks that keep column sums take many rows each, and should all be resident at once."""
    return processors * max(SUMMED_RESIDENT // threads, 1)


def norm_teams(runs: int, run: int, sums_columns: bool) -> tuple[Teams, int]:
    most = _loads(run, SUMMED_ELEMENTS if sums_columns else NORM_ELEMENTS)
    members = max(
        power_of_two_above(ceil_div(runs, most)), min(power_of_two_above(runs) // 2, 8), 1
    )
    if members > 1024:
        return Teams(1, STREAM_THREADS, 1), max(most // 2, 1)
    return Teams(max(NORM_THREADS // members, 1), members, 1), ceil_div(runs, members)


def gather_block(runs: int, run: int, decodes: bool) -> tuple[int, int]:
    """Threads, and runs for each."""
    return GATHER_THREADS, GATHER_LOADS if decodes else DENSE_LOADS if run > 2 else 4 * DENSE_LOADS


def bag_block(ids_per_bag: float) -> tuple[int, int, int]:
    """Threads, runs for each, and ids in flight for each run."""
    return (BAG_THREADS, BAG_SHARES, BAG_LOADS) if ids_per_bag < 2 else (128, 1, 4)


def scan_teams(
    lines: int,
    length: int,
    columns: int,
    across: bool,
    run_bytes: int,
    state_bytes: int,
    processors: int,
) -> tuple[Teams, int, bool]:
    """Teams, steps for each thread, and whether a team walks its whole line.

    `columns` counts the neighbouring runs where lines are columns, and is 0 where they are rows.
    `across` says that runs lie across the axis, not along it.
    """
    most = SCAN_COLUMN_STATE if across else SCAN_STATE
    steps = min(
        power_of_two_above(length), max(power_of_two_above(most // state_bytes + 1) // 2, 4), 32
    )
    side = min(power_of_two_above(columns), max(SCAN_SEGMENT // run_bytes, 1), 32) if columns else 1
    needed = power_of_two_above(ceil_div(length, steps))
    # Walking needs no relay, but only fills the device if there are enough lines.
    enough = power_of_two_above(ceil_div(SCAN_RESIDENT * processors, lines))
    size = min(needed, SCAN_THREADS // side)
    walks = enough <= size or needed <= 4 * size
    if walks:
        size = min(size, max(enough, 1 if across else SCAN_TEAM))
    threads = max(size * side, THREADS)
    return (
        Teams(size, threads // size, 0) if columns else Teams(threads // size, size, 1),
        steps,
        walks,
    )
