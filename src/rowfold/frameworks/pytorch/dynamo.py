"""What `torch.compile` traces in place of a public function.

The function goes into the graph whole. PyTorch later runs it on symbolic tensors, where autograd
works as usual and each kernel becomes a custom op.
"""

from typing import Any

import numpy as np
import torch

import rowfold
from rowfold.numerics.monoids import Monoid, Operator
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.dispatch import ENTRIES


def _encoded(value: Any) -> Any:
    """In terms that a graph can hold."""
    if isinstance(value, QuantizedTensor):
        return "quantized", value.data, value.format, value.layout
    if isinstance(value, Operator):
        return "operator", value.name
    if isinstance(value, type):
        return "plain", np.dtype(value).name
    return "plain", value


def _decoded(kind: str, *parts: Any) -> Any:
    if kind == "quantized":
        return QuantizedTensor(parts[0], parts[1], layout=parts[2])
    return getattr(rowfold.ops, parts[0]) if kind == "operator" else parts[0]


@torch.compiler.allow_in_graph
def _in_graph(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    named = {key: _decoded(*value) for key, value in kwargs.items()}
    return ENTRIES[name](*(_decoded(*arg) for arg in args), **named)


@torch.compiler.disable(reason="rowfold traces post and Monoid formulas itself, on each call")
def _outside_graph(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def handle(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    if kwargs.get("post") is not None or any(
        isinstance(v, Monoid) and not isinstance(v, Operator) for v in values
    ):
        return _outside_graph(ENTRIES[name], args, kwargs)
    if name == "l2_norm_many":  # the compiler batches launches in its own way
        options = {key: value for key, value in kwargs.items() if key != "xs"}
        return [handle("l2_norm", (x,), options) for x in (args[0] if args else kwargs["xs"])]
    return _in_graph(
        name, [_encoded(arg) for arg in args], {k: _encoded(v) for k, v in kwargs.items()}
    )
