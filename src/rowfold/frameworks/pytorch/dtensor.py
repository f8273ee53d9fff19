"""DTensor arguments. Work stays on local shards, and only partial states travel between ranks.

Any placement that no rule here serves is replicated first, which is slower but never wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import rowfold as rf
from rowfold.graph.operation import Arguments, Node, Role
from rowfold.operations.lookup import Lookup, bad_id
from rowfold.operations.norm import Normalization
from rowfold.operations.reduction import Reduction
from rowfold.operations.scan import Scan
from rowfold.planning.views import ceil_div, dense_strides
from rowfold.quantized import QuantizedTensor
from rowfold.runtime.calls import run
from rowfold.runtime.libraries import as_numpy
from rowfold.runtime.pieces import Extent, Piece
from rowfold.runtime.torch_arrays import as_tensor
from rowfold.runtime.trees import arrays_in, map_arrays

_ALONG_THE_DATA = (Role.DATA, Role.BROADCAST)


def _is_distributed(value: Any) -> bool:
    return isinstance(value, DTensor)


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


def _each(change: Callable[[Any], Any], value: Any, role: Role) -> Any:
    several = isinstance(value, tuple) or role is Role.PER_RESULT
    return tuple(map(change, value)) if several else change(value)


def _on_shards(node: Node, split: _Split, dim: int | None, rank: int) -> Any:
    """For a call whose shards do not interact. The result has `rank` axes and is sharded on `dim`."""

    def local(role: Role, value: Any) -> Any:
        if role is Role.PER_RESULT:
            return split.broadcast(value, rank, dim)
        if role is Role.PER_SEQUENCE:
            (axis,) = node.operation.axes(node.arguments, rank)
            return split.broadcast(value, rank - 1, None if dim is None else dim - (dim > axis))
        return split.broadcast(value) if role in _ALONG_THE_DATA else split.local(value, None)

    shards = {n: _each(partial(local, r), node.arguments[n], r) for n, r in node.roles.items()}
    return split.wrap(run(node, **shards), dim)


def _across_ranks(node: Node, split: _Split, dim: int | None) -> Any:
    extent = Extent(split.dim - len(split.shape), *split.span, split.shape[split.dim], split.rank)

    def local(role: Role, value: Any) -> Any:
        if role not in _ALONG_THE_DATA:
            return split.local(value, None) if _is_distributed(value) else value
        shard = split.broadcast(value)
        return shard if split.own_axis(value) is None else Piece(shard, extent, split.gathered)

    shards = {n: _each(partial(local, r), node.arguments[n], r) for n, r in node.roles.items()}
    return split.wrap(run(node, **shards), dim)


def _trains(node: Node) -> bool:
    return torch.is_grad_enabled() and any(
        t.requires_grad for t in arrays_in(node.arguments, Tensor)
    )


def _reduction(operation: Reduction, node: Node, x: DTensor) -> Any:
    axes, keepdims = operation.axes(node.arguments, x.ndim), node.arguments["keepdims"]
    # Rank order is index order only along the outermost reduced axis.
    in_order = x.is_complex() or operation.keeps_order(node.arguments)
    exchanges = () if _trains(node) else axes[:1] if in_order else axes
    split = _Split(x, [a for a in range(x.ndim) if a not in axes or a in exchanges])
    if split.dim in axes:
        return _across_ranks(node, split, None)
    dropped = () if keepdims else axes
    dim = None if split.dim is None else split.dim - sum(a < split.dim for a in dropped)
    return _on_shards(node, split, dim, x.ndim - len(dropped))


def _scan(operation: Scan, node: Node, x: DTensor) -> Any:
    (axis,) = operation.axes(node.arguments, x.ndim)
    stays = _trains(node) or node.arguments.get("include_initial")
    split = _Split(x, [a for a in range(x.ndim) if a != axis or not stays])
    if split.dim == axis:
        return _across_ranks(node, split, axis)
    return _on_shards(node, split, split.dim, x.ndim)


def _norm(operation: Normalization, node: Node, x: DTensor) -> Any:
    axes = operation.axes(node.arguments, x.ndim)
    split = _Split(x, [a for a in range(x.ndim) if a not in axes])
    return _on_shards(node, split, split.dim, x.ndim)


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
    found = rf.get_rows(
        table.with_data(local) if isinstance(table, QuantizedTensor) else local, rows
    )
    # Adding -0.0 changes nothing, not even the sign of a zero.
    found = torch.where((mine | (rows < 0))[..., None], found, found.new_full((), -0.0))
    whole = DTensor.from_local(found, split.mesh, split.placements(Partial()))
    return whole.redistribute(split.mesh, split.placements(Replicate()))


def _replicated(node: Node, lead: DTensor) -> Any:
    split = _Split(lead, [])
    whole = map_arrays(lambda t: split.local(t, None), _is_distributed, node.arguments)
    return split.wrap(run(node, **whole), None)


def handle(node: Node) -> Any:
    (operation, arguments), tensors = node, arrays_in(node.arguments, DTensor)
    if arguments.get("out") is not None:
        raise TypeError("out: given with a DTensor, which is not supported")
    if any(tensor.device_mesh != tensors[0].device_mesh for tensor in tensors):
        raise ValueError("got DTensors on different meshes, expected one mesh")
    lead = next(iter(arrays_in(node.data, DTensor)), None)
    if lead is None:
        return _replicated(node, tensors[0])
    if isinstance(operation, Reduction):
        return _reduction(operation, node, lead)
    if isinstance(operation, Scan):
        return _scan(operation, node, lead)
    if isinstance(operation, Normalization):
        return _norm(operation, node, lead)
    by_rows = lead.ndim == 2 and _Split(lead, [0]).dim == 0
    if isinstance(operation, Lookup) and by_rows and getattr(node.data, "layout", None) != "planar":
        rows, rest = (
            _lookup(arguments, lead),
            {n: arguments[n] for n in ("out_dtype", "post", "operands")},
        )
        plain = rest["out_dtype"] is None and rest["post"] is None and not rest["operands"]
        return rows if plain else rf.dequantize(rows, **rest)
    return _replicated(node, lead)
