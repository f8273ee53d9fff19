"""How a case is described and registered, and how its inputs are drawn."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass
class Case:
    inputs: list
    ours: Callable
    torch: Callable | None  # also the reference, on float64 inputs, unless `reference` is given
    array: Callable | None = None  # takes NumPy, CuPy or jax.numpy first
    liger: Callable | None = None
    reference: Callable | None = None
    exact: Callable | None = None  # the float64 reference of every result, if `torch` is not
    without: tuple = ()  # peers to leave out
    others: dict = field(default_factory=dict)  # further peers, on NumPy inputs
    read: int | None = None  # bytes, where not all of the inputs
    backward: bool = False
    with_forward: bool = False  # the time of `backward` includes the forward pass
    module: Callable | None = None  # makes a layer from `rowfold.nn` or `torch.nn`, and its input


FAMILIES, BUILDERS = {}, {}


def family(name, *ops):
    def register(builder):
        for op in ops:
            FAMILIES[op], BUILDERS[op] = name, builder
        return builder

    return register


def _laid_out(tensor, order):
    if order == "transposed":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.permute(axes).contiguous().permute(axes)
    if order not in ("sliced", "stepped"):
        return tensor
    *outer, width = tensor.shape
    room = tensor.new_empty(*outer, width + 5 if order == "sliced" else 2 * width)
    return (room[..., 3:-2] if order == "sliced" else room[..., ::2]).copy_(tensor)


def build(job, device):
    torch.manual_seed(0)
    dtype = getattr(torch, job["dtype"])

    def draw(*shape, signs=False):
        """Arrays of the job's own shape get its memory order. Products of `signs` are exact."""
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(shape, dtype=dtype, device=device)
            values = torch.where(values.real < 0, -1, 1).to(dtype) if signs else values
        else:
            low, high = (0, 2) if dtype == torch.bool else (1, 2) if signs else (0, 100)
            values = torch.randint(low, high, shape, device=device).to(dtype)
        return _laid_out(values, job.get("order")) if list(shape) == job["shape"] else values

    return BUILDERS[job["op"]](job, draw)
