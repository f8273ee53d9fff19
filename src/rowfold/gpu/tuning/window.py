"""How the periods of a moving window are shared among threads.

A lane holds a state for each of its steps, so registers bound the part that a group can take. Runs of
more periods read less twice, and make fewer blocks.
"""

from typing import NamedTuple

from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.planning.views import ceil_div, power_of_two_above, power_of_two_below
from rowfold.planning.work import WindowWork

_MOST_THREADS = 512  # each can then have 128 registers
_HELD_WORDS = 48  # of states in a lane, with room for its elements beside them
_LEAST_SIDE = 16  # neighbouring columns, so that a row's piece is at least two sectors
_BLOCKS_PER_PROCESSOR = 24  # so many keep the last wave short
_RUN_PERIODS = (4, 32)


class WindowConfig(NamedTuple):
    groups: ThreadGroups  # one for each strand
    steps: int  # for each lane in one period
    columns: int  # for each thread


def _state_words(work: WindowWork) -> int:
    return sum(ceil_div(part.itemsize, 4) for part in work.accumulator.identity)


def _usual_steps(work: WindowWork) -> int:
    return min(max(power_of_two_below(_HELD_WORDS // _state_words(work)), 2), 16)


def short_steps(work: WindowWork) -> int:
    """For a window that one thread can cover, the results that it takes; otherwise 0."""
    steps = min(max(power_of_two_above(work.size - 1), 8), _usual_steps(work))
    return steps if work.shape[-2] == 1 and work.size <= 2 * steps + 1 else 0


def _most_lanes(work: WindowWork) -> int:
    return _MOST_THREADS // min(power_of_two_above(work.shape[-2]), _LEAST_SIDE)


def longest_part(work: WindowWork) -> int:
    """Large blocks are slow, but not as slow as a second read. Once that is needed, parts are small."""
    steps, lanes = _usual_steps(work), _most_lanes(work)
    most_steps = 2 * steps if _state_words(work) == 1 else steps
    return work.size if work.size <= lanes * most_steps else lanes // 4 * steps


def config(work: WindowWork, vector_width: int) -> WindowConfig:
    steps, width = _usual_steps(work), work.shape[-2]
    lanes = min(power_of_two_above(ceil_div(work.part, steps)), _most_lanes(work))
    own = ceil_div(work.part, lanes)
    if width == 1:
        grain = min(work.part & -work.part, vector_width)
        return WindowConfig(ThreadGroups.of_rows(lanes, THREADS), ceil_div(own, grain) * grain, 1)
    narrow = max(4 // work.outputs[0].dtype.itemsize, 1)
    columns = min(vector_width, max(power_of_two_below(steps // own), narrow))
    side = min(power_of_two_above(width // columns), WARP, _MOST_THREADS // lanes)
    return WindowConfig(ThreadGroups.of_columns(lanes, max(side, THREADS // lanes)), own, columns)


def run_periods(periods: int, blocks_per_run: float, processors: int) -> int:
    """Equal runs, as long as still fill the device."""
    runs = _BLOCKS_PER_PROCESSOR * processors / blocks_per_run
    run = min(max(int(periods / runs), _RUN_PERIODS[0]), _RUN_PERIODS[1])
    return ceil_div(periods, ceil_div(periods, run))
