"""The norm classes of the transformers library whose arithmetic is known."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rowfold as rf
from rowfold.nn.serving import has_clear_order, parameter, serves


class Recipe(NamedTuple):
    eps: str  # the attribute that holds it
    result: str  # whose dtype the result has: "input", "weight", or "both" promoted
    weight_offset: float = 0.0


_LLAMA = Recipe("variance_epsilon", "both")
_OLMO = Recipe("variance_epsilon", "input")
_GEMMA = Recipe("eps", "input", 1.0)
_T5 = Recipe("variance_epsilon", "weight")
_OLMO_EPS = 1e-5  # of the first OLMo, whose class has no attribute for it
_FAMILIES = {
    _LLAMA: "Llama Mistral Mixtral Ministral Qwen2 Qwen2Moe Qwen3 Qwen3Moe Phi3 Olmoe SmolLM3 Granite",
    _OLMO: "Olmo2 Olmo3",
    _GEMMA: "Gemma Gemma2 Gemma3",
}
_RECIPES = {
    f"{name}RMSNorm": recipe for recipe, names in _FAMILIES.items() for name in names.split()
}
_RECIPES |= dict.fromkeys(("T5LayerNorm", "MT5LayerNorm", "UMT5LayerNorm"), _T5)


class _Switched(nn.Module):
    recipe: Recipe
    original: type[nn.Module]

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = parameter(self, "weight")
        if not (
            serves(hidden_states, weight)
            and (hidden_states.is_contiguous() or has_clear_order(hidden_states))
        ):
            return self.original.forward(self, hidden_states)
        eps, _, offset = self.recipe
        dtype = self._result_type(hidden_states.dtype, weight.dtype)
        return rf.rms_norm(
            hidden_states, weight, eps=getattr(self, eps), weight_offset=offset, out_dtype=dtype
        )

    def _result_type(self, given: torch.dtype, own: torch.dtype) -> torch.dtype:
        result = self.recipe.result
        if own == given or result == "input":
            return given
        return own if result == "weight" else torch.promote_types(own, given)

    def _in_pytorch(self, x: Tensor) -> Tensor:
        """What `forward` computes, without the seconds that it takes to compile a kernel."""
        (eps, _, offset), weight = self.recipe, parameter(self, "weight")
        y = torch.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, getattr(self, eps))
        return y.to(self._result_type(x.dtype, weight.dtype))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.original,), self.__getstate__()


class _SwitchedOlmo(_Switched):
    """The first OLMo has a layer norm without parameters."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not serves(hidden_states):
            return self.original.forward(self, hidden_states)
        return rf.layer_norm(hidden_states, eps=_OLMO_EPS).contiguous()

    def _in_pytorch(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x.float(), x.shape[-1:], eps=_OLMO_EPS).to(x.dtype)


def _blank(original: type) -> nn.Module:
    kind = switched_class(original)
    return original.__new__(original if kind is None else kind)  # type: ignore[call-overload]


@cache
def switched_class(original: type) -> type | None:
    """A subclass of `original` that runs on rowfold, so that type checks on the model still hold."""
    name = original.__name__
    if not original.__module__.startswith("transformers.models.") or name not in (
        *_RECIPES,
        "OlmoLayerNorm",
    ):
        return None
    base = _Switched if name in _RECIPES else _SwitchedOlmo
    return type(
        name,
        (base, original),
        {"recipe": _RECIPES.get(name), "original": original, "__module__": __name__},
    )


def is_switched(layer: nn.Module) -> bool:
    return isinstance(layer, _Switched)


@cache
def agrees(original: type) -> bool:
    """Whether the installed class really computes what its name says, in values and in dtypes."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor([[1e-3], [1.0], [1e3]], device="cpu")
    x, weight = (
        torch.randn(3, 16, generator=generator, device="cpu", dtype=torch.float32) for _ in range(2)
    )
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        theirs, ours = original(16), original(16)
        ours.__class__ = switched_class(original)
        for layer in (theirs, ours):
            if hasattr(layer, "weight"):
                layer.weight.copy_(weight[0])
        single, half = torch.float32, torch.bfloat16
        for own, given in ((single, single), (single, half), (half, single), (half, half)):
            sample = ((x + 1) * scales).to(given)
            expected, got = theirs.to(own)(sample), ours.to(own)._in_pytorch(sample)
            tolerance = 1e-5 if own == given == single else 3e-2
            if got.dtype != expected.dtype or not torch.allclose(
                got, expected, tolerance, tolerance
            ):
                return False
    return True
