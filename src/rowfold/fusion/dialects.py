"""What an array library means by its dtypes and operators. The library itself is asked."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rowfold.support.dtypes import DType, as_dtype

# An array's dtype, whether it has axes and whether JAX types it weakly; or a number's class.
Kind = tuple[DType, bool, bool] | type
_ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    """With `function` of each item, however deep in plain tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)(nested(function, item) for item in value)
    if type(value) is dict:
        return {key: nested(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and type(value).__module__ == "torch.return_types":
        return nested(function, tuple(value))
    return function(value)


def within(value: Any, kind: type) -> list[Any]:
    """The items of this kind that `nested` meets."""
    items: list[Any] = []
    nested(items.append, value)
    return [item for item in items if isinstance(item, kind)]


def is_weak(array: Any) -> bool:
    """Whether it is a JAX array that promotes as a Python number does."""
    return getattr(array, "weak_type", False)


@dataclass(eq=False)
class Sample:
    """Stands for an array of ones, which takes no memory."""

    shape: tuple[int, ...]
    dtype: DType
    is_weak: bool = False


@dataclass(frozen=True)
class Dialect:
    name: str  # "numpy", which stands for CuPy too, "torch" or "jax"

    @staticmethod
    def of(array: Any) -> Dialect:
        packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
        return TORCH if "torch" in packages else JAX if packages & {"jax", "jaxlib"} else NUMPY

    @property
    def array_type(self) -> type:
        return getattr(sys.modules[self.name], _ARRAY_TYPES[self.name])

    def own(self, dtype: DType) -> Any:
        return getattr(sys.modules["torch"], dtype.name) if self is TORCH else dtype

    def default_float(self) -> Any:
        """A setting of the library that promotion depends on."""
        if self is TORCH:
            return sys.modules["torch"].get_default_dtype()
        return sys.modules["jax"].config.jax_enable_x64 if self is JAX else None

    def result_type(self, name: str, *kinds: Kind) -> tuple[DType, bool]:
        """Of the operator `name`, and whether it is weak. This raises what the library would."""
        return _probed(self, self.default_float(), name, repr(kinds), kinds)

    def called(self, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
        """With an array of the library for each `Sample`. Only the result's form has meaning."""
        samples = within((args, options), Sample)

        def on(*arrays: Any) -> Any:
            array_for = dict(zip(samples, arrays, strict=True))
            given = nested(lambda v: array_for[v] if type(v) is Sample else v, (args, options))
            return function(*given[0], **given[1])

        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if self is JAX:
                return sys.modules["jax"].eval_shape(on, *map(self._ones, samples))
            return on(*map(self._ones, samples))

    def _ones(self, sample: Sample) -> Any:
        if self is TORCH:
            one = sys.modules["torch"].ones((), dtype=self.own(sample.dtype), device="cpu")
            return one.expand(sample.shape)
        if self is JAX:
            form = sys.modules["jax"].ShapeDtypeStruct
            return form(sample.shape, sample.dtype, weak_type=sample.is_weak)
        return np.broadcast_to(np.ones((), sample.dtype), sample.shape)


NUMPY, TORCH, JAX = Dialect("numpy"), Dialect("torch"), Dialect("jax")


@lru_cache(4096)
def _probed(
    dialect: Dialect, setting: Any, name: str, text: str, kinds: tuple[Kind, ...]
) -> tuple[DType, bool]:
    """`setting` and `text` are for the cache: a dtype equals the Python class that it holds."""
    samples = [k(1) if isinstance(k, type) else Sample((1,) * k[1], k[0], k[2]) for k in kinds]
    result = dialect.called(getattr(operator, f"__{name}__"), samples, {})
    return as_dtype(result.dtype, name), is_weak(result)
