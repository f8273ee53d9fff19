"""PyTorch's norm and embedding layers with another `forward`."""

from typing import Any

import torch
from torch import Tensor, nn

import rowfold as rf
from rowfold.autograd.rows import Lookup

# Under autocast PyTorch gives float32 from some norms on some devices; these layers do the same.
_WIDENED = frozenset(
    (name, device)
    for name in ("rms_norm", "layer_norm", "group_norm")
    for device in ("cpu", "cuda", "xpu")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
)


def result_type(name: str, x: Tensor) -> torch.dtype | None:
    device = "cpu" if x.is_cpu else x.device.type
    widens = (name, device) in _WIDENED and torch.is_autocast_enabled(device)
    return torch.float32 if widens and x.dtype != torch.float64 else None


def _last_axes(x: Tensor, shape: tuple[int, ...]) -> Any:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x: got shape {tuple(x.shape)}, expected one that ends in {shape}")
    return -1 if len(shape) == 1 else tuple(range(-len(shape), 0))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        eps = 2.0 ** (-52 if x.dtype == torch.float64 else -23) if self.eps is None else self.eps
        axis = _last_axes(x, self.normalized_shape)
        return rf.rms_norm(x, self.weight, eps=eps, axis=axis, out_dtype=result_type("rms_norm", x))


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:  # as nn.TransformerEncoder makes them
            return super().forward(input)
        axis, dtype = _last_axes(input, self.normalized_shape), result_type("layer_norm", input)
        return rf.layer_norm(
            input, self.weight, self.bias, eps=self.eps, axis=axis, out_dtype=dtype
        )


class GroupNorm(nn.GroupNorm):
    """Unlike PyTorch's on a GPU, its result is channels-last where its input is."""

    def forward(self, input: Tensor) -> Tensor:
        dtype = result_type("group_norm", input)
        return rf.group_norm(
            input, self.num_groups, self.weight, self.bias, eps=self.eps, out_dtype=dtype
        )


def unsupported_options(layer: nn.Embedding) -> list[str]:
    given = {
        "max_norm": layer.max_norm is not None,
        "scale_grad_by_freq": layer.scale_grad_by_freq,
        "sparse": layer.sparse,
    }
    return [name for name, used in given.items() if used]


@torch.compiler.allow_in_graph
def _padded_lookup(weight: Tensor, ids: Tensor, padding_idx: int) -> Tensor:
    return Lookup.apply(weight, ids, padding_idx)


class Embedding(nn.Embedding):
    """With `max_norm`, `scale_grad_by_freq` or `sparse`, it runs PyTorch's own code."""

    def forward(self, input: Tensor) -> Tensor:
        if unsupported_options(self):
            return super().forward(input)
        if self.padding_idx is not None and self.weight.requires_grad and torch.is_grad_enabled():
            return _padded_lookup(self.weight, input, self.padding_idx)
        return rf.get_rows(self.weight, input)
