"""Derivatives for PyTorch. A call comes here only if one of its tensors requires grad."""

from collections.abc import Callable
from typing import Any

from rowfold.frameworks.pytorch.autograd import lookups as rows
from rowfold.frameworks.pytorch.autograd import norms, reductions, scans
from rowfold.runtime.torch_arrays import refuse_transforms

_RULES: dict[str, Callable[..., Any]] = norms.RULES | reductions.RULES | rows.RULES | scans.RULES


def handle(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    refuse_transforms()
    name = function.__name__
    if name not in _RULES:
        raise NotImplementedError(f"{name} has no derivative; call it under torch.no_grad()")
    if kwargs.pop("out", None) is not None:
        raise ValueError(
            "out: given where a gradient is needed; leave it out or use torch.no_grad()"
        )
    return _RULES[name](*args, **kwargs)
