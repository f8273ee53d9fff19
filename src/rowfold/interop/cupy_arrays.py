"""CuPy arrays. Kernels run on CuPy's current stream and results come from CuPy's memory pool."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import cupy
import numpy as np

from rowfold.dtypes import as_dtype
from rowfold.interop.libraries import Allocator, Array, Device, Library, key_type
from rowfold.planning.job import NeedsCopy
from rowfold.planning.views import View, alignment_of


class CuPy(Library):
    def read(self, array: Array) -> tuple[Hashable, int]:
        memory = array.data
        return (
            array.shape,
            array.strides,
            array.dtype,
            memory.device_id,
            memory.ptr & 15,
        ), memory.ptr

    def view(self, array: Array, slot: int, argument: str) -> View:
        dtype, alignment = as_dtype(array.dtype, argument), alignment_of(array.data.ptr)
        if any(step % dtype.itemsize for step in (*array.strides, alignment)):
            raise NeedsCopy(slot)
        strides = tuple(step // dtype.itemsize for step in array.strides)
        return View(slot, dtype, array.shape, strides, alignment=alignment)

    def device(self, array: Array) -> Device | None:
        return Device("cuda", array.data.device_id)

    def stream(self, number: int) -> int:
        return cupy.cuda.get_current_stream(number).ptr

    def allocator(self, view: View, device: Device) -> Allocator:
        size, place = view.size * view.dtype.itemsize, device.number
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)

        def allocate() -> tuple[Array, int]:
            memory = cupy.cuda.alloc(size)
            return cupy.ndarray(view.shape, view.dtype, memory, strides), memory.ptr

        def on_its_device() -> tuple[Array, int]:
            with cupy.cuda.Device(place):
                return allocate()

        return allocate if cupy.cuda.runtime.getDeviceCount() == 1 else on_its_device

    def upload(self, host: np.ndarray, device: Device) -> Array:
        with cupy.cuda.Device(device.number):
            return cupy.asarray(host)

    def clone(self, array: Array) -> Array:
        return array.copy(order="C")

    def grouped(self, ids: Array, rows: int) -> tuple[Array, Array]:
        with ids.device:
            keys = (
                ids.ravel()
                .astype(np.int64, copy=False)
                .clip(-1, rows)
                .astype(key_type(rows), copy=False)
            )
            order = keys.argsort(kind="stable")
            return order, cupy.searchsorted(keys[order], cupy.arange(rows + 1, dtype=keys.dtype))

    def before_writing(self, array: Array) -> None:
        """CuPy has no read-only arrays."""


CUPY = CuPy()


def library_for(kind: Any) -> Library:
    return CUPY
