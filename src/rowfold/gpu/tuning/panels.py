"""Tiles and lags for the stages that share one launch, set by measurement on an H100 and an H200.

About 16 MB of input stay in the L2 cache between two reads. That must cover a panel, the tiles of all
resident blocks, and what is read while a panel's states are merged. So tiles are small, although
each has a fixed cost. Shapes hardly depend on lengths, so that few kernels serve all.
"""

from collections.abc import Sequence

from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import CACHE_LINE, THREADS, WARP
from rowfold.gpu.tuning.reduce import ReduceConfig
from rowfold.numerics.accumulators import Merged
from rowfold.planning.panels import PanelLimits
from rowfold.planning.views import View, power_of_two_above, power_of_two_below
from rowfold.planning.work import Elementwise, ReduceWork

LIMITS = PanelLimits(
    least_bytes=1 << 16,
    longest_row=6 << 20,  # at 10 MB, separate launches are as fast
    strip_bytes=1 << 20,
    least_width=CACHE_LINE,
    least_length=256,
)
SLACK_BYTES = 8 << 20  # read while a panel is merged; with 5 MB blocks wait, with 12 MB they miss
CACHED_BYTES = 1 << 24  # larger panels get no cache hints
COLUMN_BYTES = 4  # side by side in one thread; more leave more states to merge among the lanes
_TILE_BYTES = 1 << 14
_THREAD_BYTES, _MOST_LOADS = _TILE_BYTES // THREADS, 16
_LARGE_BYTES = 1 << 21  # of a panel, whose merge would take long with the usual number of states
_LONG_COLUMN = 1 << 15  # elements; a longer one leaves the cache, so small tiles gain nothing
_SCRATCH_SHARE = 25  # the states of columns take at most one part in this many of the input
_MOST_MERGED = 1 << 14  # states for one group


def _is_large(work: ReduceWork) -> bool:
    return work.inputs[0].size * work.inputs[0].dtype.itemsize > _LARGE_BYTES


def _streams(views: Sequence[View], axis: int) -> int:
    """How many arrays move along `axis`."""
    return max(sum(view.kind == "memory" and view.strides[axis] != 0 for view in views), 1)


def _loads(lead: View, vector_width: int, share: int) -> int:
    """In flight for each array, with one part in `share` of a thread's bytes."""
    loads = min(_THREAD_BYTES // (vector_width * lead.dtype.itemsize), _MOST_LOADS)
    return max(power_of_two_below(loads // share), 2)


def tile_length(work: ReduceWork) -> int:
    """Elements for one thread group."""
    lead = work.inputs[0]
    if isinstance(work.accumulator, Merged):
        return _MOST_MERGED
    if not work.by_columns:  # a warp that has a chunk to itself needs no shared memory
        return _TILE_BYTES // lead.dtype.itemsize // (1 if _is_large(work) else THREADS // WARP)
    vector_width = work.shape[-1] if lead.strides[-1] == 1 else 1
    rows = 256 if lead.dtype.itemsize < 4 else 128
    if work.count > _LONG_COLUMN * vector_width:
        rows = 512
    state_bytes = sum(part.itemsize for part in work.accumulator.identity)
    least = power_of_two_above(_SCRATCH_SHARE * state_bytes // lead.dtype.itemsize)
    return max(rows * vector_width, least)


def tile_config(work: ReduceWork, vector_width: int) -> ReduceConfig:
    lead = work.inputs[0]
    if isinstance(work.accumulator, Merged):
        if work.by_columns:
            return ReduceConfig(groups=ThreadGroups.of_columns(8, THREADS // 8), loads=4)
        return ReduceConfig(groups=ThreadGroups.of_rows(THREADS), loads=2)
    if work.by_columns:
        across = min(CACHE_LINE // (vector_width * lead.dtype.itemsize), WARP)
        groups = ThreadGroups.of_columns(THREADS // across, across)
    else:
        whole = work.count * lead.dtype.itemsize > _TILE_BYTES * WARP // THREADS
        groups = ThreadGroups.of_rows(THREADS if whole else WARP, THREADS)
    loads = _loads(lead, vector_width, _streams(work.inputs, work.kept))
    return ReduceConfig(
        groups=groups, loads=loads // 2, bulk_loads=loads, tile=max(32 // vector_width, 1)
    )


def map_loads(work: Elementwise, vector_width: int, axis: int) -> int:
    """For a thread whose vectors lie along `axis`."""
    widest = max((*work.inputs, *work.outputs), key=lambda view: _bytes_along(view, axis))
    return _loads(widest, vector_width, (_streams(work.inputs, axis) + 1) // 2)


def _bytes_along(view: View, axis: int) -> int:
    return view.dtype.itemsize if view.kind == "memory" and view.strides[axis] else 0


def registers(views: Sequence[View], vector_width: int, axis: int, state_size: int = 0) -> int:
    """For a stage that reads `views` along `axis`. Left alone, ptxas takes few and splits up loads.

    Narrow data is bound by instructions, and needs 7 blocks on a multiprocessor to hide latencies.
    """
    itemsize = max(_bytes_along(view, axis) for view in views)
    if itemsize > 4 or state_size > 10 or _streams(views, axis) > 4:
        return 168
    if state_size > 5:
        return 96
    wide = vector_width * itemsize == WIDEST_ACCESS
    return 96 if wide and (itemsize == 4 or _streams(views, axis) % 2 == 0) else 72
