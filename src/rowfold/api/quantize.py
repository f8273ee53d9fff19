"""Making quantized tables."""

from __future__ import annotations

from typing import Any

from rowfold.api.docstrings import Numbers, Shaped, public
from rowfold.operations.quantize import QUANTIZE, encodable_name
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.calls import call


@public({})
def quantize(x: Shaped | Numbers, format: Any) -> QuantizedTensor:
    """The rows of `x` in one of ggml's block formats, on the device of `x`.

    Values that are not finite, or too large for the format's float16 scales, raise ValueError; on a
    GPU later, from `synchronize`. The result has no gradient.

    Args:
        x: Floats of any type and layout. The last axis holds whole blocks: a multiple of 32 values,
            or of 256 for the K formats.
        format: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K" or "Q6_K", or
            that member of `gguf.GGMLQuantizationType`.

    Example:
        >>> table = rf.quantize(np.arange(-127.0, 129.0).reshape(8, 32), "Q8_0")
        >>> table.nbytes, rf.dequantize(table)[0, :3]
        (272, array([-127., -126., -125.], dtype=float32))
    """
    name = encodable_name(format)
    detached = x.detach() if getattr(x, "requires_grad", False) else x  # type: ignore[union-attr]
    return QuantizedTensor(call(QUANTIZE, x=detached, format=name), name)
