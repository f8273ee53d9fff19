"""PyTorch modules that run on rowfold's kernels, and whole models switched over or loaded onto them."""

import sys

from rowfold.frameworks.pytorch import custom_op as _op  # noqa: F401  (exported programs need it)
from rowfold.nn import switching
from rowfold.nn.gguf_model import load_gguf
from rowfold.nn.layers import Embedding, GroupNorm, LayerNorm, RMSNorm
from rowfold.nn.patching import patch, unpatch
from rowfold.nn.quantized import QuantizedEmbedding, QuantizedLinear

__all__ = [
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "RMSNorm",
    "load_gguf",
    "patch",
    "unpatch",
]

sys.modules["rowfold.nn.families"] = switching  # its name in pickles of format version 1
