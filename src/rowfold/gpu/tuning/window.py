"""How the periods of a moving window are shared among threads.

A lane holds a state for each of its steps, so registers bound the part that a group can take. Runs of
more periods read less twice, and make fewer blocks.
"""

from typing import NamedTuple

from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.planning.views import ceil_div, power_of_two_above, power_of_two_below
from rowfold.planning.work import WindowWork

# Of states in a lane. More spread the exchange between lanes over more elements, but leave room for
# fewer threads.
_HELD_WORDS = 48
_LEAST_SIDE = 16  # neighbouring columns, so that a row's piece is at least two sectors
_BLOCKS_PER_PROCESSOR = 24  # so many keep the last wave short
_RUN_PERIODS = (4, 16)  # the fewest and the most, unless little work is repeated


class WindowConfig(NamedTuple):
    groups: ThreadGroups  # one for each strand
    steps: int  # for each lane in one period
    columns: int  # for each thread


def _state_words(work: WindowWork) -> int:
    return sum(ceil_div(part.itemsize, 4) for part in work.accumulator.identity)


def _usual_steps(work: WindowWork) -> int:
    return min(max(power_of_two_below(_HELD_WORDS // _state_words(work)), 4), 16)


def short_steps(work: WindowWork) -> int:
    """For a window that one thread can cover, the results that it takes; otherwise 0."""
    steps = min(max(power_of_two_above(work.size - 1), 8), 2 * _usual_steps(work), 16)
    return steps if work.shape[-2] == 1 and work.size <= 2 * steps + 1 else 0


def _largest_group(work: WindowWork) -> tuple[int, int]:
    """Its lanes, and their steps. Past these it is slower than a second read."""
    steps, side = _usual_steps(work), min(power_of_two_above(work.shape[-2]), _LEAST_SIDE)
    if side > 1 and _state_words(work) == 1:
        return 4 * THREADS // side, 2 * steps
    return 2 * THREADS // side, steps


def longest_part(work: WindowWork) -> int:
    """Once a second read is needed, parts are small enough to be fast."""
    lanes, steps = _largest_group(work)
    return work.size if work.size <= lanes * steps else lanes // 2 * _usual_steps(work)


def config(work: WindowWork, vector_width: int) -> WindowConfig:
    steps, width = _usual_steps(work), work.shape[-2]
    if width == 1:  # a small group's piece of memory is short, so it takes more lanes
        steps = min(steps, 4 if work.part <= 4 * WARP else 8 if work.part <= 32 * WARP else 16)
    lanes = min(power_of_two_above(ceil_div(work.part, steps)), _largest_group(work)[0])
    own = ceil_div(work.part, lanes)
    if width == 1:
        grain = min(work.part & -work.part, vector_width)
        return WindowConfig(ThreadGroups.of_rows(lanes, THREADS), ceil_div(own, grain) * grain, 1)
    narrow = max(4 // work.outputs[0].dtype.itemsize, 1)
    columns = min(vector_width, max(power_of_two_below(steps // own), narrow))
    side = min(power_of_two_above(width), _LEAST_SIDE)
    return WindowConfig(ThreadGroups.of_columns(lanes, max(side, THREADS // lanes)), own, columns)


def registers(work: WindowWork, threads: int, held: int) -> int | None:
    """A limit that lets two of the largest blocks share a multiprocessor, where it spills nothing."""
    return 64 if threads == 4 * THREADS and held * _state_words(work) <= 16 else None


def prefetches(work: WindowWork, grain: int) -> bool:
    """Where much work separates one period's loads from the next one's."""
    return work.part > 8 and (_state_words(work) > 1 or grain == 1)


def run_periods(work: WindowWork, grain: int, blocks_per_run: float, processors: int) -> int:
    """Equal runs. Where little work is repeated, short ones win: they keep blocks close in memory."""
    (run, most), words = _RUN_PERIODS, _state_words(work)
    if work.part <= (4 * WARP if words == 1 else 8 if words <= 3 else 0):
        run = 2
    elif words > 1 or grain == 1:
        filling = work.periods * blocks_per_run / (_BLOCKS_PER_PROCESSOR * processors)
        run = min(max(int(filling), run), most)
    return ceil_div(work.periods, ceil_div(work.periods, run))
