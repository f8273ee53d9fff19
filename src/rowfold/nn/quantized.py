"""Layers whose weights stay in a quantized format."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rowfold as rf
from rowfold.frameworks.pytorch.autograd.common import incoming
from rowfold.nn.layers import Embedding
from rowfold.runtime.libraries import as_numpy
from rowfold.runtime.torch_arrays import as_tensor


def _own_tensor(array: Any, device: Any) -> Tensor:
    """Training and loading write into a layer, which must not reach the caller's NumPy array."""
    own = as_numpy(array, "array").copy() if isinstance(array, np.ndarray) else array
    return as_tensor(own, device)


def _format_and_layout(state: Tensor) -> list[str]:
    return bytes(state.tolist()).decode().split()


class _QuantizedLayer(nn.Module):
    """The bytes are an integer buffer, which follows `.to(device)` and ignores `.half()`."""

    data: Tensor

    def __init__(self, table: rf.QuantizedTensor) -> None:
        super().__init__()
        if not isinstance(table, rf.QuantizedTensor):
            raise TypeError(f"table: got {type(table).__name__}, expected a QuantizedTensor")
        if table.ndim != 2:
            raise ValueError(f"table: got shape {table.shape}, expected a matrix")
        self.format, self.layout, self.shape = table.format, table.layout, table.shape
        self.register_buffer("data", _own_tensor(table.data, None))

    @property
    def table(self) -> rf.QuantizedTensor:
        return rf.QuantizedTensor(self.data, self.format, layout=self.layout)

    def extra_repr(self) -> str:
        return f"{self.shape[0]}, {self.shape[1]}, format={self.format}"

    # Formats and layouts of one size would otherwise load into each other unnoticed.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(
            list(f"{self.format} {self.layout}".encode()), dtype=torch.uint8, device="cpu"
        )

    def set_extra_state(self, state: Tensor) -> None:
        self.format, self.layout = _format_and_layout(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        data, extra = state.get(prefix + "data"), state.get(prefix + "_extra_state")
        if data is not None and extra is not None:
            format, layout = _format_and_layout(extra)
            stored = rf.QuantizedTensor(data, format, layout=layout)
            if (stored.shape, data.shape) != (self.shape, self.data.shape):
                raise ValueError(
                    f"{prefix}data: got {stored}, expected one as large as {self.table}"
                )
        super()._load_from_state_dict(state, prefix, *args)


class QuantizedEmbedding(_QuantizedLayer):
    """Rows come in `dtype`, which `.half()` and `.to(dtype)` change; by default PyTorch's default."""

    marker: Tensor

    def __init__(self, table: rf.QuantizedTensor, dtype: torch.dtype | None = None) -> None:
        super().__init__(table)
        self.num_embeddings, self.embedding_dim = table.shape
        self.register_buffer(
            "marker", torch.empty(0, dtype=dtype, device=self.data.device), persistent=False
        )

    @classmethod
    def from_gguf(
        cls,
        path: str | os.PathLike[str],
        name: str = "token_embd.weight",
        dtype: torch.dtype | None = None,
    ) -> nn.Module:
        """A table that the file stores unquantized gives a frozen `rowfold.nn.Embedding`."""
        table = rf.open_gguf(path)[name]
        if isinstance(table, rf.QuantizedTensor):
            return cls(table, dtype)
        return Embedding.from_pretrained(
            as_tensor(table, None).to(dtype or torch.get_default_dtype())
        )

    def forward(self, ids: Tensor) -> Tensor:
        return rf.get_rows(self.table, ids, out_dtype=self.marker.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, data: Tensor, format: str, layout: str
    ) -> Tensor:
        ctx.save_for_backward(data)
        ctx.format, ctx.layout = format, layout
        weight = rf.dequantize(rf.QuantizedTensor(data, format, layout=layout), out_dtype=x.dtype)
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = incoming(grad)
        dx = dbias = None
        if ctx.needs_input_grad[0]:
            table = rf.QuantizedTensor(ctx.saved_tensors[0], ctx.format, layout=ctx.layout)
            dx = grad @ rf.dequantize(table, out_dtype=grad.dtype)
        if ctx.needs_input_grad[1]:
            dbias = rf.sum(grad, 0)
        return dx, dbias, None, None, None


@torch.compiler.allow_in_graph
def _product(*args: Any) -> Tensor:
    return _Product.apply(*args)


class QuantizedLinear(_QuantizedLayer):
    """x @ table.T + bias. The weight is decoded for each product and never kept."""

    def __init__(self, table: rf.QuantizedTensor, bias: Any = None) -> None:
        super().__init__(table)
        self.out_features, self.in_features = table.shape
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(_own_tensor(bias, self.data.device))
        if bias is not None and bias.shape != table.shape[:1]:
            raise ValueError(f"bias: got shape {tuple(bias.shape)}, expected {table.shape[:1]}")
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias: Any = self.bias
        bias = None if bias is None else bias.to(x.dtype)
        # For other ranks `linear` returns a view, and autograd forbids changing one from a Function.
        y = _product(x.reshape(-1, x.shape[-1]), bias, self.data, self.format, self.layout)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)
