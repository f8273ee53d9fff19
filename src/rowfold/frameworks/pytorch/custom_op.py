"""Tensors that PyTorch is only tracing. A call on them becomes one custom op.

The op's result shapes come from the call's own planner, run without a back end. Eager calls never
come here.
"""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves, tree_map

from rowfold.graph.operation import OPERATIONS, Arguments, Node, Role
from rowfold.planning.views import View
from rowfold.quantized import QuantizedTensor
from rowfold.runtime import calls
from rowfold.runtime.jobs import build_job, common_place
from rowfold.runtime.libraries import (
    LIBRARIES,
    NUMPY,
    SEQUENCES,
    Array,
    Deferred,
    Device,
    Redirect,
    as_numpy,
)
from rowfold.runtime.torch_arrays import PyTorch, concrete, torch_device, torch_type
from rowfold.runtime.trees import arrays_in
from rowfold.support.dtypes import as_dtype


class _Recipe(NamedTuple):
    """All of a node except its tensors and its symbolic sizes, whose classes stand in their place."""

    operation: str
    arguments: Arguments

    def filled(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Node:
        """With a new tensor for each `out`, since the op changes none of its inputs."""
        given = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}

        def fill(value: Any) -> Any:
            if isinstance(value, _Quantized):
                return QuantizedTensor(next(given[Tensor]), value.format, layout=value.layout)
            return next(given[value]) if value is Tensor or value is torch.SymInt else value

        node = Node(
            OPERATIONS[self.operation], {n: _deep(fill, v) for n, v in self.arguments.items()}
        )
        return node.with_arrays(
            torch.empty_like(array) if role is Role.OUT and array is not None else array
            for _, role, array in node.arrays()
        )


class _Quantized(NamedTuple):
    format: str
    layout: str


def _deep(change: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(change, value)) if type(value) is tuple else change(value)


@lru_cache(calls.MOST_PLANS)
def _decoded(text: str) -> _Recipe:
    return pickle.loads(base64.b64decode(text))


def _views(returned: Any) -> list[View]:
    return [
        leaf
        for leaf in tree_leaves(returned, lambda x: isinstance(x, View))
        if isinstance(leaf, View)
    ]


@torch.library.custom_op("rowfold::call", mutates_args=())
def call_op(recipe: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    with torch.no_grad():
        result = calls.execute(*_decoded(recipe).filled(tensors, sizes))
    return (
        [result]
        if isinstance(result, Tensor)
        else [r for r in tree_leaves(result) if isinstance(r, Tensor)]
    )


@call_op.register_fake
def _(recipe: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    node = _decoded(recipe).filled(tensors, sizes)
    arrays = [array for _, _, array in node.arrays()]
    return [
        arrays[v.slot]
        if v.slot >= 0
        else tensors[0].new_empty_strided(v.shape, v.strides, dtype=torch_type(v.dtype))
        for v in _views(build_job(None, node)[2])
    ]


class Symbolic(PyTorch):
    def read(self, array: Array) -> tuple[Hashable, int]:
        if array.requires_grad and torch.is_grad_enabled():
            raise Redirect("rowfold.frameworks.pytorch.autograd")
        raise Deferred(self.defer)

    def view(self, array: Array, slot: int, argument: str) -> View:
        return View(slot, as_dtype(array.dtype, argument), tuple(array.shape), array.stride())

    def upload(self, host: np.ndarray, device: Device) -> Array:
        return torch.tensor(
            host.tolist(), dtype=torch_type(host.dtype), device=torch_device(device)
        ).reshape(host.shape)

    def defer(self, node: Node) -> Any:
        arrays = [concrete(array) for _, _, array in node.arrays()]
        if torch.is_grad_enabled() and any(t.requires_grad for t in arrays_in(arrays, Tensor)):
            raise Redirect("rowfold.frameworks.pytorch.autograd")
        node, device = node.with_arrays(arrays), common_place(node.with_arrays(arrays))[1]
        arrays = [
            self.upload(as_numpy(array, name), device)
            if array is not None and LIBRARIES[type(array)] in (NUMPY, SEQUENCES)
            else array
            for name, _, array in node.arrays()
        ]
        node, tensors, sizes = node.with_arrays(arrays), list[Tensor](), list[Any]()

        def blank(value: Any) -> Any:
            if isinstance(value, QuantizedTensor):
                tensors.append(value.data)
                return _Quantized(value.format, value.layout)
            if isinstance(value, Tensor):
                tensors.append(value)
                return Tensor
            if isinstance(value, torch.SymInt):
                sizes.append(value)
                return torch.SymInt
            return concrete(value)

        kept = [
            name
            for name in (*node.roles, *node.operation.options, "post")
            if name in node.arguments
        ]
        recipe = _Recipe(node.operation.name, {n: _deep(blank, node.arguments[n]) for n in kept})
        results = iter(call_op(base64.b64encode(pickle.dumps(recipe)).decode(), tensors, sizes))

        def delivered(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            return next(results) if view.slot < 0 else arrays[view.slot].copy_(next(results))

        return tree_map(delivered, build_job(None, node)[2], is_leaf=lambda x: isinstance(x, View))


SYMBOLIC = Symbolic()


def defer_if_recorded() -> None:
    """`make_fx` records real tensors too, and would take a kernel's result for a constant."""
    if get_proxy_mode() is not None:
        raise Deferred(SYMBOLIC.defer)
