"""From a skeleton to Triton source, and from that to a binary for some GPU."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from rowfold.codegen.arguments import Number, Slot, substitute
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.scalars.values import Value
from rowfold.support.dtypes import INT32, INT64


class Program(NamedTuple):
    """Its parameters are all integers: the slots in their order, then the numbers in theirs."""

    name: str
    source: str
    parameters: dict[str, str]
    threads: int
    registers: int | None
    starts_early: bool  # it is set up while the kernel before it ends, and then waits for that one


def write(
    skeleton: Callable[..., None],
    pattern: tuple[Any, ...],
    threads: int,
    wide: bool,
    registers: int | None,
    target: Any,
) -> Program:
    capability = target.arch if target.backend == "cuda" else 0
    starts_early = capability >= 90
    holes: list[Number | Slot] = []
    substitute(pattern, holes.append)
    order = sorted(range(len(holes)), key=lambda n: isinstance(holes[n], Number))
    dtypes = [INT64 if wide or getattr(holes[n], "wide", True) else INT32 for n in order]
    k, parameters = GpuEmitter(threads, INT64 if wide else INT32, capability), {}

    def body(*values: Value) -> None:
        parameters.update({value.ref: f"i{8 * value.dtype.itemsize}" for value in values})
        by_hole = iter([value for _, value in sorted(zip(order, values, strict=True))])
        if starts_early:
            k.line("tl.extra.cuda.gdc_wait()")
        skeleton(k, *substitute(pattern, lambda hole: next(by_hole)))

    name = k.function(f"rowfold_{skeleton.__name__}", dtypes, body)
    return Program(
        name=name,
        source=k.source(),
        parameters=parameters,
        threads=threads,
        registers=registers,
        starts_early=starts_early,
    )


def define(program: Program) -> Any:
    # Triton reads a function's source back through `inspect`, which looks here.
    path = f"<rowfold {hashlib.sha256(program.source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(program.source), None, program.source.splitlines(True), path)
    namespace = {"__name__": "rowfold_kernels", "triton": triton, "tl": tl, "libdevice": libdevice}
    exec(compile(program.source, path, "exec"), namespace)
    return namespace[program.name]


def build(program: Program, target: Any) -> Any:
    options = {
        "num_warps": max(program.threads // target.warp_size, 1),
        "num_stages": 1,
        "launch_pdl": program.starts_early,
        "maxnreg": program.registers,
        "enable_fp_fusion": False,  # formulas say where they want it
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    return triton.compile(ASTSource(define(program), program.parameters), target, options)
