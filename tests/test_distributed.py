import datetime
import itertools
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from test_reductions import AFFINE
from test_rows import GOLDEN
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import rowfold as rf

CALLS = {
    "sum": lambda x, other: rf.sum(x, 0),
    "mean": lambda x, other: rf.mean(x, where=other > 0),
    "var": lambda x, other: rf.var(x, 0, correction=1, keepdims=True),
    "argmax": lambda x, other: rf.argmax(x),
    "post": lambda x, other: rf.max(x, 1, post=lambda y, s: y * s, operands=(other[:, 0],)),
    "ordered": lambda x, other: rf.reduce((x, x), AFFINE)[1],
    "cumsum": lambda x, other: rf.cumulative_sum(x, 0, exclusive=True),
    "initial": lambda x, other: rf.cumulative_sum(x, 0, include_initial=True),
    "indices": lambda x, other: rf.cumulative_max(x, 0, reverse=True, return_indices=True)[1],
    "reverse": lambda x, other: rf.scan((x, x), AFFINE, 0, reverse=True)[1],
    "recurrence": lambda x, other: rf.linear_recurrence(
        other, x, 0, initial=other[0], reverse=True
    ),
    "norm": lambda x, other: rf.layer_norm(x, other[0], other),
    "group": lambda x, other: rf.group_norm(x, 2, other[0]),
    "rows": lambda x, other: rf.get_rows(x, [1, 0, 1], post=lambda y: y + 1),
    "bags": lambda x, other: rf.embedding_bag(x, [[1, 0]]),
}


def check_values(mesh):
    for rows, dim, name in itertools.product((7, 2), (0, 1), CALLS):  # uneven and empty shards
        x, other = (
            torch.randn(rows, 4, dtype=torch.float64),
            torch.randn(rows, 4, dtype=torch.float64),
        )
        got = CALLS[name](distribute_tensor(x, mesh, [Shard(dim)]), other)
        torch.testing.assert_close(
            got.full_tensor(), CALLS[name](x, other), msg=f"{name} {rows} {dim}"
        )
    pending = DTensor.from_local(torch.ones(3, 4), mesh, [Partial()])
    assert rf.max(pending).full_tensor() == mesh.size()


def check_gradients(mesh):
    for name in ("sum", "var", "cumsum", "norm", "rows", "post"):
        leaves = [torch.randn(5, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        spread = [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_()
            for t, p in zip(leaves, (Shard(0), Replicate()), strict=True)
        ]
        CALLS[name](*leaves).square().sum().backward()
        CALLS[name](*spread).full_tensor().square().sum().backward()
        for ours, plain in zip(spread, leaves, strict=True):
            torch.testing.assert_close(
                None if ours.grad is None else ours.grad.full_tensor(), plain.grad, msg=name
            )


def check_traffic_and_tables(mesh):
    x, sent = distribute_tensor(torch.randn(6000, 4), mesh, [Shard(0)]), []
    original = dist.all_gather
    dist.all_gather = lambda parts, own, group: (
        sent.append(own.numel()) or original(parts, own, group)
    )
    with CommDebugMode() as traffic:
        assert rf.rms_norm(x).placements == (Shard(0),)
        assert traffic.get_total_counts() == 0
        rf.sum(x, 0)
        assert rf.cumulative_sum(x, 0).placements == (Shard(0),)
    dist.all_gather = original
    assert traffic.get_total_counts() == 2 and sent == [32, 16]
    for rows in (16, 2):
        data = distribute_tensor(torch.from_numpy(GOLDEN["Q4_K.raw"][-rows:]), mesh, [Shard(0)])
        got = rf.get_rows(rf.QuantizedTensor(data, "Q4_K"), [rows - 1, 0]).full_tensor()
        assert got.numpy().tobytes() == GOLDEN["Q4_K.f32"][[15, 16 - rows]].tobytes()
        with pytest.raises(IndexError):
            rf.get_rows(rf.QuantizedTensor(data, "Q4_K"), np.array([rows]))


def on_each_rank(rank, world, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), world, rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (world,))
    for check in (check_values, check_gradients, check_traffic_and_tables):
        check(mesh)
    dist.barrier()
    os._exit(0)  # PyTorch's gloo threads sometimes abort a process while Python shuts down


@pytest.mark.parametrize("world", [2, 3])
def test_sharded_calls_equal_plain_ones(world, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_each_rank, (world, tmp_path / "store"), world)
