"""Derivatives for PyTorch. A call comes here only if one of its tensors requires grad."""

from collections.abc import Callable
from functools import cache
from typing import Any

from rowfold.frameworks.pytorch.autograd import (
    casts,
    linear,
    lookups,
    norms,
    programs,
    reductions,
    scans,
)
from rowfold.graph.operation import Node, Operation
from rowfold.operations.bags import EmbeddingBag
from rowfold.operations.cross_entropy import CrossEntropy
from rowfold.operations.dot import Vecdot
from rowfold.operations.elementwise import Apply, Astype
from rowfold.operations.linear import Linear
from rowfold.operations.lookup import Dequantize, Lookup
from rowfold.operations.norm import ManyNormalizations, Normalization
from rowfold.operations.program import RunProgram
from rowfold.operations.reduction import Reduction
from rowfold.operations.scan import Recurrence, Scan
from rowfold.operations.softmax import Softmax
from rowfold.runtime.torch_arrays import refuse_transforms

_BY_KIND: dict[type, Callable[..., Any]] = {
    Reduction: reductions.differentiable,
    Scan: scans.differentiable,
    Recurrence: scans.differentiable_recurrence,
    Normalization: norms.differentiable,
    ManyNormalizations: norms.each_differentiable,
    Dequantize: lookups.differentiable_values,
    Lookup: lookups.differentiable_lookup,
    EmbeddingBag: lookups.differentiable_bags,
    Linear: linear.differentiable,
    Softmax: programs.differentiable_softmax,
    Vecdot: programs.differentiable_dot,
    Apply: programs.differentiable_call,
    Astype: casts.differentiable,
    CrossEntropy: programs.differentiable_call,
    RunProgram: programs.differentiable,
}


@cache
def _rule(operation: Operation) -> Callable[..., Any] | None:
    return next((_BY_KIND[base] for base in type(operation).__mro__ if base in _BY_KIND), None)


def handle(node: Node) -> Any:
    refuse_transforms()
    operation, arguments = node
    rule = _rule(operation)
    if rule is None:
        raise NotImplementedError(f"{operation.name} has no derivative; use torch.no_grad()")
    if arguments.get("out") is not None:
        raise ValueError(
            "out: given where a gradient is needed; leave it out or use torch.no_grad()"
        )
    return rule(operation, arguments)
