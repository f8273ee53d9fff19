"""DTensor arguments. Work stays on local shards, and only partial states travel between ranks.

Any placement that no rule here serves is replicated first, which is slower but never wrong.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from rowfold.api.lookups import bad_id, dequantize, get_rows
from rowfold.api.scans import scanned_axis
from rowfold.planning.views import ceil_div, dense_strides, reduced_axes
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.dispatch import map_arrays
from rowfold.runtime.libraries import as_numpy
from rowfold.runtime.pieces import Extent, Piece
from rowfold.runtime.torch_arrays import as_tensor

Arguments = dict[str, Any]
_SPREAD = {"x", "a", "b", "weight", "bias", "residual", "where", "reset"}  # broadcast together
_NORMS = ("rms_norm", "layer_norm", "l2_norm", "group_norm")


def _is_distributed(value: Any) -> bool:
    return isinstance(value, DTensor)


def _found(kind: type, tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.append(value)
        return value

    map_arrays(note, lambda value: isinstance(value, kind), tree)
    return found


class _Split:
    """How the leading argument lies: sharded on `dim` along one mesh axis, and otherwise whole."""

    def __init__(self, lead: DTensor, allowed: Sequence[int]) -> None:
        self.mesh, self.shape = lead.device_mesh, lead.shape
        sharded = [
            (n, p.dim)
            for n, p in enumerate(lead.placements)
            if type(p) is Shard and p.dim in allowed
        ]
        self.dim: Any
        self.mesh_axis, self.dim = sharded[0] if sharded else (0, None)

    def placements(self, own: Any) -> list[Any]:
        return [own if n == self.mesh_axis else Replicate() for n in range(self.mesh.ndim)]

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.mesh_axis)

    @property
    def span(self) -> tuple[int, int]:
        """This rank's part of the sharded axis."""
        size = self.shape[self.dim]
        chunk = ceil_div(size, self.mesh.size(self.mesh_axis))
        return min(self.rank * chunk, size), min((self.rank + 1) * chunk, size)

    def local(self, value: Any, dim: int | None) -> Any:
        """The shard of `value` along `dim`. What stays whole gets part of its gradient on each rank."""
        if not isinstance(value, Tensor) and dim is None:
            return value
        if not isinstance(value, DTensor):
            value = value if isinstance(value, Tensor) else as_numpy(value, "array")
            value = as_tensor(value, self.mesh.device_type)
            value = DTensor.from_local(value, self.mesh, self.placements(Replicate()))
        own = Replicate() if dim is None else Shard(dim)
        grads = Partial() if dim is None and self.dim is not None else own
        return value.redistribute(self.mesh, self.placements(own)).to_local(
            grad_placements=self.placements(grads)
        )

    def own_axis(self, value: Any, rank: int | None = None, dim: int | None = None) -> int | None:
        """Along which `value` is sharded, as it broadcasts to the lead or to a result of `rank`."""
        rank, dim = (len(self.shape), self.dim) if rank is None else (rank, dim)
        shape = value.shape if isinstance(value, Tensor) else np.shape(value)
        if dim is None or (own := dim - rank + len(shape)) < 0:
            return None
        if shape[own] not in (1, self.shape[self.dim]):
            raise ValueError(
                f"got shape {tuple(shape)}, which does not broadcast along the sharded axis"
            )
        return own if shape[own] == self.shape[self.dim] else None

    def broadcast(self, value: Any, rank: int | None = None, dim: int | None = None) -> Any:
        return self.local(value, self.own_axis(value, rank, dim))

    def wrap(self, result: Any, dim: int | None) -> Any:
        def one(local: Tensor) -> DTensor:
            shape = tuple(
                self.shape[self.dim] if n == dim else size for n, size in enumerate(local.shape)
            )
            own = self.placements(Replicate() if dim is None else Shard(dim))
            return DTensor.from_local(
                local.contiguous(),
                self.mesh,
                own,
                shape=torch.Size(shape),
                stride=dense_strides(shape),
            )

        return map_arrays(one, lambda value: isinstance(value, Tensor), result)

    def gathered(self, state: Tensor) -> Tensor:
        """Every rank's state, in rank order along a new first axis. It travels as bytes."""
        raw = state.contiguous().reshape(-1).view(torch.uint8)
        parts = [torch.empty_like(raw) for _ in range(self.mesh.size(self.mesh_axis))]
        torch.distributed.all_gather(parts, raw, self.mesh.get_group(self.mesh_axis))
        return torch.stack([part.view(state.dtype).view(state.shape) for part in parts])


def _on_shards(
    function: Callable[..., Any], given: Arguments, split: _Split, dim: int | None, rank: int
) -> Any:
    """For a call whose shards do not interact. The result has `rank` axes and is sharded on `dim`."""
    local = dict(given)
    for name, value in given.items():
        if name == "operands":
            local[name] = [split.broadcast(operand, rank, dim) for operand in value]
        elif name == "initial":
            local[name] = split.broadcast(
                value, rank - 1, None if dim is None else dim - (dim > given["axis"])
            )
        elif function.__name__ == "group_norm" and name in ("weight", "bias"):
            local[name] = split.local(value, None)
        elif name in _SPREAD:
            members = isinstance(value, tuple)
            local[name] = tuple(map(split.broadcast, value)) if members else split.broadcast(value)
    return split.wrap(function(**local), dim)


def _trains(given: Arguments) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in _found(Tensor, given))


def _reduction(function: Callable[..., Any], given: Arguments, x: DTensor) -> Any:
    axes = reduced_axes(given.get("axis"), x.ndim)
    # Rank order is index order only along the outermost reduced axis.
    in_order = x.is_complex() or not getattr(given.get("op"), "commutative", True)
    exchanges = () if _trains(given) else axes[:1] if in_order else axes
    split = _Split(x, [a for a in range(x.ndim) if a not in axes or a in exchanges])
    rank = x.ndim if given.get("keepdims") else x.ndim - len(axes)
    if split.dim not in axes:
        before = (
            0 if given.get("keepdims") or split.dim is None else sum(a < split.dim for a in axes)
        )
        return _on_shards(
            function, given, split, None if split.dim is None else split.dim - before, rank
        )
    return _across_ranks(function, given, split, None)


def _scan(function: Callable[..., Any], given: Arguments, x: DTensor) -> Any:
    axis = given["axis"] = scanned_axis(given.get("axis"), x.ndim)
    stays = _trains(given) or given.get("include_initial")
    split = _Split(x, [a for a in range(x.ndim) if a != axis or not stays])
    if split.dim != axis:
        return _on_shards(function, given, split, split.dim, x.ndim)
    return _across_ranks(function, given, split, axis)


def _across_ranks(
    function: Callable[..., Any], given: Arguments, split: _Split, dim: int | None
) -> Any:
    extent = Extent(split.dim - len(split.shape), *split.span, split.shape[split.dim], split.rank)

    def piece(value: Any) -> Any:
        local = split.broadcast(value)
        return local if split.own_axis(value) is None else Piece(local, extent, split.gathered)

    local = map_arrays(
        lambda t: split.local(t, None),
        _is_distributed,
        {n: v for n, v in given.items() if n not in _SPREAD},
    )
    for name in _SPREAD & given.keys():
        local[name] = (
            tuple(map(piece, given[name])) if isinstance(given[name], tuple) else piece(given[name])
        )
    return split.wrap(function(**local), dim)


def _norm(function: Callable[..., Any], given: Arguments, x: DTensor) -> Any:
    grouped = function.__name__ == "group_norm"
    axes = range(1, x.ndim) if grouped else reduced_axes(given.get("axis", -1), x.ndim)
    split = _Split(x, [] if given.get("repeat") else [a for a in range(x.ndim) if a not in axes])
    return _on_shards(function, given, split, split.dim, x.ndim)


def _lookup(given: Arguments, data: DTensor) -> Any:
    """Each rank looks up the rows that it holds and gives zeros for the rest."""
    split, table = _Split(data, [0]), given["table"]
    (start, stop), local = split.span, split.local(data, 0)
    ids = split.local(given["ids"], None)
    ids = as_tensor(ids if isinstance(ids, Tensor) else as_numpy(ids, "ids"), local.device)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"ids: got dtype {ids.dtype}, expected integers")
    ids = ids.long()
    if ids.is_cpu and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < len(data):
        raise bad_id(ids, len(data))
    mine = (ids >= start) & (ids < stop)
    rows = torch.where(mine, ids - start, torch.where((ids >= 0) & (ids < len(data)), 0, -1))
    local = local if stop > start else torch.cat([local, local.new_zeros((1, *local.shape[1:]))])
    found = get_rows(table.with_data(local) if isinstance(table, QuantizedTensor) else local, rows)
    # Adding -0.0 changes nothing, not even the sign of a zero.
    found = torch.where((mine | (rows < 0))[..., None], found, found.new_full((), -0.0))
    whole = DTensor.from_local(found, split.mesh, split.placements(Partial()))
    return whole.redistribute(split.mesh, split.placements(Replicate()))


def _replicated(function: Callable[..., Any], given: Arguments, lead: DTensor) -> Any:
    split = _Split(lead, [])
    return split.wrap(
        function(**map_arrays(lambda t: split.local(t, None), _is_distributed, given)), None
    )


def handle(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Any:
    given, name = (
        dict(inspect.signature(function).bind(*args, **kwargs).arguments),
        function.__name__,
    )
    tensors = _found(DTensor, given)
    if given.get("out") is not None:
        raise TypeError("out: given with a DTensor, which is not supported")
    if any(tensor.device_mesh != tensors[0].device_mesh for tensor in tensors):
        raise ValueError("got DTensors on different meshes, expected one mesh")
    lead = next(iter(_found(DTensor, given.get("x", given.get("b", given.get("table"))))), None)
    if lead is None:
        return _replicated(function, given, tensors[0])
    if function.__module__ == "rowfold.api.reductions":
        return _reduction(function, given, lead)
    if function.__module__ == "rowfold.api.scans":
        return _scan(function, given, lead)
    if name in _NORMS:
        return _norm(function, given, lead)
    if (
        name == "get_rows"
        and lead.ndim == 2
        and _Split(lead, [0]).dim == 0
        and getattr(given["table"], "layout", None) != "planar"
    ):
        rest = {key: value for key, value in given.items() if key not in ("table", "ids")}
        rows = _lookup(given, lead)
        return dequantize(rows, **rest) if rest else rows
    return _replicated(function, given, lead)
