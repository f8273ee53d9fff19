"""What emitted code needs to share work between threads. Addresses are those of 64-bit words."""

import sys
from typing import Any

from llvmlite import ir

from rowfold.cpu.codegen.emitter import I32, I64, IS_X86
from rowfold.cpu.codegen.tables import Cpu
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import INT64


def _word_at(k: Cpu, address: Value) -> Any:
    return k.builder.inttoptr(address.ref, I64.as_pointer())


def load(k: Cpu, address: Value) -> Value:
    return Value(k, INT64, k.builder.load_atomic(_word_at(k, address), "seq_cst", 8))


def store(k: Cpu, address: Value, value: Scalar) -> None:
    k.builder.store_atomic(k.index(value).ref, _word_at(k, address), "release", 8)


def _update(k: Cpu, op: str, address: Value, value: int) -> Value:
    return Value(k, INT64, k.builder.atomic_rmw(op, _word_at(k, address), I64(value), "seq_cst"))


def exchange(k: Cpu, address: Value, value: int) -> Value:
    return _update(k, "xchg", address, value)


def fetch_add(k: Cpu, address: Value, value: int) -> Value:
    return _update(k, "add", address, value)


def pause(k: Cpu) -> None:
    if IS_X86:
        k.intrinsic("llvm.x86.sse2.pause", ir.VoidType())


def yield_thread(k: Cpu) -> None:
    k.intrinsic("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


# CPython's own locks are portable, and work without the GIL.
def acquire(k: Cpu, lock: Value) -> None:
    k.intrinsic("PyThread_acquire_lock", I32, lock.ref, I32(1))


def release(k: Cpu, lock: Value) -> None:
    k.intrinsic("PyThread_release_lock", ir.VoidType(), lock.ref)
