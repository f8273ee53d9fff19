"""Each thread has its own floating-point mode, which `torch.set_flush_denormal` changes, for one.

Tasks run in IEEE's default mode, so that their bits do not depend on the thread that takes them.
Only tasks do: a thread that OpenMP starts during a call must inherit the caller's mode.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from rowfold.cpu.emitter import I32, I64, IS_ARM, IS_X86
from rowfold.cpu.memory import Cpu
from rowfold.dtypes import INT32, INT64
from rowfold.formulas.values import Value

# Of MXCSR on x86, whose low bits only record exceptions, and of FPCR on Arm.
_DEFAULT, _CONTROL_BITS = (0x1F80, ~0x3F) if IS_X86 else (0, ~0)


def _get(k: Cpu) -> Value:
    if IS_X86:
        cell = cgutils.alloca_once(k.builder, I32)
        k.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), cell)
        return Value(k, INT32, k.builder.load(cell))
    return Value(k, INT64, k.intrinsic("llvm.aarch64.get.fpcr", I64))


def _set(k: Cpu, mode: Value) -> None:
    if IS_X86:
        cell = cgutils.alloca_once_value(k.builder, mode.ref)
        k.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), cell)
    else:
        k.intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), mode.ref)


@contextmanager
def default_float_mode(k: Cpu) -> Iterator[None]:
    """The thread gets its own mode back afterwards. Setting one is slow, and seldom needed."""
    if not (IS_X86 or IS_ARM):
        yield
        return
    own = _get(k)
    differs = own & _CONTROL_BITS != _DEFAULT
    with k.when(differs):
        _set(k, k.constant(_DEFAULT, own.dtype))
    yield
    with k.when(differs):
        _set(k, own)
