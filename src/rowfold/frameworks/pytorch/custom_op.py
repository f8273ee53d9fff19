"""Tensors that PyTorch is only tracing. A call on them becomes one custom op.

The op's result shapes come from the call's own planner, run without a back end. Eager calls never
come here.
"""

from __future__ import annotations

import base64
import pickle
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves, tree_map

from rowfold.planning.views import View
from rowfold.runtime import calls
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
from rowfold.support.dtypes import as_dtype


class _Recipe(NamedTuple):
    """All of a call except its tensors."""

    planner: calls.Planner
    numbers: tuple[Any, ...]  # for each array; `Tensor` where a tensor goes
    arrays: int
    options: tuple[Any, ...]  # `SymInt` where a symbolic size goes
    post: Any

    def filled(self, tensors: Sequence[Tensor]) -> list[Any]:
        """With a new tensor for each `out`, since the op changes none of its inputs."""
        rest, names = (
            iter(tensors),
            calls.argument_names(self.planner, len(self.numbers), self.arrays),
        )
        given = [next(rest) if number is Tensor else number for number in self.numbers]
        return [
            torch.empty_like(a) if name == "out" and a is not None else a
            for name, a in zip(names, given, strict=True)
        ]

    def with_sizes(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        rest = iter(sizes)
        return tuple(next(rest) if option is torch.SymInt else option for option in self.options)

    def outline(self, arrays: list[Any], sizes: Sequence[Any]) -> Any:
        return calls.build_job(
            None, self.planner, arrays, self.arrays, self.with_sizes(sizes), self.post
        )[2]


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
    known = _decoded(recipe)
    arrays = known.filled(tensors)
    with torch.no_grad():
        result = calls.call(
            known.planner,
            arrays[: known.arrays],
            known.with_sizes(sizes),
            known.post,
            arrays[known.arrays :],
        )
    return (
        [result]
        if isinstance(result, Tensor)
        else [r for r in tree_leaves(result) if isinstance(r, Tensor)]
    )


@call_op.register_fake
def _(recipe: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    known = _decoded(recipe)
    arrays = known.filled(tensors)
    return [
        arrays[v.slot]
        if v.slot >= 0
        else tensors[0].new_empty_strided(v.shape, v.strides, dtype=torch_type(v.dtype))
        for v in _views(known.outline(arrays, sizes))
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

    def defer(
        self,
        planner: calls.Planner,
        arrays: list[Any],
        count: int,
        options: tuple[Any, ...],
        post: Any,
    ) -> Any:
        tensors = [array for array in arrays if isinstance(array, Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Redirect("rowfold.frameworks.pytorch.autograd")
        arrays = list(map(concrete, arrays))
        _, device = calls.common_place(planner, arrays, count)
        names = calls.argument_names(planner, len(arrays), count)
        for n, (name, array) in enumerate(zip(names, arrays, strict=True)):
            if array is not None and LIBRARIES[type(array)] in (NUMPY, SEQUENCES):
                arrays[n] = self.upload(as_numpy(array, name), device)
        numbers = tuple(Tensor if isinstance(array, Tensor) else array for array in arrays)
        sizes = [option for option in options if isinstance(option, torch.SymInt)]
        fixed = tuple(torch.SymInt if isinstance(o, torch.SymInt) else concrete(o) for o in options)
        recipe = _Recipe(planner, numbers, count, fixed, post)
        tensors = [array for array in arrays if isinstance(array, Tensor)]
        results = iter(call_op(base64.b64encode(pickle.dumps(recipe)).decode(), tensors, sizes))

        def delivered(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            return next(results) if view.slot < 0 else arrays[view.slot].copy_(next(results))

        return tree_map(
            delivered, recipe.outline(arrays, sizes), is_leaf=lambda x: isinstance(x, View)
        )


SYMBOLIC = Symbolic()


def defer_if_recorded() -> None:
    """`make_fx` records real tensors too, and would take a kernel's result for a constant."""
    if get_proxy_mode() is not None:
        raise Deferred(SYMBOLIC.defer)
