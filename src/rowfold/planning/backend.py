"""What a device offers the planner, and the descriptions of work that it is handed.

All views in one description have the same shape, with axes already ordered and merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from rowfold.formulas.blocks import Format
from rowfold.formulas.norms import Pass
from rowfold.formulas.statistics import Statistic
from rowfold.formulas.tracing import Bound, Function
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.job import Job
from rowfold.planning.views import Shape, View

OUT_OF_RANGE = 2  # what a job returns after a watched exception; bad indices give 1


class Ragged(NamedTuple):
    """The first reduced axis is a chunk of a longer one: it starts at `start` and stops at `end`."""

    start: Any
    end: Any

    def for_kernel(self, start: Operand) -> Ragged:
        return Ragged(start, Number(self.end))


class Reduction(NamedTuple):
    """outputs = finish(state, *operands). The first `kept` axes are kept."""

    statistic: Statistic
    finish: Bound
    inputs: Sequence[View]
    operands: Sequence[View]
    outputs: Sequence[View]
    kept: int
    by_columns: bool  # lanes run along the last kept axis, not the last reduced one
    steady: bool  # the order of combining must not depend on the kept axes
    ragged: Ragged | None = None

    @property
    def shape(self) -> Shape:
        return self.inputs[0].shape

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape[self.kept :])

    @property
    def result_axis(self) -> int | None:
        """The kept axis along which whole results lie in memory, unless it is the last."""
        steps = [abs(stride) for stride in self.outputs[0].strides[: self.kept - 1]]
        return steps.index(1) if 1 in steps and not self.ragged else None


class Normalization(NamedTuple):
    """Each row is measured and then mapped."""

    formulas: Pass
    eps: View
    inputs: Sequence[View]
    outputs: Sequence[View]
    factors: Sequence[View]  # where to keep each row's, if anywhere
    kept: int
    stack: Shape = ()  # slots that the first input takes in turn, along the first axis
    # In place of column sums: their terms, summed along the last axis.
    line_sums: Sequence[View] = ()


class Scanning(NamedTuple):
    """outputs = finish(state so far), along the last axis."""

    statistic: Statistic
    finish: Bound
    inputs: Sequence[View]
    outputs: Sequence[View]
    exclusive: bool
    by_columns: bool


class Decoding(NamedTuple):
    """The first inputs are the byte planes of a quantized table, each holding the fields named."""

    format: Format
    planes: tuple[tuple[str, ...], ...]

    def locate(self, field: str) -> tuple[int, int]:
        """The plane that holds a field, and the field's first byte in a block of that plane."""
        plane = next(n for n, names in enumerate(self.planes) if field in names)
        return plane, self.format.starts(self.planes[plane])[field]


class Lookup(NamedTuple):
    """An id moves each of the first inputs by its step."""

    ids: Any
    rows: Any
    steps: tuple[Any, ...]
    raw_floats: bool = False  # floats are being copied as integers


class Gathering(NamedTuple):
    """outputs = formula(*inputs) along the last axis, or the last two: blocks and their values."""

    formula: Function
    inputs: Sequence[View]
    outputs: Sequence[View]
    decoding: Decoding | None = None
    lookup: Lookup | None = None


class Bagging(NamedTuple):
    """outputs[n] = finish(state of bag n's rows, its length, *operands)."""

    statistic: Statistic
    finish: Bound
    table: Sequence[View]
    decoding: Decoding | None
    lookup: Lookup
    bags: Any
    pieces: Sequence[Sequence[View]]
    operands: Sequence[View]
    outputs: Sequence[View]


class Runtime:
    """Where an array library runs its own work, so that kernels can run there too."""

    stream: Callable[[int], int] | None = None  # of a GPU, unless it is the one Triton would take
    openmp: Sequence[int] = ()  # entry points; see `Pool.borrow`


class Backend(Protocol):
    longest_fused_row: int  # elements; longer rows are reduced, then mapped
    watches_range: bool  # see `Job.tries_unguarded`
    sums_part_lines: bool  # whether `normalize` takes line sums where a row has several lines
    longest_summed_row: int  # elements; longer rows get their column sums from a second pass

    def longest_fused_column(self, size: int) -> int:
        """As `longest_fused_row`, for elements of `size` bytes that lie far apart."""

    def groups_ids(self, count: int, rows: int) -> bool:
        """Whether `group_ids` is to order so many ids, or else the array library."""

    def group_ids(self, job: Job, ids: View, rows: int) -> tuple[View, View]:
        """The positions of `ids` in a stable order by id, and where each id's positions start."""

    def longest_lane_row(self, state_size: int, lead: View) -> int:
        """Rows up to this long are reduced with one row to a lane."""

    def is_long_run(self, count: int, by_columns: bool) -> bool: ...
    def chunk_length(self, reduction: Reduction) -> int:
        """How many of the reduced elements one task should take."""

    def folded_rows(self, reduction: Reduction) -> int:
        """How many rows of a column-wise reduction to treat as one wide row; 0 for none."""

    def realigns(self, reduction: Reduction) -> bool:
        """Whether the last axis is read much faster if it is the only one reduced."""

    def reduce(self, job: Job, work: Reduction) -> None: ...
    def normalize(self, job: Job, work: Normalization) -> list[View]:
        """Returns each column sum in parts: a first axis still to be summed, then a row's axes."""

    def scan(self, job: Job, work: Scanning) -> None: ...
    def combine_bags(self, job: Job, work: Bagging) -> None: ...
    def check_offsets(self, job: Job, bags: Any, count: int) -> None: ...
    def gather(self, job: Job, work: Gathering) -> None: ...
    def check_ids(self, job: Job, ids: View, rows: int) -> None: ...
    def synchronize(self) -> None: ...
    def link(self, job: Job, runtime: Runtime) -> Callable[[list[int]], int]:
        """A function that runs the job on a call's slots, and returns 0 or what went wrong."""
