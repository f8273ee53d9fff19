"""Shapes for the dot kernel. Times are those of a 4-bit table of 14,336 x 4,096 on an H200."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rowfold.gpu.codegen import tensor_cores
from rowfold.gpu.codegen.thread_groups import ThreadGroups
from rowfold.gpu.tuning import THREADS, WARP
from rowfold.numerics.blocks import Format, index_tables
from rowfold.numerics.factors import factored, ranges_of
from rowfold.planning.dots import DotLimits
from rowfold.planning.views import ceil_div
from rowfold.planning.work import Dots
from rowfold.support.dtypes import FLOAT32, is_narrow_float

# Eight vectors take 42 us, and panels 75. Smaller panels would leave the matrix product idle tiles.
LIMITS = DotLimits(
    quantized_vectors=8, dense_vectors=2, panel_bytes=1 << 27, multiplies_halves=True
)
_VECTORS = 4  # that share one decoding; each takes about 30 registers
_ROWS = 4  # that share the loads of the vectors; 2 take 20% longer for four vectors
_CODES = 16  # that lie side by side for a thread; with 8, decoding their scales costs 30% more time
_BUSY_THREADS = 1024  # for each processor, with one vector
_LANES = (4, 8, 16, 32, 64, 128, 256)
_IDLE_SHARE = 1 / 8  # of the lanes' turns, which a short last round may waste
_MOST_ROUNDS = 64  # more would let rounding errors pile up in a lane
_BUSY_TENSOR_THREADS = 768  # more do not fit at once, and each spends long adding up its lanes
_MOST_TENSOR_LANES = 64  # a larger block would leave a thread fewer than 128 registers
_LARGEST_CODE = 256  # up to which bfloat16 holds every integer
_LARGEST_CHEAP_CODE = 31  # wider ones, and a codebook's, cost more to pair up than one vector gains


class DotConfig(NamedTuple):
    groups: ThreadGroups
    rows: int  # for each thread group
    vectors: int
    vector_width: int  # neighbouring values that a thread takes
    gaps: tuple[int, ...]  # from its first such vector in a round to each of them
    on_tensor_cores: bool

    @property
    def share(self) -> int:
        """The values of a row that a thread takes in each round."""
        return self.vector_width * len(self.gaps)


@cache
def _share(format: Format) -> tuple[int, tuple[int, ...]]:
    """Two vectors of codes, which come from the same bytes of the largest field if any two do."""
    tables, largest = index_tables(format), max(format.fields, key=format.fields.__getitem__)
    node = next(n for n in format.formula.nodes if n.op == "bits" and n.detail.field == largest)
    byte = tables[node.args[0]] // 8
    sharing = np.flatnonzero(byte == byte[0])
    gap = int(sharing[1]) if len(sharing) > 1 and sharing[1] > 1 else _CODES
    return min(_CODES, gap), (0, gap)


def _lanes(shares: int, groups: int, vectors: int, busy_threads: int) -> int:
    """Longer walks along a row spread the cost of adding up the lanes, but leave fewer threads."""

    def fits(lanes: int) -> bool:
        return shares >= (1 - _IDLE_SHARE) * ceil_div(shares, lanes) * lanes

    def is_enough(lanes: int) -> bool:
        """Several vectors give a thread more to do. Less than a warp must have threads to spare."""
        work = lanes * groups * (vectors if lanes >= WARP else 1)
        is_busy = lanes >= WARP // 2 and work >= busy_threads
        return is_busy and shares <= _MOST_ROUNDS * lanes

    choices = [*filter(fits, _LANES)] or _LANES[:1]
    return next(filter(is_enough, choices), choices[-1])


def _suits_tensor_cores(work: Dots, target: Any) -> bool:
    if work.decoding is None or target.backend != "cuda" or target.arch < 80:
        return False
    *_, vectors, rows, _ = work.table.shape
    format, x = factored(work.decoding.format), work.vectors
    largest = max(map(abs, ranges_of(format)[format.code]))
    is_narrow = is_narrow_float(x.dtype) and x.dtype.itemsize == 2 and work.dtype == FLOAT32
    gains = vectors > 1 or (largest <= _LARGEST_CHEAP_CODE and not format.codebooks)
    fills_them = gains and rows >= tensor_cores.QUADS
    return largest <= _LARGEST_CODE and is_narrow and x.strides[-1] == 1 and fills_them


def config(work: Dots, vector_width: int, driver: Any) -> DotConfig:
    """`vector_width` is that of a dense table."""
    *_, vectors, rows, width = work.table.shape
    vector_width, gaps = _share(work.decoding.format) if work.decoding else (vector_width, (0,))
    on_tensor_cores = _suits_tensor_cores(work, driver.target)
    rows = tensor_cores.ROWS if on_tensor_cores else _ROWS if rows > 1 else 1
    vectors = ceil_div(vectors, ceil_div(vectors, _VECTORS))
    shares, count = width // (vector_width * len(gaps)), work.table.size // (width * rows * vectors)
    if on_tensor_cores:
        lanes = _lanes(shares, count, 1, _BUSY_TENSOR_THREADS * driver.processors)
        groups = ThreadGroups(tensor_cores.QUADS, min(lanes, _MOST_TENSOR_LANES), axis=1)
    else:
        lanes = _lanes(shares, count, vectors, _BUSY_THREADS * driver.processors)
        groups = ThreadGroups.of_rows(lanes, THREADS)
    return DotConfig(groups, rows, vectors, vector_width, gaps, on_tensor_cores)
