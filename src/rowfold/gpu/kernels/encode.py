"""The encode kernel on a GPU, which quantizes.

Each thread takes a whole quantized block, so choosing scales and packing bits need no exchange. Values
that lie side by side are read in memory order and dealt out to the threads through shared memory, and
the finished bytes go back the same way. A search reads its values twice, the second time from cache.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.codegen.encode import encoded, narrowed
from rowfold.gpu.codegen.memory import PrefixMask
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.id_checks import alarm_of, raise_alarm
from rowfold.gpu.kernels.indexing import IndexSpace, index_space
from rowfold.gpu.kernels.launch import operands, submit
from rowfold.gpu.tuning import THREADS
from rowfold.numerics.blocks import Format
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div, power_of_two_above
from rowfold.planning.work import Encoding
from rowfold.scalars.values import Scalar, Value, select
from rowfold.support.dtypes import UINT16

_STORED_TOGETHER = 32  # of a thread's words; more fill sectors better, but take longer to compile


class EncodeParams(NamedTuple):
    format: Format
    values: Operand
    blocks: Operand  # in words of 32 bits, or of 16 if a block is no whole number of those
    space: IndexSpace  # of the blocks
    alarm: Any


def plan(job: Job, work: Encoding) -> None:
    format, values, blocks = work
    blocks = blocks.as_words(2 if format.block_bytes % 4 else 4)
    space = index_space(values.shape[:-1])
    params = EncodeParams(
        format=format,
        values=operands([values], -1, format.values)[0],
        blocks=operands([blocks], -1, _STORED_TOGETHER)[0],
        space=space,
        alarm=alarm_of(job),
    )
    job.indexed = True
    submit(job, encode, ceil_div(space.total.value, THREADS), THREADS, [values, blocks], params)


def encode(k: GpuEmitter, params: EncodeParams) -> None:
    number = k.block * k.threads + k.thread
    indices = params.space.indices(k, params.space.clamped(number))
    source, target = (Cursor.start([each]).at(indices) for each in (params.values, params.blocks))

    def read(start: Scalar, count: int) -> list[Value]:
        in_tiles = is_fixed(params.values.strides[-1], 1, -1)
        mask = PrefixMask(k.index(count), count) if in_tiles else None
        return [
            narrowed(x) for (x,) in source.moved(-1, start).read(k, -1, mask, vector_width=count)
        ]

    words, fault = encoded(k, params.format, read)
    if params.blocks.dtype == UINT16:
        words = [half.astype(UINT16) for word in words for half in (word, word >> 16)][:-1]
    for start in range(0, len(words), _STORED_TOGETHER):
        own = words[start : start + _STORED_TOGETHER]
        mask = PrefixMask(select(number < params.space.total, k.index(len(own)), 0), 1)
        own += own[-1:] * (power_of_two_above(len(own)) - len(own))
        target.moved(-1, start).write(k, -1, [[word] for word in own], mask)
    raise_alarm(k, params.alarm, fault != 0, fault)
