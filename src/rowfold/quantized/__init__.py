"""Tensors in ggml's block formats, and the files that hold them."""

from rowfold.quantized.tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
