"""JAX arrays, lent without a copy to NumPy on the CPU and to PyTorch, through DLPack, on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rowfold.graph.operation import Node
from rowfold.runtime.calls import run
from rowfold.runtime.devices import backend_for
from rowfold.runtime.libraries import Library, Redirecting, device_of
from rowfold.runtime.trees import map_arrays


def library_for(kind: type) -> Library:
    if issubclass(kind, jax.core.Tracer):
        raise TypeError(
            "got a JAX tracer, expected a concrete array: call rowfold outside jax.jit and jax.grad"
        )
    return Redirecting(__name__)


def _is_jax(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _lent(array: Any) -> Any:
    library_for(type(array))
    if len(array.devices()) != 1:
        raise ValueError(f"got a JAX array on {len(array.devices())} devices, expected one")
    if array.device.platform == "cpu":
        return np.asarray(array)
    import torch

    return torch.from_dlpack(array)


def explain(node: Node, explanation: Callable[[Node], str]) -> str:
    return explanation(node.replace(**map_arrays(_lent, _is_jax, node.arguments)))


def handle(node: Node) -> Any:
    if any(map(_is_jax, jax.tree.leaves(node.arguments.get("out")))):
        raise TypeError("out: got a JAX array, which cannot be written to")
    places, lent = [], []

    def lend(array: Any) -> Any:
        other = _lent(array)
        places.append(array.device)
        if not isinstance(other, np.ndarray):
            lent.append(other)
        return other

    result = run(node, **map_arrays(lend, _is_jax, node.arguments))
    if lent:
        # JAX cannot see our kernels, and might reuse an input's memory while one still reads it.
        backend_for(device_of(lent[0])).driver.hold(lent)  # type: ignore[arg-type, attr-defined]
    if node.arguments.get("out") is not None:
        return result
    if lent:
        return map_arrays(
            lambda t: jax.dlpack.from_dlpack(t.contiguous()), lambda v: hasattr(v, "dtype"), result
        )
    return map_arrays(
        lambda a: jax.device_put(a, places[0]),
        lambda v: isinstance(v, np.ndarray | np.generic),
        result,
    )
