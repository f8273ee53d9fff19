"""The custom op that stands in PyTorch's graphs for a call or a fused function.

Its result shapes come from the planner, run without a back end. Eager calls never come here.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from rowfold.graph.operation import Node, Role
from rowfold.graph.program import Ref
from rowfold.operations.program import PROGRAM, as_argument, as_results, value_at
from rowfold.runtime import calls
from rowfold.runtime.jobs import build_job
from rowfold.runtime.torch_arrays import torch_type
from rowfold.storage.programs import Given, Stored, damaged, loads


def _opened(text: str, integers: Sequence[Any]) -> Stored:
    if text.startswith("gA"):  # as a pickle does in base64
        raise ValueError(
            "this program was exported by an earlier rowfold, in a form that is not safe to open; "
            "export it again"
        )
    return loads(text, integers)


_remembered = lru_cache(calls.MOST_PLANS)(_opened)


def _filled(
    stored: Stored, tensors: Sequence[Tensor], integers: Sequence[Any], is_fake: bool = False
) -> tuple[Node, Sequence[Ref]]:
    """What to run, and which of its results to return."""

    def given(value: Any) -> Any:
        if type(value) is not Given:
            return value
        among = integers if value.kind == "integer" else tensors
        if value.place >= len(among):
            raise damaged(f"there is no {value.kind} {value.place}")
        if value.kind == "real":
            return 1.0 if is_fake else among[value.place].item()
        return among[value.place]

    def argument(ref: Ref, role: Role) -> Any:
        array = inputs[ref.number]
        if role is Role.OUT:  # the op changes none of its inputs
            return torch.empty_like(array)
        return as_argument(array, ref)

    inputs, program = tuple(map(given, stored.inputs)), stored.program
    if len(program.calls) > 1:
        every = [Ref(0, number) for number in range(len(program.outputs))]
        return Node(PROGRAM, {"inputs": inputs, "program": program}), every
    return program.calls[0].filled(argument), program.outputs


@torch.library.custom_op("rowfold::call", mutates_args=())
def call_op(recipe: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Exported programs name this op and its arguments, so those stay as they are."""
    node, picked = _filled(_remembered(recipe, tuple(sizes)), tensors, sizes)
    with torch.no_grad():
        results = as_results(calls.execute(*node))
    return [value_at({0: results}, ref) for ref in picked]


@call_op.register_fake
def _(recipe: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    node, picked = _filled(_opened(recipe, sizes), tensors, sizes, is_fake=True)
    arrays, views = [array for _, _, array in node.arrays()], as_results(build_job(None, node)[2])
    like = next((t for t in tensors if not t.is_cpu), tensors[0])  # floats come on the host
    return [
        arrays[v.slot]
        if v.slot >= 0
        else like.new_empty_strided(v.shape, v.strides, dtype=torch_type(v.dtype))
        for v in (value_at({0: views}, ref) for ref in picked)
    ]
