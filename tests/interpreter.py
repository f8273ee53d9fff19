"""Runs the GPU back end on host memory, in Triton's interpreter."""

import contextlib
import ctypes
import operator
import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from rowfold.gpu.codegen.decode import codebook_entries
from rowfold.gpu.runtime import compiler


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
        source = program.source.replace("tl.multiple_of(", "tl.checked_multiple_of(")
        function = compiler.define(program._replace(source=source))
        types = [np.dtype(f"int{kind[1:]}") for kind in program.parameters.values()]

        def launch(blocks, y, z, stream, *arguments):
            typed = [dtype.type(value) for dtype, value in zip(types, arguments, strict=True)]
            with np.errstate(all="ignore"):
                function[(blocks,)](*typed)

        return launch, ()


def _tensor(data, dtype):
    shape = list(data.shape)
    handle = interpreter.TensorHandle(np.ascontiguousarray(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)


def _typed_argument(number):
    """The interpreter would pick a width by value, unlike a compiled kernel."""
    return _tensor(np.asarray(number), tl.int32 if number.dtype == np.int32 else tl.int64)


def _combine(self, input, left, right):
    tensors = [
        _tensor(d, t.dtype) for side in (left, right) for d, t in zip(side, input, strict=True)
    ]
    results = self.combine_fn.fn(*tensors)
    return [r.handle.data for r in (results if isinstance(results, tuple) else (results,))]


def _reduce_by_halves(self, input):
    """Whole slices at a time. The operands are swapped, as a GPU may swap them."""
    data = [t.handle.data for t in input]
    while data[0].shape[self.axis] > 1:
        low, high = zip(*(np.split(d, 2, self.axis) for d in data), strict=True)
        data = _combine(self, input, high, low)
    return [_tensor(d.squeeze(self.axis), t.dtype) for d, t in zip(data, input, strict=True)]


def _scan_by_doubling(self, input):
    data, length = [t.handle.data for t in input], input[0].handle.data.shape[self.axis]
    rank = np.arange(length).reshape([-1 if a == self.axis else 1 for a in range(data[0].ndim)])
    for level in range(length.bit_length() - 1):
        combined = _combine(self, input, [np.roll(d, 1 << level, self.axis) for d in data], data)
        data = [np.where(rank >> level, new, old) for new, old in zip(combined, data, strict=True)]
    return [_tensor(d, t.dtype) for d, t in zip(data, input, strict=True)]


def _convert_float(data, source, target, rounding):
    if target == tl.bfloat16:
        return data.astype(ml_dtypes.bfloat16).view(np.uint16)
    return data.view(ml_dtypes.bfloat16).astype(np.float32)


def _splat(self, kind, scalar):
    return interpreter.TensorHandle(np.full(kind.shape, scalar.data.flat[0]), kind.scalar)


def _log(self, x):
    return interpreter.TensorHandle(np.log(x.data, dtype=np.float64).astype(x.data.dtype), x.dtype)


def _in_long_double(function):
    def apply(x):
        data = x.handle.data
        handle = interpreter.TensorHandle(
            function(data, dtype=np.longdouble).astype(data.dtype), x.dtype
        )
        return tl.tensor(handle, x.type)

    return apply


def _checked_multiple_of(pointers, divisors):
    """A GPU trusts this hint, and faults where it is false."""
    addresses, size = pointers.handle.data, pointers.dtype.element_ty.primitive_bitwidth // 8
    assert not (addresses[:, :: divisors[1] // size] % divisors[1]).any(), "a misaligned access"
    return pointers


tl.checked_multiple_of = _checked_multiple_of
compiler.libdevice = SimpleNamespace(
    fmod=operator.mod,  # exact in the interpreter
    nearbyint=_in_long_double(np.rint),
    sin=_in_long_double(np.sin),
    cos=_in_long_double(np.cos),
)
# For speed: the interpreter's own go element by element.
interpreter.ReduceOps.generic_reduce = _reduce_by_halves
interpreter.ScanOps.generic_scan = _scan_by_doubling
# Where it differs from a GPU: rounding to bfloat16, the type of a comparison, the accuracy of log.
interpreter.InterpreterBuilder.create_splat = _splat
interpreter.InterpreterBuilder.create_log = _log
interpreter._convert_float = _convert_float
interpreter._implicit_cvt = _typed_argument
