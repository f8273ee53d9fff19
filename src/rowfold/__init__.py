"""Norms, reductions, scans and row lookups at memory speed, on the CPU and the GPU."""

from rowfold import math, ops
from rowfold.formulas.monoids import Monoid
from rowfold.gguf_file import GGUFFile, open_gguf
from rowfold.gguf_header import GGUFError
from rowfold.interop.devices import synchronize
from rowfold.norms import l2_norm, layer_norm, rms_norm
from rowfold.quantized import QuantizedTensor
from rowfold.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
    max,
    mean,
    min,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
    prod,
    reduce,
    std,
    sum,
    var,
    vector_norm,
)
from rowfold.rows import dequantize, get_rows
from rowfold.settings import get_num_threads, set_num_threads

__version__ = "0.1.0"
