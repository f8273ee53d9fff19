"""The short way through a recognised norm, for calls without gradients.

Finding out whether a recipe fits takes as long as a small kernel. The answer depends on the same
layouts as the kernel's plan, so one lookup finds both.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rowfold.nn.recipes import NormRecipe
from rowfold.nn.serving import device_type, serves
from rowfold.planning.job import NeedsCopy
from rowfold.runtime.calls import FUSED_PLANS, make_plan, make_room
from rowfold.runtime.libraries import LIBRARIES, Deferred, slot_of

_ABSENT = (0, 0)


def replayer(recipe: NormRecipe, result_type: Callable[..., Any]) -> Callable[..., Tensor | None]:
    """What it returns gives the layer's result, or None if the call has to take the long way."""

    def prepared(x: Tensor, weight: Any, bias: Any, eps: float) -> list[Any]:
        if not (dtype := result_type(x, weight, bias)):
            return []
        if (node := recipe.as_one_call(x, weight, bias, eps, dtype)) is None:
            return []
        try:
            plan = make_plan(node)[0]
        except NeedsCopy:
            return []
        names, _, arrays = zip(*node.arrays(), strict=True)
        slots = [slot_of(array) if isinstance(array, float) else 0 for array in arrays]
        return [plan, slots, *map(names.index, ("x", "weight", "bias"))]

    def replay(layer: nn.Module, x: Any, weight: Any, bias: Any) -> Tensor | None:
        if not serves(x, weight, bias):
            return None
        try:
            of_x, at_x = LIBRARIES[type(x)].read(x)
            of_weight, at_weight = (
                _ABSENT if weight is None else LIBRARIES[type(weight)].read(weight)
            )
            of_bias, at_bias = _ABSENT if bias is None else LIBRARIES[type(bias)].read(bias)
        except Deferred:
            return None
        eps = getattr(layer, recipe.eps) if isinstance(recipe.eps, str) else recipe.eps
        key = replay, of_x, of_weight, of_bias, eps, torch.is_autocast_enabled(device_type(x))
        if (found := FUSED_PLANS.get(key)) is None:
            make_room()
            found = FUSED_PLANS[key] = prepared(x, weight, bias, eps)
        if not found:
            return None
        plan, fixed, x_slot, weight_slot, bias_slot = found
        slots = fixed.copy()
        slots[x_slot], slots[weight_slot], slots[bias_slot] = at_x, at_weight, at_bias
        return None if type(y := plan.launch((), slots)) is int else y

    return replay
