"""Runs the GPU back end on host memory: each kernel's source on NumPy, one block after another.

Triton's own interpreter is many times slower. Its front end still checks a share of the
kernels, chosen by their source, for what only a compiler sees: scopes, and types across branches.
"""

import contextlib
import ctypes
import os
import re
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import numpy_triton as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from rowfold.gpu.codegen.decode import codebook_entries
from rowfold.gpu.runtime import compiler

# Triton checks one kernel in so many. Checking one takes longer than most tests that run it.
CHECK_EVERY = int(os.environ.get("ROWFOLD_TEST_CHECK_EVERY", 16))
_stream = threading.Lock()  # launches run one at a time


class HostDriver:
    """Stands in for the GPU's `Driver`. Few processors make small inputs count as large."""

    number, device, processors, several = 0, "the interpreter", 1, True
    target = GPUTarget("interpreter", 0, 32)

    def __init__(self):
        self.alarm = ctypes.c_int32()
        self.alarm_address = ctypes.addressof(self.alarm)
        self._codebooks = {}

    def current_device(self):
        return 0

    def stream(self, number):
        return 0

    def synchronize(self):
        pass

    def selected(self):
        return contextlib.nullcontext()

    def codebook(self, book):
        return self._codebooks.setdefault(book, codebook_entries(book)).ctypes.data

    def load(self, program):
        if zlib.crc32(program.source.encode()) % CHECK_EVERY == 0:
            check_with_triton(program)
        kernel = _on_numpy(program)
        types = [np.dtype(f"int{kind[1:]}").type for kind in program.parameters.values()]

        def launch(blocks, y, z, stream, *arguments):
            typed = [tl.Tensor(kind(value)) for kind, value in zip(types, arguments, strict=True)]
            with _stream, np.errstate(all="ignore"):
                for tl.running.block in range(blocks):
                    kernel(*typed)

        return launch, ()


def _on_numpy(program):
    # Also in the branches that no test takes.
    unknown = set(re.findall(r"\btl\.(\w+)", program.source)) - vars(tl).keys()
    assert not unknown, f"numpy_triton.py lacks {sorted(unknown)}"
    names = {"triton": SimpleNamespace(jit=lambda f: f), "tl": tl, "libdevice": tl.libdevice}
    exec(compile(program.source, f"<{program.name}>", "exec"), names)
    return names[program.name]


def check_with_triton(program):
    """Source without NVIDIA's instructions is what AMD's GPUs get."""
    target = GPUTarget("hip", "gfx942", 64)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"enable_fp_fusion": False, "sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    source = ASTSource(compiler.define(program), program.parameters)
    source.make_ir(target, options, *helpers, context)
