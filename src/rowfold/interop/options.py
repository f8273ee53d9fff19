"""Arguments that are not arrays. Most become part of a plan's key, so they must hash by value."""

from typing import Any

import numpy as np


def frozen(axis: Any) -> Any:
    return tuple(axis) if type(axis) is list else axis


def by_value(option: Any) -> Any:
    """With Python numbers in place of arrays; the same object if it holds none."""
    if type(option) in (tuple, list):
        items = tuple(map(by_value, option))
        same = type(option) is tuple and all(a is b for a, b in zip(items, option, strict=True))
        return option if same else items
    is_array = hasattr(option, "tolist") and not isinstance(option, np.generic | type)
    return by_value(option.tolist()) if is_array else option


def real_number(value: Any, argument: str) -> float:
    if getattr(value, "requires_grad", False):
        raise NotImplementedError(
            f"{argument}: got a tensor that requires grad, but has no derivative"
        )
    if not hasattr(value, "__float__"):
        raise TypeError(f"{argument}: got {value!r}, expected a real number")
    return float(value)


def checked_eps(eps: Any) -> float:
    eps = eps if type(eps) is float else real_number(eps, "eps")
    if not eps >= 0:
        raise ValueError(f"eps: got {eps}, expected a number that is not negative")
    return eps
