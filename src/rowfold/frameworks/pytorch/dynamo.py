"""What `torch.compile` traces in place of a public function.

The function goes into the graph whole. PyTorch later runs it on symbolic tensors, where autograd
works as usual and each kernel becomes a custom op.
"""

from typing import Any

import numpy as np
import torch

import rowfold
from rowfold.graph.operation import OPERATIONS, Arguments, Operation
from rowfold.numerics.monoids import Operator
from rowfold.operations.norm import ManyNormalizations
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.calls import call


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
def _in_graph(name: str, arguments: dict[str, Any]) -> Any:
    return call(OPERATIONS[name], **{key: _decoded(*value) for key, value in arguments.items()})


@torch.compiler.disable(reason="rowfold traces post and Monoid formulas itself, on each call")
def _outside_graph(name: str, arguments: Arguments) -> Any:
    return call(OPERATIONS[name], **arguments)


def handle(operation: Operation, arguments: Arguments) -> Any:
    op = arguments.get("op")
    if arguments.get("post") is not None or not (op is None or isinstance(op, Operator)):
        return _outside_graph(operation.name, arguments)
    if isinstance(operation, ManyNormalizations):  # the compiler batches launches in its own way
        return [rowfold.l2_norm(x, eps=arguments["eps"]) for x in arguments["xs"]]
    return _in_graph(operation.name, {key: _encoded(value) for key, value in arguments.items()})
