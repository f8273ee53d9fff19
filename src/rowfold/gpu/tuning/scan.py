"""How a scan is cut into tiles. Walking needs no lookback, but needs enough lines to fill the device."""

from typing import NamedTuple

from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import LINE, THREADS, TINY_STEPS, TINY_TEAMS, WARP, is_small
from rowfold.planning.views import View, ceil_div, power_of_two_above, power_of_two_below

NARROW = 7  # columns; up to this many are read along the scanned axis


class ScanConfig(NamedTuple):
    teams: ThreadGroups
    steps: int  # along the axis, for each thread
    walks: bool  # a team takes its whole line


class Lines(NamedTuple):
    count: int  # type: ignore[assignment]
    length: int
    size: int  # of an element
    state_bytes: int
    words: int  # that are loaded for each step
    processors: int

    def enough_members(self, run: int = 1) -> int:
        return power_of_two_above(ceil_div(512 * self.processors * run, self.count))

    def steps_within(self, held_bytes: int, most: int) -> int:
        fitting = max(power_of_two_below(held_bytes // self.state_bytes), 4)
        return min(power_of_two_above(self.length), fitting, most)

    def team_size(self, steps: int, most: int, enough: int, fewest: int = 8) -> int:
        members = min(power_of_two_above(ceil_div(self.length, steps)), most)
        while members > max(enough, fewest) and -self.length % (members * steps) > self.length // 4:
            members //= 2  # more rounds, but fewer idle threads in the last
        return members


TINY = ScanConfig(TINY_TEAMS, TINY_STEPS, True)


def along_rows(lines: Lines) -> ScanConfig:
    enough, steps = lines.enough_members(), lines.steps_within(128, 32)
    if enough > 2 * WARP and lines.length > 4 * THREADS * steps:
        return ScanConfig(ThreadGroups.of_rows(THREADS), 2 * steps, False)
    most, steps = min(2 * THREADS, max(enough, WARP)), min(steps, 16)
    if lines.size <= 2 and enough <= 2 * WARP and lines.length >= 2048:  # more bytes in flight
        in_wide_loads = lines.length % 8 == 0 and lines.state_bytes == 4
        most, steps = (THREADS, steps) if in_wide_loads else (WARP, 2 * steps)
    fewest = 16 if lines.size == 4 and lines.length % 4 else 8  # ragged stretches must be long
    if lines.size == lines.state_bytes == 4 and steps == 16:  # so light a state is cheap to share
        most, steps, fewest, enough = min(2 * most, 2 * THREADS), 8, 2 * fewest, 2 * enough
    return ScanConfig(
        ThreadGroups.of_rows(lines.team_size(steps, most, enough, fewest), THREADS), steps, True
    )


def bundled_rows(lead: View, size: int) -> int:
    """How many short rows a thread takes, so that its accesses are wide; 0 to leave them to teams."""
    *_, rows, length = lead.shape
    if is_small(lead) or rows < 8 * THREADS or length * size % WIDEST_ACCESS == 0:
        return 0
    fitting = 64 // (size * length) if size > 2 else max(32 // length, min(64 // length, 4))
    return power_of_two_below(fitting) if fitting > 1 else 0


def down_few_columns(lines: Lines, width: int) -> ScanConfig:
    """For columns that are too few to read across, and that do not lie together."""
    side, steps = power_of_two_above(width), lines.steps_within(128, 32)
    most, enough = 2 * THREADS // side, lines.enough_members()
    walks = enough <= 2 * WARP // side or lines.length <= 2 * most * steps
    if walks:
        steps = min(steps, 16)
        most = lines.team_size(steps, min(most, max(enough, WARP // side)), enough)
    return ScanConfig(ThreadGroups(most, max(side, THREADS // most), 0), steps, walks)


def column_run(lines: Lines, run: int, parts: int) -> int:
    """Columns for one thread. A team's and the lookback's costs grow with the states that it holds."""
    run = min(run, 4 if lines.state_bytes <= 8 else 2 if lines.state_bytes <= 16 else 1)
    if parts == 1 and (lines.size > 2 or down_columns(lines, LINE * run, run).walks):
        return run
    return 1 if parts > 1 and (lines.size > 2 or lines.enough_members() <= 4) else min(run, 2)


def down_columns(lines: Lines, width: int, run: int) -> ScanConfig:
    run_bytes, held = run * lines.size, lines._replace(state_bytes=run * lines.state_bytes)
    side = min(power_of_two_above(width // run), max(LINE // run_bytes, 1), WARP)
    scalar, enough, heavy = run_bytes <= 4, lines.enough_members(run), lines.state_bytes > 4
    most = THREADS // side * (2 if scalar else 1) * (2 if heavy else 1)
    steps = held.steps_within(256, 16)
    if enough > (min(most, 4) if heavy else most) and lines.length > 2 * most * steps:
        if run > 2:
            return ScanConfig(ThreadGroups(most, side, 0), steps, False)
        side = min(side, WARP if run_bytes == held.state_bytes == 4 else 16)
        steps = 32 if held.state_bytes <= 16 and lines.words < 4 else 16
        return ScanConfig(ThreadGroups(2 * THREADS // side, side, 0), steps, False)
    steps = held.steps_within(128, 16)
    members = lines.team_size(steps, min(most, max(enough, 1 + (run_bytes == 4))), enough)
    # Unaligned rows are best written in wide strips, which have few ragged edges.
    threads = max(members * side, THREADS) if not scalar else 256 if members == 1 else 512
    return ScanConfig(ThreadGroups(members, threads // members, 0), steps, True)
