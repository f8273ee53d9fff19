"""Compiles a skeleton to a C function, through Numba and its disk cache."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

import rowfold
from rowfold.cpu.memory import Cpu
from rowfold.dtypes import INT64
from rowfold.formulas.values import Value
from rowfold.planning.arguments import Slot, substitute

_lock = threading.RLock()
_kernels: dict[Any, Any] = {}


@cache
def _source_digest() -> bytes:
    """Numba watches one file, but a kernel is shaped by many."""
    files = sorted(Path(rowfold.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def compiled(compile_: Callable[[Any, bool], Any], function: Any) -> Any:
    """`compile_(function, cache)`, whatever state the disk cache is in."""
    try:
        entries = FunctionCache(function)
    except RuntimeError:  # no folder can be written
        return compile_(function, False)
    try:
        return compile_(function, True)
    except (pickle.UnpicklingError, EOFError):
        entries.flush()
        return compile_(function, True)
    except OSError:
        return compile_(function, False)


def _task(slots: int, numbers: int, index: int) -> int:
    return body(slots, numbers, index)  # type: ignore[name-defined]  # noqa: F821


def _build(skeleton: Callable[..., Any], pattern: tuple[Any, ...]) -> Any:
    signature = numba.int64(numba.int64, numba.int64, numba.int64)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        k = Cpu(builder, frozenset(context.codegen().magic_tuple()[2].split(",")))
        slots, numbers, task = (Value(k, INT64, arg) for arg in args)
        places = iter(range(1 << 30))

        def fetch(hole: Any) -> Value:
            number = k.fetch(numbers, INT64, next(places))
            return k.fetch(slots, INT64, number) if isinstance(hole, Slot) else number

        status = skeleton(k, task, *substitute(pattern, fetch))
        return k.index(0 if status is None else status).ref

    body = intrinsic(lambda typer, slots, numbers, index: (signature, generate))
    # A name of its own gives each kernel its own cache files, so processes cannot mix them up.
    identity = f"{skeleton.__module__}.{skeleton.__name__}{pattern}".encode()
    name = f"{skeleton.__name__}_{hashlib.sha256(_source_digest() + identity).hexdigest()[:32]}"
    function = FunctionType(_task.__code__, {"__name__": __name__, "body": body}, name)
    function.__qualname__ = name
    return compiled(lambda f, cache: numba.cfunc(signature, cache=cache)(f), function)


def kernel_address(skeleton: Callable[..., Any], pattern: tuple[Any, ...]) -> int:
    """Of `int64 task(int64 *slots, int64 *numbers, int64 index)`, which returns 0 if all is well."""
    with _lock:
        kernel = _kernels.get((skeleton, pattern))
        if kernel is None:
            kernel = _kernels[skeleton, pattern] = _build(skeleton, pattern)
    return kernel.address
