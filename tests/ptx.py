"""The PTX instructions that the dot kernel names, for the interpreter."""

import re

import ml_dtypes
import numpy as np
import numpy_triton as tl


def _halves(words, code):
    dtype = ml_dtypes.bfloat16 if "bf16" in code else np.float16
    return np.ascontiguousarray(words).view(dtype).reshape(-1, 2).astype(np.float32)


def _word(halves, code):
    return halves.astype(ml_dtypes.bfloat16 if "bf16" in code else np.float16).view(np.uint32)[:, 0]


def prmt(code, low, high, picks):
    both = np.stack([low, high], 1).view(np.uint8)
    return [both[:, [picks[0] >> 4 * n & 15 for n in range(4)]].copy().view(np.uint32)[:, 0]]


def shf(code, low, high, shift):
    assert code.startswith("shf.r.clamp")
    return [((high.astype(np.uint64) << 32 | low) >> np.minimum(shift, 32)).astype(np.uint32)]


def fma(code, a, b, c):
    return [_word(_halves(a, code) * _halves(b, code) + _halves(c, code), code)]


def cvt(code, high, low):
    return [_word(np.column_stack([low, high]).view(np.float32), code)]


def mma(code, *registers):
    """m16n8k16. Axes are warp, group, thread in the group, and half of a register."""
    a0, a1, a2, a3, b0, b1 = (_halves(r, code).reshape(-1, 8, 8) for r in registers[:6])
    d = np.block([[a0, a2], [a1, a3]]) @ np.block([b0, b1]).transpose(0, 2, 1)
    parts = (d[:, row : row + 8, column::2] for row in (0, 8) for column in (0, 1))
    return [part.ravel() + c for part, c in zip(parts, registers[6:], strict=True)]


def inline_asm(code, constraints, args, dtype, is_pure, pack):
    outputs, (name, rest) = constraints.count("="), code.split(" ", 1)
    operands = [
        args[int(word[1:]) - outputs].data if word[0] == "$" else np.uint32(int(word, 16))
        for word in re.findall(r"\$\d+|0x\w+", rest)[outputs:]
    ]
    results = globals()[name.partition(".")[0]](name, *np.broadcast_arrays(*operands))
    tensors = [tl.Tensor(data) for data in results]
    return tensors if outputs > 1 else tensors[0]
