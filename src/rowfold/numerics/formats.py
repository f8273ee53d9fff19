"""ggml's quantized formats. Floats are multiplied in ggml's order, which fixes the sign of zero."""

from functools import partial
from typing import Any

from rowfold.numerics.accumulators import total_of
from rowfold.numerics.blocks import FORMATS, Block, Codebook, as_half, block_format, real
from rowfold.scalars.values import Value, fma, select
from rowfold.support.dtypes import FLOAT32
from rowfold.support.forks import import_module

__all__ = ["FORMATS"]


def _gguf_table(format: str, attribute: str) -> Any:
    decoder = getattr(import_module("gguf.quants"), format)
    if attribute != "grid":
        return getattr(decoder, attribute)
    decoder.init_grid()
    return decoder.grid[0, 0]


def _gguf_codebook(format: str, attribute: str = "grid") -> Codebook:
    return Codebook(format, partial(_gguf_table, format, attribute))


NON_LINEAR = _gguf_codebook("IQ4_NL", "kvalues")
DOUBLED_FP4 = _gguf_codebook("MXFP4", "kvalues")
GRIDS = {
    name: _gguf_codebook(name)
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
}


def _signed(x: Value, negative: Value) -> Value:
    return select(negative != 0, -x, x)


def _evenly_signed(x: Value, code: Value, i: Value) -> Value:
    """Eight signs from seven bits: the last makes the count of minus signs even."""
    parity = 0x6996 >> ((code ^ code >> 4) & 15) & 1
    return _signed(x, (code | parity << 7) & 1 << i % 8)


def _odd(number: Value) -> Value:
    return real(2 * number + 1)


@block_format(id=41, values=128, fields={"d": 2, "q": 16})
def q1_0(block: Block, i: Value) -> Value:
    return _signed(-block.half("d"), block.bits("q", i, 1))


@block_format(id=42, values=64, fields={"d": 2, "q": 16})
def q2_0(block: Block, i: Value) -> Value:
    return block.half("d") * real(block.bits("q", 2 * i, 2) - 1)


@block_format(id=2, values=32, fields={"d": 2, "q": 16})
def q4_0(block: Block, i: Value) -> Value:
    return block.half("d") * real(block.striped("q", i, bits=4, run=16) - 8)


@block_format(id=3, values=32, fields={"d": 2, "m": 2, "q": 16}, planes="q dm")
def q4_1(block: Block, i: Value) -> Value:
    return fma(block.half("d"), real(block.striped("q", i, bits=4, run=16)), block.half("m"))


def _five_bits(block: Block, i: Value) -> Value:
    return block.striped("q", i, bits=4, run=16) | block.bits("h", i, 1) << 4


@block_format(id=6, values=32, fields={"d": 2, "h": 4, "q": 16})
def q5_0(block: Block, i: Value) -> Value:
    return block.half("d") * real(_five_bits(block, i) - 16)


@block_format(id=7, values=32, fields={"d": 2, "m": 2, "h": 4, "q": 16}, planes="q h dm")
def q5_1(block: Block, i: Value) -> Value:
    return fma(block.half("d"), real(_five_bits(block, i)), block.half("m"))


@block_format(id=8, values=32, fields={"d": 2, "q": 32})
def q8_0(block: Block, i: Value) -> Value:
    return block.half("d") * real(block.byte("q", i, signed=True))


def _scaled_less_minimum(block: Block, scale: Value, minimum: Value, q: Value) -> Value:
    return fma(block.half("d") * real(scale), real(q), -(block.half("m") * real(minimum)))


@block_format(id=10, values=256, fields={"s": 16, "q": 64, "d": 2, "m": 2}, planes="q s dm")
def q2_k(block: Block, i: Value) -> Value:
    both = block.byte("s", i // 16)
    return _scaled_less_minimum(block, both & 15, both >> 4, block.striped("q", i, bits=2, run=32))


@block_format(
    id=11, values=256, fields={"h": 32, "q": 64, "s": 8, "t": 4, "d": 2}, planes="q h st d"
)
def q3_k(block: Block, i: Value) -> Value:
    a = i // 16
    scale = block.striped("s", a, bits=4, run=8) | block.striped("t", a, bits=2, run=4) << 4
    q = block.striped("q", i, bits=2, run=32) | block.striped("h", i, bits=1, run=32) << 2
    return block.half("d") * real(scale - 32) * real(q - 4)


def _six_bit_pair(block: Block, i: Value) -> tuple[Value, Value]:
    """The scale and the minimum of each 32 values, eight of each packed into 12 bytes."""
    scales, minima, nibbles = (block.byte("s", start + i // 32 % 4) for start in (0, 4, 8))
    return (
        select(i < 128, scales & 63, nibbles & 15 | scales >> 6 << 4),
        select(i < 128, minima & 63, nibbles >> 4 | minima >> 6 << 4),
    )


@block_format(id=12, values=256, fields={"d": 2, "m": 2, "s": 12, "q": 128}, planes="q s dm")
def q4_k(block: Block, i: Value) -> Value:
    q = block.striped("q", i, bits=4, run=32)
    return _scaled_less_minimum(block, *_six_bit_pair(block, i), q)


@block_format(
    id=13, values=256, fields={"d": 2, "m": 2, "s": 12, "h": 32, "q": 128}, planes="q h s dm"
)
def q5_k(block: Block, i: Value) -> Value:
    q = block.striped("q", i, bits=4, run=32) | block.striped("h", i, bits=1, run=32) << 4
    return _scaled_less_minimum(block, *_six_bit_pair(block, i), q)


@block_format(id=14, values=256, fields={"q": 128, "h": 64, "s": 16, "d": 2})
def q6_k(block: Block, i: Value) -> Value:
    q = block.striped("q", i, bits=4, run=64) | block.striped("h", i, bits=2, run=32) << 4
    return block.half("d") * real(block.byte("s", i // 16, signed=True)) * real(q - 32)


@block_format(id=34, values=256, fields={"q": 48, "h": 4, "d": 2})
def tq1_0(block: Block, i: Value) -> Value:
    five_digits = block.byte("q", select(i < 160, i % 32, 32 + i % 16))
    packed = select(i < 240, five_digits, block.byte("h", i % 4))
    digit = select(i < 160, i // 32, select(i < 240, (i - 160) // 16, (i - 240) // 4))
    power = select(digit == 4, 81, 0x1B090301 >> 8 * (digit % 4) & 255)  # 3 ** digit
    return block.half("d") * real(((packed * power & 255) * 3 >> 8) - 1)


@block_format(id=35, values=256, fields={"q": 64, "d": 2})
def tq2_0(block: Block, i: Value) -> Value:
    return block.half("d") * real(block.striped("q", i, bits=2, run=32) - 1)


@block_format(id=20, values=32, fields={"d": 2, "q": 16})
def iq4_nl(block: Block, i: Value) -> Value:
    return block.half("d") * NON_LINEAR[block.striped("q", i, bits=4, run=16)]


@block_format(id=23, values=256, fields={"d": 2, "h": 2, "s": 4, "q": 128}, planes="q dhs")
def iq4_xs(block: Block, i: Value) -> Value:
    scale = block.bits("s", 4 * (i // 32), 4) | block.bits("h", 2 * (i // 32), 2) << 4
    return block.half("d") * real(scale - 32) * NON_LINEAR[block.striped("q", i, bits=4, run=16)]


@block_format(id=39, values=32, fields={"e": 1, "q": 16})
def mxfp4(block: Block, i: Value) -> Value:
    e = block.byte("e", 0)
    scale = select(e < 2, (e + 1) << 21, (e - 1) << 23).view(FLOAT32)  # 2 ** (e - 128)
    return scale * DOUBLED_FP4[block.striped("q", i, bits=4, run=16)]


@block_format(id=40, values=64, fields={"s": 4, "q": 32})
def nvfp4(block: Block, i: Value) -> Value:
    code = block.byte("s", i // 16)
    # Shifted into a float16, the unsigned E4M3 code is 2^-7 of the scale, subnormals included.
    scale = as_half(select(code == 127, 0, code & 127) << 7) * 128.0
    return scale * DOUBLED_FP4[block.striped("q", i, bits=4, run=8)]


def _scaled_with_signs(block: Block, i: Value, word: Value, step: float, grid: Value) -> Value:
    """`word` holds four 7-bit sign codes below a 4-bit scale."""
    scale = block.half("d") * _odd(word >> 28 & 15) * step
    return _evenly_signed(scale * grid, word >> 7 * (i // 8 % 4) & 127, i)


@block_format(id=16, values=256, fields={"d": 2, "q": 64})
def iq2_xxs(block: Block, i: Value) -> Value:
    grid = GRIDS["IQ2_XXS"][block.byte("q", 8 * (i // 32) + i // 8 % 4)]
    return _scaled_with_signs(block, i, block.bits("q", 64 * (i // 32) + 32, 32), 0.125, grid)


@block_format(id=17, values=256, fields={"d": 2, "q": 64, "s": 8})
def iq2_xs(block: Block, i: Value) -> Value:
    scale = block.half("d") * _odd(block.bits("s", 4 * (i // 16), 4)) * 0.125
    code = block.bits("q", 16 * (i // 8), 16)
    return _evenly_signed(scale * GRIDS["IQ2_XS"][code & 511], code >> 9, i)


@block_format(id=22, values=256, fields={"d": 2, "q": 32, "n": 32, "h": 8, "s": 8})
def iq2_s(block: Block, i: Value) -> Value:
    scale = block.half("d") * _odd(block.bits("s", 4 * (i // 16), 4)) * 0.125
    row = block.byte("q", i // 8) | block.bits("h", 2 * (i // 8), 2) << 8
    return _signed(scale * GRIDS["IQ2_S"][row], block.bits("n", i, 1))


@block_format(id=18, values=256, fields={"d": 2, "q": 64, "w": 32}, planes="qw d")
def iq3_xxs(block: Block, i: Value) -> Value:
    grid = GRIDS["IQ3_XXS"][block.byte("q", i // 4)]
    return _scaled_with_signs(block, i, block.bits("w", 32 * (i // 32), 32), 0.25, grid)


@block_format(
    id=21, values=256, fields={"d": 2, "q": 64, "h": 8, "n": 32, "s": 4}, planes="q h n sd"
)
def iq3_s(block: Block, i: Value) -> Value:
    scale = block.half("d") * _odd(block.bits("s", 4 * (i // 32), 4))
    row = block.byte("q", i // 4) | block.bits("h", i // 4, 1) << 8
    return _signed(scale * GRIDS["IQ3_S"][row], block.bits("n", i, 1))


def _shifted_ternary(row: Value, negative: Value) -> Value:
    return GRIDS["IQ1_S"][row] + (0.125 - 0.25 * real(negative))


@block_format(id=19, values=256, fields={"d": 2, "q": 32, "h": 16})
def iq1_s(block: Block, i: Value) -> Value:
    high = block.bits("h", 16 * (i // 32), 16)
    row = block.byte("q", i // 8) | (high >> 3 * (i // 8 % 4) & 7) << 8
    return block.half("d") * _odd(high >> 12 & 7) * _shifted_ternary(row, high >> 15)


@block_format(id=29, values=256, fields={"q": 32, "h": 16, "s": 8})
def iq1_m(block: Block, i: Value) -> Value:
    d = as_half(total_of([block.bits("s", 16 * k + 12, 4) << 4 * k for k in range(4)]))
    scale = d * _odd(block.bits("s", 16 * (i // 64), 16) >> 3 * (i // 16 % 4) & 7)
    high = block.bits("h", 4 * (i // 8), 4)
    return scale * _shifted_ternary(block.byte("q", i // 8) | (high & 7) << 8, high >> 3)
