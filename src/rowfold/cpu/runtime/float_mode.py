"""Each thread has its own floating-point mode, which `torch.set_flush_denormal` changes, for one.

Tasks run in IEEE's default mode, so that their bits do not depend on the thread that takes them.
Only tasks do: a thread that OpenMP starts during a call must inherit the caller's mode.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from rowfold.cpu.codegen.emitter import I32, I64, IS_ARM, IS_X86
from rowfold.cpu.codegen.tables import Cpu
from rowfold.scalars.values import Value
from rowfold.support.dtypes import BOOL, INT32, INT64

# Of MXCSR on x86, whose low bits only record exceptions, and of FPCR on Arm.
_DEFAULT, _CONTROL_BITS = (0x1F80, ~0x3F) if IS_X86 else (0, ~0)
EXCEPTION_FLAGS = {"invalid": 1, "overflow": 8, "underflow": 16} if IS_X86 else {}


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
def default_float_mode(k: Cpu, watched: Value) -> Iterator[None]:
    """With the `watched` exception flags cleared. The thread gets its own mode back afterwards."""
    if not (IS_X86 or IS_ARM):
        yield
        return
    own = _get(k)
    differs = own & (watched.astype(own.dtype) | _CONTROL_BITS) != _DEFAULT
    with k.when(differs):  # setting a mode is slow, and seldom needed
        _set(k, k.constant(_DEFAULT, own.dtype))
    yield
    with k.when(own & _CONTROL_BITS != _DEFAULT):
        _set(k, own)


def has_raised(k: Cpu, watched: Value) -> Value:
    """Whether one of the `watched` exceptions has occurred in this thread."""
    raised = k.variable(k.constant(False, BOOL))
    if EXCEPTION_FLAGS:
        with k.when(watched != 0):
            raised.set([_get(k) & watched != 0])
    return raised.get()[0]
