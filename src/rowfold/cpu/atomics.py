"""What compiled code needs to share work between threads, as Numba intrinsics on raw addresses."""

import platform
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _on_words(emit: Callable[..., Any]) -> Any:
    """An intrinsic from int64 arguments to int64, given `emit(builder, *arguments)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(builder, *cgutils.unpack_tuple(builder, args[0]))
        return _WORD(0) if result is None else result

    def typer(context: Any, *words: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types([types.int64] * len(words))), generate

    typer.__name__ = emit.__name__
    return intrinsic(typer)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


def emit_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word_at(builder, address), "seq_cst", 8)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _word_at(builder, address), "release", 8)


def emit_pause(builder: Any) -> None:
    if platform.machine() in ("x86_64", "AMD64"):
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def emit_give_way(builder: Any) -> None:
    _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _INT)


_SHARED: list[Any] = [emit_load, emit_store, emit_pause, emit_give_way]
load, store, pause, give_way = (_on_words(emit) for emit in _SHARED)


@_on_words
def exchange(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _word_at(builder, address), value, "seq_cst")


@_on_words
def fetch_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address), value, "seq_cst")


@_on_words
def call_task(builder: Any, address: Any, *args: Any) -> Any:
    return builder.call(
        builder.inttoptr(address, ir.FunctionType(_WORD, [_WORD] * len(args)).as_pointer()), args
    )


@_on_words
def call_for_int(builder: Any, address: Any) -> Any:
    function = builder.inttoptr(address, ir.FunctionType(_INT, []).as_pointer())
    return builder.sext(builder.call(function, []), _WORD)


# CPython's own locks are portable, and work without the GIL.
@_on_words
def acquire(builder: Any, lock: Any) -> None:
    _call(builder, "PyThread_acquire_lock", _INT, lock, _INT(1))


@_on_words
def release(builder: Any, lock: Any) -> None:
    _call(builder, "PyThread_release_lock", ir.VoidType(), lock)
