"""What an array library means by its dtypes and operators. The library itself is asked."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rowfold.support.dtypes import DType, as_dtype

Kind = tuple[DType, bool] | type  # an array's dtype and whether it has axes; or a number's class


@dataclass(frozen=True)
class Dialect:
    name: str  # "numpy", which stands for CuPy too, "torch" or "jax"

    @staticmethod
    def of(array: Any) -> Dialect:
        packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
        return TORCH if "torch" in packages else JAX if packages & {"jax", "jaxlib"} else NUMPY

    def own(self, dtype: DType) -> Any:
        return getattr(sys.modules["torch"], dtype.name) if self is TORCH else dtype

    def default_float(self) -> Any:
        """A setting of the library that promotion depends on."""
        if self is TORCH:
            return sys.modules["torch"].get_default_dtype()
        return sys.modules["jax"].config.jax_enable_x64 if self is JAX else None

    def result_type(self, name: str, *kinds: Kind) -> DType:
        """Of the operator `name`. Where the library refuses such operands, this raises its error."""
        return _probed(self, self.default_float(), name, repr(kinds), kinds)

    def sample(self, kind: Kind) -> Any:
        if isinstance(kind, type):
            return kind(1)
        shape = (1,) * kind[1]
        if self is TORCH:
            return sys.modules["torch"].ones(shape, dtype=self.own(kind[0]), device="cpu")
        return np.ones(shape, kind[0])


NUMPY, TORCH, JAX = Dialect("numpy"), Dialect("torch"), Dialect("jax")


@lru_cache(4096)
def _probed(dialect: Dialect, setting: Any, name: str, text: str, kinds: tuple[Kind, ...]) -> DType:
    """`setting` and `text` are for the cache: a dtype equals the Python class that it holds."""
    function, samples = getattr(operator, f"__{name}__"), map(dialect.sample, kinds)
    if dialect is JAX:
        return as_dtype(sys.modules["jax"].eval_shape(function, *samples).dtype, name)
    return as_dtype(function(*samples).dtype, name)
