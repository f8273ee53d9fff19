"""How teams read the rows and columns of a reduction."""

import math
from itertools import pairwise
from typing import NamedTuple

from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import LINE, THREADS, TINY_STEPS, TINY_TEAMS, WARP, is_small
from rowfold.planning.reduce import has_short_runs
from rowfold.planning.views import ceil_div, power_of_two_above, power_of_two_below
from rowfold.planning.work import Reduction

ROW_CHUNK = 1 << 15
_FEWEST_TURNED = 8
_RESIDENT = 100_000  # threads that are all on the device at once, whatever registers they need
_COLUMN_LOADS = 8
_LOAD_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class ReduceConfig(NamedTuple):
    teams: ThreadGroups
    loads: int  # that a thread has in flight for each row
    rows: int = 1  # that a team takes
    bulk_loads: int = 0  # the same as `loads`, in earlier rounds that need no masks
    sure: int | None = None  # if one round reads all: how many of its loads need no mask
    tile: int = 0  # if not 0, so many loads are reduced at a time, whatever the rounds


TINY = ReduceConfig(TINY_TEAMS, TINY_STEPS)


def _is_small(work: Reduction) -> bool:
    return is_small(work.inputs[0])


def _state_size(work: Reduction) -> int:
    return work.accumulator.tuning_size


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


def gains_from_realigning(work: Reduction, access: int) -> bool:
    """For rows that allow loads of only `access` bytes."""
    size = work.inputs[0].dtype.itemsize
    return size < 4 and access < 8 and work.shape[-1] >= 4 * (WIDEST_ACCESS // size) ** 2


def turns(work: Reduction, axis: int) -> bool:
    """Whether results are so many that writing them across memory would take most of the time."""
    return work.count <= 64 and work.shape[axis] >= _FEWEST_TURNED and not _is_small(work)


def turned_rows(work: Reduction, axis: int, elements: int) -> int:
    """For a team that holds so many `elements` of each. Their results are written together."""
    fitting = 768 // (elements * max(work.inputs[0].dtype.itemsize, 4) * len(work.inputs))
    return max(power_of_two_below(min(fitting, work.shape[axis] // 2, 32)), _FEWEST_TURNED)


def column_run(work: Reduction, run: int) -> int:
    """Columns for one thread, which holds a state and the operands' values for each."""
    held = _state_size(work) + sum(view.kind == "memory" for view in work.inputs[2:])
    return min(run, 16 if held == 1 else 8 if held == 2 else 4)


def _most_members(work: Reduction, run: int) -> int:
    width = work.shape[work.kept - 1] // run
    if not work.accumulator.commutative and width >= WARP:
        return 1  # members would have to merge their states in every round
    covered = (32 if _is_small(work) else LINE) // (run * work.inputs[0].dtype.itemsize)
    across = min(power_of_two_above(width), max(covered, 1), WARP)
    return (2 * THREADS if _is_small(work) else THREADS) // across


def column_chunk(work: Reduction, run: int) -> int:
    if work.batch_invariant:
        return 256
    members, runs = _most_members(work, run), math.prod(work.shape[: work.kept]) // run
    one_round = members * _COLUMN_LOADS
    if _is_small(work) and work.count < 8 * one_round:  # not worth a second launch
        return 8 * one_round
    threads = _RESIDENT * (1 if work.accumulator.commutative else 3)
    return max(2 * one_round, work.count * runs * min(members, max(THREADS // runs, 4)) // threads)


def down_columns(work: Reduction, run: int) -> ReduceConfig:
    run_bytes, runs = run * work.inputs[0].dtype.itemsize, math.prod(work.shape[: work.kept]) // run
    loads = _COLUMN_LOADS * (1 if work.batch_invariant or run > 1 else 2)
    members = power_of_two_above(ceil_div(work.count, loads))
    if work.batch_invariant:
        members = min(members, 4)
    else:
        if _is_small(work):  # few choices, for few kernels
            members = 1 if members == 1 else 16 if members <= 16 else 2 * THREADS
        filling = power_of_two_below(_RESIDENT * (14 if run_bytes < 4 else 7) // (4 * runs))
        if _is_small(work) and _state_size(work) > 2:  # merging would take longer than reading
            filling = ceil_div(filling, 4)
        narrow = min(THREADS // power_of_two_above(work.shape[work.kept - 1] // run), 8)
        members = min(members, _most_members(work, run), max(filling, narrow))
    if loads < work.count // members < 4 * loads and not _is_small(work):
        loads = _COLUMN_LOADS  # or the last round would be mostly idle
    teams = ThreadGroups(members, max(THREADS // members, 1), 0)
    if _is_small(work) and runs <= _RESIDENT and not work.batch_invariant:
        return ReduceConfig(teams, loads)
    walk = _in_rounds(work, teams, work.count, run_bytes, loads, loads)
    most_rows = 32 // (run * _state_size(work)) if members == 1 and not _is_small(work) else 1
    return walk._replace(rows=min(walk.rows, power_of_two_below(most_rows)))


def along_rows(work: Reduction, run: int, realigned: bool) -> ReduceConfig:
    """About 64 bytes in flight for each thread. Merging rich states is dear, so each takes more."""
    runs, run_bytes = work.count // run, run * work.inputs[0].dtype.itemsize
    loads = tile = min(64 // run_bytes, 32)
    rich = _state_size(work) > 1
    if not work.accumulator.commutative:  # members merge their states in every round
        loads = min(128 // run_bytes, 32 // run)
    elif runs <= 128:
        loads = 8 if run_bytes == 16 and rich else 12 if run_bytes == 4 else min(loads, 16)
    cheap = work.accumulator.commutative and _state_size(work) <= 2
    most = 2 * THREADS if cheap and runs * run_bytes >= 1 << 17 else THREADS
    members = min(power_of_two_above(ceil_div(runs, loads)), most)
    if rich:
        members = min(members, _members_worth_merging(work, run, loads))
    elif runs * run_bytes >= LINE:  # or each load would touch too many lines
        members = max(members, 32 // run_bytes, 4)
    if realigned:
        members = max(members, run)  # one for each element of an edge
    elif _lies_in_short_pieces(work):
        members = 1
    alone = max(loads, min(16, 64 // run)) if rich else loads
    walk = _in_rounds(work, ThreadGroups.of_rows(members, THREADS), runs, run_bytes, loads, alone)
    if work.batch_invariant and walk.sure is None:
        return ReduceConfig(walk.teams, loads=tile, bulk_loads=tile, tile=tile)
    if work.batch_invariant:
        return walk._replace(tile=tile)
    return walk._replace(sure=0) if realigned and walk.sure else walk


def _members_worth_merging(work: Reduction, run: int, loads: int) -> int:
    """Of rich states. The less arithmetic a row's bytes leave time for, the fewer."""
    runs, size, richest = work.count // run, work.inputs[0].dtype.itemsize, _state_size(work) > 2
    if runs > 128:
        return max(power_of_two_above(ceil_div(runs, loads * (8 if richest or size < 4 else 4))), 8)
    if run * size < WIDEST_ACCESS:
        fewest = 4 if richest and run > 1 else 8
    else:
        fewest = 4 if size >= 4 else 2 if richest else 4 if work.batch_invariant else 16
    return max(power_of_two_above(ceil_div(runs, loads * (8 if richest else 4))), fewest)


def by_elements(walk: ReduceConfig, run: int) -> ReduceConfig:
    """For all runs and lengths. A round is one tile of the batch_invariant `walk`, so the bits are its."""
    return ReduceConfig(walk.teams, walk.tile * run)


def _lies_in_short_pieces(work: Reduction) -> bool:
    """Neighbouring rows then lie closer together than a row's own pieces."""
    enough = work.count <= 128 or math.prod(work.shape[: work.kept]) >= _RESIDENT
    short = work.shape[-1] <= 8 and has_short_runs(work.inputs[0], work.kept)
    return short and enough and not work.batch_invariant


def _in_rounds(
    work: Reduction, teams: ThreadGroups, runs: int, run_bytes: int, loads: int, alone: int
) -> ReduceConfig:
    """A round has up to `loads` loads, or `alone` if it is the only one.

    Masks cost instructions, but each way of saving them is one more kernel to compile.
    """
    share, whole = ceil_div(runs, teams.size), power_of_two_below(loads)
    if _is_small(work) and not work.batch_invariant:
        return ReduceConfig(teams, min(power_of_two_above(share), whole))
    if not work.accumulator.commutative:
        return ReduceConfig(
            teams, min(power_of_two_above(share), whole), 1, whole * (share > whole)
        )
    if share > alone:
        # Where a chunk's unmasked rounds end depends on its neighbours, so must not show in the bits.
        last = whole if work.batch_invariant and work.chunk_tail else max(whole // 2, min(whole, 4))
        return ReduceConfig(teams, last, 1, whole)
    fewer, loads = next(pair for pair in pairwise(_LOAD_COUNTS) if pair[1] >= share)
    rows = power_of_two_below(min(64 // (loads * run_bytes), 32 // loads, 8))
    return ReduceConfig(teams, loads, rows, 0, 0 if work.chunk_tail else fewer)


def registers(work: Reduction, run: int) -> int | None:
    """Left alone, the compiler gives long column walks too few to keep loads in flight, or too many."""
    held = run * sum(part.itemsize for part in work.accumulator.identity)
    long = run > 1 and (work.count > 256 or work.chunk_tail) and not _is_small(work)
    return 80 if long and len(work.inputs) == 1 and held <= 80 else None
