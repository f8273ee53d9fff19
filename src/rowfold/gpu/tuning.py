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


def norm_teams(runs: int, run: int, arrays: int) -> tuple[Teams, int]:
    most = _loads(run, NORM_ELEMENTS)
    members = max(
        power_of_two_above(ceil_div(runs, most)), min(power_of_two_above(runs) // 2, 8), 1
    )
    if members > 1024:
        return Teams(1, STREAM_THREADS, 1), max(most // 2, 1)
    return Teams(max(NORM_THREADS // members, 1), members, 1), ceil_div(runs, members)


def gather_block(runs: int, run: int, decodes: bool) -> tuple[int, int]:
    """Threads, and runs for each."""
    return GATHER_THREADS, GATHER_LOADS if decodes else DENSE_LOADS if run > 2 else 4 * DENSE_LOADS
