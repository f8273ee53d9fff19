"""torch.compile, streams and CUDA graphs."""

import numpy as np
import pytest
import torch
from devices import GPU
from test_rows import GOLDEN
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import rowfold as rf
import rowfold.nn

DEVICE = "cuda" if GPU == "cuda" else "cpu"
TABLE = rf.QuantizedTensor(GOLDEN["Q4_K.raw"][:8], "Q4_K").to(DEVICE)


def everything(x, weight, ids):
    y, s = rf.rms_norm(x, weight, residual=x)
    return [
        y,
        s,
        rf.layer_norm(x, weight, weight, axis=0),
        rf.group_norm(x[:, :, None], 2, weight),
        *rf.l2_norm_many([x, s]),
        rf.mean(x, 0),
        rf.var(x, correction=1),
        rf.max(x, 1, keepdims=True),
        rf.argmax(x, 1),
        rf.reduce(x, rf.ops.logaddexp, 1, where=x > -1),
        rf.vector_norm(x, 0, ord=3, out_dtype=torch.float64),
        rf.cumulative_sum(x, 0, include_initial=True),
        *rf.cumulative_max(x, 1, return_indices=True),
        rf.linear_recurrence(x.sigmoid(), x, 0, reverse=True),
        rf.get_rows(x, ids),
        rf.get_rows(TABLE, ids),
        rf.embedding_bag(x, ids[None], mode="mean"),
        rf.get_rows_backward(x.detach()[:3], ids[:3], 5),
    ]


def arguments(rows, requires_grad=False):
    x, weight = (
        torch.randn(shape, device=DEVICE, requires_grad=requires_grad) for shape in ((rows, 8), 8)
    )
    return x, weight, torch.tensor([2, 0, 2, 1], device=DEVICE)


def with_gradients(function, x, weight, ids):
    results = function(x, weight, ids)
    loss = sum(result.square().sum() for result in results if result.requires_grad)
    return results, torch.autograd.grad(loss, (x, weight))


def test_one_graph_serves_every_length_with_gradients():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 11, 300):
        args = arguments(rows, requires_grad=True)
        torch.testing.assert_close(
            with_gradients(compiled, *args), with_gradients(everything, *args), rtol=1e-4, atol=1e-4
        )
    assert counter.frame_count == 1


def test_modules_and_out_under_the_default_compiler():
    table = rf.QuantizedTensor(GOLDEN["Q8_0.raw"][:8], "Q8_0")
    model = torch.nn.Sequential(
        rowfold.nn.Embedding(9, 512, padding_idx=0),
        rowfold.nn.RMSNorm(512),
        rowfold.nn.QuantizedLinear(table, torch.zeros(8)),
        rowfold.nn.LayerNorm(8),
        rowfold.nn.GroupNorm(2, 8),
    ).to(DEVICE)
    embedding, ids = (
        rowfold.nn.QuantizedEmbedding(table).to(DEVICE),
        torch.tensor([0, 3, 7], device=DEVICE),
    )

    def step(ids, out):
        rf.sum(embedding(ids), 1, out=out)
        return model(ids) * out[:, None]

    outcomes = []
    for function in (step, torch.compile(step, fullgraph=True)):
        out = torch.zeros(3, device=DEVICE)
        y = function(ids, out)
        outcomes.append((out, y, torch.autograd.grad(y.square().sum(), list(model.parameters()))))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-2)


def test_post_runs_outside_the_graph_and_never_stale():
    def scaled(x, factor):
        return rf.sum(x * 2, post=lambda y: y * factor)

    compiled = torch.compile(scaled, backend="aot_eager")
    assert [compiled(torch.ones(3), factor).item() for factor in (1.0, 2.5)] == [6, 15]


def test_opcheck_passes_and_eager_calls_bypass_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    args = arguments(5)
    graph = make_fx(
        lambda x, w, ids: [rf.layer_norm(x, w), rf.std(x, 0), rf.get_rows(x, ids)],
        tracing_mode="fake",
    )(*args)
    inputs = dict(zip(graph.graph.find_nodes(op="placeholder"), args, strict=True))
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.rowfold.call.default)
    assert len(nodes) == 3
    for node in nodes:
        torch.library.opcheck(node.target, (node.args[0], [inputs[n] for n in node.args[1]], []))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rf.layer_norm(*args[:2])
    assert not any("rowfold" in event.name for event in profile.events())


def everything_large(x, weight, ids):
    return [
        *everything(x, weight, ids),
        rf.cumulative_sum(x.reshape(-1)),
        rf.rms_norm_backward(x, x, weight)[1],
    ]


def test_graph_capture_and_replay(cuda):
    args, graph = arguments(50_000), torch.cuda.CUDAGraph()
    everything_large(*args)
    with torch.cuda.graph(graph):
        results = everything_large(*args)
    for _ in range(3):
        args[0].normal_()
        args[2].random_(4)
        graph.replay()
        torch.testing.assert_close(results, everything_large(*args), rtol=0, atol=0)


def test_each_kernel_sees_all_that_the_one_before_wrote(cuda):
    """Kernels are launched before the last one has ended."""
    x = torch.zeros((2048, 2048), dtype=torch.int32, device="cuda")
    last_first = torch.arange(2047, -1, -1, device="cuda")
    torch.cuda._sleep(100_000_000)  # so that the launches queue up
    for _ in range(300):
        x = rf.get_rows(x, last_first, post=lambda y: y + 1)
    assert (x == 300).all()


def test_side_stream_and_no_waiting(cuda):
    args, stream = arguments(50_000), torch.cuda.Stream()
    fresh = torch.randn_like(args[0])
    expected = everything_large(fresh, *args[1:])
    with torch.cuda.stream(stream):
        everything_large(*args)  # fills this stream's memory pool
        rf.get_rows(args[0], [1, 2])
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        args[0].copy_(fresh)
        results = everything_large(*args)
        rf.get_rows(args[0], [1, 2])
        assert not stream.query()
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_numpy_types_lists_and_changing_numbers_in_one_graph():
    def function(x, decay):
        rows = rf.get_rows(x, [0, 2])
        return rf.sum(rows, 1, out_dtype=np.float16), rf.linear_recurrence(decay, x, 1)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 3, requires_grad=True)
    for decay in (0.9, 0.5, 0.25):
        torch.testing.assert_close(compiled(x, decay), function(x, decay))


def test_tracers_never_take_a_result_for_a_constant():
    def function(x):
        return rf.rms_norm(x * 2) + 1

    first, second = torch.randn(2, 4, 3)
    function(first)
    torch.testing.assert_close(make_fx(function)(first)(second), function(second))
    with pytest.raises(TypeError, match=r"torch\.export"):
        torch.jit.trace(function, first)


def test_tables_are_repacked_and_sliced_in_one_graph():
    def function(table):
        planar = table.with_layout("planar")
        parts = planar, planar[1:7:2], planar[::-1], planar[-1], table[2:5], table[3]
        return [rf.dequantize(part) for part in parts], planar.with_layout("blocks")

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    (parts, blocks), values = compiled(TABLE), GOLDEN["Q4_K.f32"][:8]
    expected = values, values[1:7:2], values[::-1], values[-1], values[2:5], values[3]
    assert all(np.array_equal(a.cpu(), b) for a, b in zip(parts, expected, strict=True))
    assert blocks.layout == "blocks" and torch.equal(blocks.data, TABLE.data)


def test_compiled_layers_keep_their_kernels_and_strides():
    layers = [rowfold.nn.LayerNorm(4), rowfold.nn.RMSNorm(4), rowfold.nn.GroupNorm(2, 4)]
    layers = [layer.to(DEVICE) for layer in layers]

    def function(x):
        return [layer(x).view(-1) for layer in layers]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for rows, stance in ((3, "default"), (5, "fail_on_recompile")):
        x = torch.randn(rows, 4, 4, device=DEVICE).transpose(1, 2)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), function(x))
    assert counter.graphs[-1].code.count("_in_graph(") == 3
    assert str(torch.export.export(layers[0], (x,)).graph).count("rowfold.call") == 1
