"""Tensors in ggml's block formats."""

from __future__ import annotations

from typing import Any

import numpy as np

from rowfold.numerics.formats import FORMATS
from rowfold.planning.tables import LAYOUTS, plan_repacking
from rowfold.runtime.calls import call
from rowfold.runtime.dispatch import public
from rowfold.runtime.libraries import Array


@public
def _repack(data: Array, format: str, source: str, target: str, *rows: int) -> Array:
    """`rows` are the arguments of a range, which a compiled graph could not hold."""
    return call(plan_repacking, [data], (format, source, target, range(*rows) if rows else None))


class QuantizedTensor:
    """Rows of quantized blocks. `data` is uint8 of shape (..., bytes per row), and is not copied.

    `format` is a name such as "Q4_K", or a member of `gguf.GGMLQuantizationType`.
    """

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
        data = _repack(self._data, self._format, self._layout, layout, *rows)
        return QuantizedTensor(data, self._format, layout=layout)

    def to(self, device: Any, non_blocking: bool = False) -> QuantizedTensor:
        """The same bytes on `device`, in a PyTorch tensor."""
        from rowfold.runtime.torch_arrays import as_tensor

        return self.with_data(as_tensor(self._data, device, non_blocking))
