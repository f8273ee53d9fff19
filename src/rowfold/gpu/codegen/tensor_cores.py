"""NVIDIA's matrix instruction as a multiplier of each thread's own 16-bit values.

`mma.m16n8k16` takes four values of two rows from each thread, adds up over the four threads of a quad,
and gives each of them two of its eight columns. Here column 2t + v holds vector v at the values of the
quad's thread t, and zeros elsewhere. So nothing is added across threads, and each gets its own two rows
times two vectors: sixteen multiply-adds in one instruction, to which it can apply its own scales.
Codes are small integers, so the products are exact, and they are added in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rowfold.gpu.codegen.codes import CodeDecoder
from rowfold.gpu.codegen.emitter import names
from rowfold.gpu.codegen.memory import MemoryEmitter
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.numerics.accumulators import State
from rowfold.numerics.factors import runs_of
from rowfold.scalars.values import Value
from rowfold.support.dtypes import FLOAT32, UINT16, UINT32, DType, float_info, is_bfloat16

QUAD, QUADS = 4, 8  # threads, and quads in a warp
ROWS = VECTORS = 2  # that a thread multiplies in one instruction


def _suffix(dtype: DType) -> str:
    return "bf16" if is_bfloat16(dtype) else "f16"


def twice(k: MemoryEmitter, number: float, dtype: DType) -> Value:
    """A word with `number` in both halves."""
    return k.constant(int(np.array(number, dtype).view(UINT16)) * 0x10001, UINT32)


def quad_and_lane(k: GpuEmitter) -> tuple[Value, Value]:
    """A thread group is the same quad of every warp."""
    return k.thread // QUAD % QUADS, k.thread // (QUAD * QUADS) * QUAD + k.thread % QUAD


def vector_held(k: GpuEmitter) -> tuple[Value, Value]:
    """Which of two vectors this thread loads, and whether it does or supplies zeros."""
    quad = quad_and_lane(k)[0]
    return quad % VECTORS, quad // VECTORS == k.thread % QUAD


def products(
    k: GpuEmitter, dtype: DType, rows: Sequence[Sequence[Value]], vectors: Sequence[Value]
) -> State:
    """Each of two rows times each of two vectors. All are given as words that hold two values."""
    kind = _suffix(dtype)
    code = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
    sums: State = (k.constant(0, FLOAT32),) * 4
    for n in range(0, len(vectors), 2):
        words = (*(row[n + half] for half in (0, 1) for row in rows), *vectors[n : n + 2], *sums)
        # Not declared pure, so that it stays where the whole warp reaches it.
        call = (
            f"'{code}', '{constraints}', [{names(map(k.splat, words))}], (tl.float32,) * 4, False"
        )
        sums = k.let_many([FLOAT32] * 4, f"tl.inline_asm_elementwise({call}, 1)")
    return sums


class PairDecoder(CodeDecoder):
    def pairs(self, dtype: DType) -> list[Value]:
        """The codes as 16-bit floats, two to a word."""
        code = self._formula.outputs[0]
        return [self._pair(code, element, dtype) for element in range(0, len(self._offsets), 2)]

    def _pair(self, number: int, element: int, dtype: DType) -> Value:
        k, nodes, kind = self._k, self._formula.nodes, _suffix(dtype)
        node = nodes[number]
        base = 2 ** float_info(dtype).nmant  # from here on the significand counts ones
        found = self._as_bytes(node.args[0], element) if node.op == "cast" else None
        if found and found[1] < base:
            word, _, offset = found
            picks = f"0x5{element % 4 + 1}5{element % 4}"
            biased = k.instruction(
                f"prmt.b32 $0, $1, $2, {picks};", UINT32, word, twice(k, base, dtype)
            )
            terms = biased, twice(k, 1, dtype), twice(k, -base - offset, dtype)
            return k.instruction(f"fma.rn.{kind}x2 $0, $1, $2, $3;", UINT32, *terms)
        is_sign = node.op == "where" and nodes[node.args[1]][::2] == ("neg", node.args[2:])
        if is_sign and (flags := self._flags(node.args[0], element)) is not None:
            # As a factor, it copies this element's flag to bit 15 and the next one's to bit 31.
            signs = flags * (0x40008000 >> element % 8) & 0x80008000
            return self._pair(node.args[2], element, dtype) ^ signs
        low, high = (self._value(number, element + n).view(UINT32) for n in (0, 1))
        if is_bfloat16(dtype):
            return low >> 16 | high & 0xFFFF0000
        return k.instruction("cvt.rn.f16x2.f32 $0, $2, $1;", UINT32, low, high)

    def _flags(self, condition: int, element: int) -> Value | None:
        """If eight elements test neighbouring bits of one number, those bits."""
        nodes, first = self._formula.nodes, element - element % 8
        if nodes[condition].op != "ne" or self._constant(nodes[condition].args[1]) != 0:
            return None
        op, _, args, read = nodes[nodes[condition].args[0]]
        if args[-1] not in self._tables:
            return None
        table = self._tables[args[-1]][:, first : first + 8]
        if op == "bits" and read.width == 1 and (table == table[:, :1] // 8 * 8 + range(8)).all():
            return self._bits(read._replace(width=8), args[0], first).view(UINT32)
        is_shared = runs_of(self._decoding.format)[args[0]] >= 8
        if op == "and" and is_shared and (table == 1 << np.arange(8)).all():
            return self._value(args[0], first).view(UINT32) & 255
        return None
