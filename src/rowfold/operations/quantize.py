"""From floats to the bytes of a quantized format."""

from __future__ import annotations

from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.encoders import ENCODERS
from rowfold.numerics.formats import FORMATS
from rowfold.planning.job import Job
from rowfold.planning.views import View, outermost_first, regroup
from rowfold.planning.work import Encoding
from rowfold.support.dtypes import UINT8, is_real_float


def encodable_name(format: Any) -> str:
    name = getattr(format, "name", format)
    if not isinstance(name, str) or name.upper() not in ENCODERS:
        raise ValueError(
            f"format: got {name!r}, expected one that quantize writes: {', '.join(ENCODERS)}"
        )
    return name.upper()


class Quantize(Operation):
    """The bytes of each row of `x`, block after block."""

    roles: ClassVar = {"x": Role.DATA}
    options = ("format",)

    def axes(self, arguments: Arguments, rank: int) -> tuple[int, ...]:
        return (rank - 1,)

    def plan(self, job: Job, x: View, format: str) -> View:
        known = FORMATS[encodable_name(format)]
        if not is_real_float(x.dtype):
            raise TypeError(f"x: got dtype {x.dtype}, expected real floats")
        if not x.shape or x.shape[-1] % known.values:
            raise ValueError(
                f"x: got shape {x.shape}, expected rows of a whole number of {known.name} blocks "
                f"of {known.values} values"
            )
        result = job.new((*x.shape[:-1], x.shape[-1] // known.values * known.block_bytes), UINT8)
        if job.skips(result):
            return result
        rank = len(x.shape)
        views = x.split(rank - 1, known.values), result.split(rank - 1, known.block_bytes)
        starts = [view.removed(rank) for view in views]
        starts, (kept,) = regroup(starts, outermost_first(starts[0], range(rank)))
        values, blocks = (
            start.with_axes(kept, kept, view.shape[rank:], view.strides[rank:])
            for start, view in zip(starts, views, strict=True)
        )
        job.backend.encode(job, Encoding(known, values, blocks))
        return result


QUANTIZE = Quantize("quantize")
