"""Tensors in ggml's block formats."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np

from rowfold.graph.operation import Operation, Role
from rowfold.numerics.formats import FORMATS
from rowfold.planning.job import Job
from rowfold.planning.tables import LAYOUTS, plan_repacking
from rowfold.planning.views import Shape, View
from rowfold.runtime.calls import call
from rowfold.runtime.libraries import LIBRARIES, Array, Device, Library
from rowfold.support.source import Source


class _Repack(Operation):
    """`rows` are the arguments of a range, which a compiled graph could not hold; () for all."""

    roles: ClassVar = {"data": Role.DATA}
    options = ("format", "source", "target", "rows")

    def plan(self, job: Job, data: View, format: str, source: str, target: str, rows: Any) -> View:
        return plan_repacking(job, data, format, source, target, range(*rows) if rows else None)


_REPACK = _Repack("repack")


class QuantizedTensor:
    """Rows of quantized blocks. `data` is uint8 of shape (..., bytes per row), and is not copied.

    `format` is a name such as "Q4_K", or a member of `gguf.GGMLQuantizationType`.
    """

    __module__ = "rowfold.quantized"  # as stored pickles name it
    __slots__ = ("_data", "_format", "_layout", "_shape")

    def __init__(self, data: Array, format: Any, *, layout: str = "blocks") -> None:
        name = getattr(format, "name", format)
        if not isinstance(name, str) or name.upper() not in FORMATS:
            raise ValueError(f"format: got {name!r}, expected one of {', '.join(FORMATS)}")
        if layout not in LAYOUTS:
            raise ValueError(f"layout: got {layout!r}, expected 'blocks' or 'planar'")
        if not hasattr(data, "dtype") or not data.shape:
            raise TypeError(f"data: got {type(data).__name__}, expected a uint8 array of rows")
        if str(data.dtype) not in ("uint8", "torch.uint8"):
            raise TypeError(f"data: got dtype {data.dtype}, expected uint8")
        known = FORMATS[name.upper()]
        if data.shape[-1] % known.block_bytes:
            raise ValueError(
                f"data: got rows of {data.shape[-1]} bytes, expected a whole number of "
                f"{known.name} blocks of {known.block_bytes} bytes"
            )
        self._data, self._format, self._layout = data, known.name, layout
        self._shape = (*data.shape[:-1], data.shape[-1] // known.block_bytes * known.values)

    @staticmethod
    def _unchecked(data: Array, format: str, layout: str, shape: Shape) -> QuantizedTensor:
        """For arguments that have been through the constructor, which takes eight times as long."""
        tensor = object.__new__(QuantizedTensor)
        tensor._data, tensor._format, tensor._layout, tensor._shape = data, format, layout, shape
        return tensor

    @property
    def data(self) -> Array:
        return self._data

    @property
    def format(self) -> str:
        return self._format

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """In values."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    @property
    def device(self) -> Any:
        return self._data.device

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        details = f"shape={self._shape}, layout={self._layout!r}, device={str(self.device)!r}"
        return f"QuantizedTensor({self._format}, {details})"

    def __getitem__(self, rows: int | slice) -> QuantizedTensor:
        """Part of the first axis: a view, except for rows of a planar matrix, which are repacked."""
        if self.ndim < 2 or not isinstance(rows, slice | int | np.integer):
            raise TypeError(
                f"got {type(rows).__name__} as index of a quantized tensor of rank {self.ndim}, "
                "expected a slice or int and rank 2 or more; get_rows takes lists of rows"
            )
        if self._layout == "blocks" or self.ndim > 2:
            return self.with_data(self._data[rows])
        picked = range(len(self))[rows]
        if isinstance(picked, int):
            return QuantizedTensor(self[picked : picked + 1].data[0], self._format, layout="planar")
        return self._repacked("planar", picked.start, picked.stop, picked.step)

    def with_data(self, data: Array) -> QuantizedTensor:
        """Other bytes in the same format and layout."""
        return QuantizedTensor(data, self._format, layout=self._layout)

    def with_layout(self, layout: str) -> QuantizedTensor:
        """The same values in a new tensor whose bytes lie as "blocks" or as "planar"."""
        if layout not in LAYOUTS:
            raise ValueError(f"layout: got {layout!r}, expected 'blocks' or 'planar'")
        return self._repacked(layout)

    def _repacked(self, layout: str, *rows: int) -> QuantizedTensor:
        data = call(
            _REPACK,
            data=self._data,
            format=self._format,
            source=self._layout,
            target=layout,
            rows=rows,
        )
        return QuantizedTensor(data, self._format, layout=layout)

    def to(self, device: Any, non_blocking: bool = False) -> QuantizedTensor:
        """The same bytes on `device`, in a PyTorch tensor."""
        from rowfold.runtime.torch_arrays import as_tensor

        return self.with_data(as_tensor(self._data, device, non_blocking))


class _QuantizedTensors(Library):
    """A call sees the bytes, in whatever library holds them."""

    def read(self, array: Array) -> tuple[Hashable, int]:
        layout, address = LIBRARIES[type(array._data)].read(array._data)
        return (layout, array._format, array._layout), address

    def guard(self, source: Source, name: str, array: Array) -> str:
        source.require_type(name, array)
        source.require_equal(f"{name}._format", array._format)
        source.require_equal(f"{name}._layout", array._layout)
        return self.owner(array).guard(source, source.let(f"{name}._data"), array._data)

    def owner(self, array: Array) -> Library:
        return LIBRARIES[type(array._data)]

    def view(self, array: Array, slot: int, argument: str) -> View:
        return self.owner(array).view(array._data, slot, argument)

    def device(self, array: Array) -> Device | None:
        return self.owner(array).device(array._data)

    def clone(self, array: Array) -> Array:
        return array.with_data(self.owner(array).clone(array._data))


LIBRARIES[QuantizedTensor] = _QuantizedTensors()
