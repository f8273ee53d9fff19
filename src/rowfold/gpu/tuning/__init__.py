"""Block shapes by rule, set by measurement on an H200.

A rule that shapes a norm may look at one row, never at how many there are. Blocks start at about
one every 0.6 ns, so each must move a few kilobytes.
"""

from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.planning.views import View

WARP = 32
THREADS = 128
LINE = 128  # bytes that neighbouring threads should cover together
STRETCH = 16  # runs that neighbouring threads should take side by side
TINY_TEAMS, TINY_STEPS = ThreadGroups.of_rows(WARP, THREADS), 8
FEW_ELEMENTS = 1 << 19  # so few take no longer than a launch, even with many idle loads
_MOST_PAIRS = 1 << 28
_SMALL_BYTES = 1 << 23


def is_tiny(lines: int, length: int) -> bool:
    """One kernel serves such jobs at all lengths and alignments."""
    return lines <= 4096 and length <= 2048 and lines * length <= FEW_ELEMENTS


def is_small(lead: View) -> bool:
    """Latency then counts for more than bandwidth."""
    return lead.size * lead.dtype.itemsize < _SMALL_BYTES


def elementwise_loads(run: int, decodes: bool, reuses: bool) -> int:
    """The most runs for one thread."""
    return 8 if run <= 2 else 4 if decodes or reuses else 2


def bag_loads(ids_per_bag: float, run: int) -> tuple[int, int, int]:
    """The most runs for one thread, ids in flight for each, and the fewest threads for a row."""
    wide = 1 if run > 2 else 4
    if ids_per_bag < 2:
        return 2 * wide, 1, 4 if run == 1 else STRETCH
    return wide, 4, STRETCH


def groups_ids(count: int, rows: int) -> bool:
    """Whether comparing all pairs beats a library's sort. A traced size would have to be fixed."""
    return type(count) is type(rows) is int and max(count, WARP) * (count + rows) <= _MOST_PAIRS
