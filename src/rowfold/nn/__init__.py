"""PyTorch modules that run on rowfold's kernels, and `patch`, which switches a model over to them."""

from rowfold.frameworks.pytorch import custom_op as _op  # noqa: F401  (exported programs need it)
from rowfold.nn.layers import Embedding, GroupNorm, LayerNorm, RMSNorm
from rowfold.nn.patching import patch
from rowfold.nn.quantized import QuantizedEmbedding, QuantizedLinear

__all__ = [
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "RMSNorm",
    "patch",
]
