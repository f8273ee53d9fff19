"""What each page's examples must give, computed without rowfold.

A check gets the page's variables, and `result`, which compares a value that the page computed
with the expected one. It goes by the variable's name, or by "" for a bare expression, and takes
those of one name in the page's order.
"""

import gguf
import numpy as np
import torch
from devices import wide
from references import norm
from scipy import signal, special, stats
from tiny_models import original

STEP = {"rtol": 0, "atol": 0.501}  # for what is rounded to integers


def stored(name="token_embd.weight"):
    (tensor,) = (t for t in gguf.GGUFReader("model.gguf").tensors if t.name == name)
    return wide(gguf.dequantize(tensor.data, tensor.tensor_type))


def discounted(rewards, factor):
    return signal.lfilter([1], [1, -factor], wide(rewards)[:, ::-1])[:, ::-1]


def silu(x):
    return wide(x) * special.expit(wide(x))


def largest(x):
    return abs(x).max(-1, keepdims=True)


def assert_gradients(leaves, function):
    copies = [leaf.detach().double().requires_grad_() for leaf in leaves]
    function(*copies).sum().backward()
    for leaf, copy in zip(leaves, copies, strict=True):
        torch.testing.assert_close(leaf.grad, copy.grad.float(), rtol=1e-4, atol=1e-4)


def torch_rms_norm(x, weight=None, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def readme(page, result):
    rows = wide(gguf.dequantize(page.table.data[[1, 2, 3]], gguf.GGMLQuantizationType.Q4_0))
    y = norm("rms_norm", rows)
    result("q", y / largest(y) * 127, **STEP)
    result("scale", largest(y) / 127)
    result("x", rows)
    result("spread", rows.var(0))
    result("returns", discounted(rows, 0.99))


def dask(page, result):
    known = page.temperature.compute()
    result("mean", known.mean("time"))
    result("spread", known.std("time", ddof=1))
    result("rolling", known.rolling(time=30, min_periods=1).mean())
    result("degree_days", (known - 10).cumsum("time"))
    result("climatology", known.groupby("time.month").mean())
    result("monthly", known.resample(time="MS").mean())
    result("series", np.average(known.mean("lon"), 1, page.weights[:, 0]))


def formulas(page, result):
    result("half", page.x)


def fusion(page, result):
    x, skip = wide(page.x), wide(page.skip)
    y = norm("rms_norm", x + skip)
    result("q", y / largest(y) * 127, **STEP)
    result("scale", largest(y) / 127)
    result("total", x + skip)
    assert_gradients(page.leaves, lambda x, gate, w: torch_rms_norm(x * gate * gate.sigmoid(), w))
    for name, function in {"mean": np.mean, "std": np.std, "low": np.min, "high": np.max}.items():
        result(name, function(x, 0))
    random = np.random.default_rng(0)
    random.standard_normal((2, 64, 256), np.float32)
    result("average", np.average(x, 0, random.random(64, np.float32)))
    result("similarity", (norm("l2_norm", x) * norm("l2_norm", skip)).sum(-1))
    result("sentences", norm("l2_norm", x.reshape(4, 16, 256).mean(1)))
    result("weights", special.softmax(np.where(np.tri(64), x[:, :64] / 128**0.5, -np.inf), -1))
    result("nats", stats.entropy(special.softmax(x / 0.7, -1), axis=-1))
    groups = (silu(x) * skip).reshape(64, 2, 128)
    result("values", (groups / largest(groups) * 448).reshape(x.shape), rtol=1 / 16, atol=2**-10)
    result("scales", largest(groups)[..., 0] / 448)
    result("normalized", norm("layer_norm", discounted(x, 0.99), eps=1e-8))
    result("hidden", norm("rms_norm", stored()[[5, 1, 9]]))


def groups(page, result):
    filled = page.sales.price.fillna(0).groupby(page.sales.shop)
    np.testing.assert_array_equal(page.sales.so_far, filled.cumsum())
    prices = page.sales.dropna().groupby("shop").price
    assert page.dearest.index.tolist() == prices.idxmax().tolist()

    def attend(nodes):
        scores = (nodes[page.target] * nodes[page.source]).sum(-1, keepdim=True) / 32**0.5
        edges = (page.target == node for node in range(len(nodes)))
        return sum((scores[e].softmax(0) * nodes[page.source[e]]).sum() for e in edges)

    assert_gradients([page.nodes], attend)


def models(page, result):
    tokens = original("llama-q8_0").generate(**page.inputs, max_new_tokens=8)[0]
    assert page.printed == page.tokenizer.decode(tokens) + "\n"
    plain = page.peft.PeftModel.from_pretrained(
        original("llama-q8_0"), "adapter", is_trainable=True
    )
    plain(**page.inputs, labels=page.inputs["input_ids"]).loss.backward()
    got, expected = (
        {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        for model in (page.tuned, plain)
    )
    assert expected
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def norms(page, result):
    x, skip = wide(page.x), wide(page.skip)
    result("y", norm("rms_norm", x))
    result("y", norm("rms_norm", x + skip))
    result("total", x + skip)
    result("gated", norm("layer_norm", x) * silu(skip))
    result("codes", np.clip(norm("rms_norm", x) * 32, -128, 127), **STEP)
    leaves = [torch.tensor(wide(array), requires_grad=True) for array in (x, page.weight)]
    dx, dweight = torch.autograd.grad(torch_rms_norm(*leaves).sum(), leaves)
    result("dx", dx)
    result("dweight", dweight)


def pytorch(page, result):
    plain = page.transformers.LlamaForCausalLM(page.config)
    plain.load_state_dict(page.model.state_dict())
    (loss := plain(page.ids, labels=page.ids).loss).backward()
    torch.testing.assert_close(page.result.loss, loss)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (page.model, plain)))
    y = norm("rms_norm", page.batch)
    result("per_sample", np.cos(y) * y)
    result("", np.full((8, 8), 0.5))


def reductions(page, result):
    x = wide(page.x)
    result("", x.var((0, 2, 3), ddof=1))
    result("", x.mean(1, where=x > 0, keepdims=True))
    result("", x.mean((2, 3)).clip(0) * 100, **STEP)
    result("", x.sum(0))


def scans(page, result):
    result("best", [[3, 1, 4], [3, 5, 9]])
    result("where", [[0, 0, 0], [0, 1, 1]])
    result("returns", discounted(page.x, 0.99))


def tables(page, result):
    table = stored()
    result("rows", table[[[1, 2], [3, 4]]], rtol=1e-3)
    result("sentences", [table[1:4].mean(0), table[4]])
    result("first_ten", table[:10])
    assert page.small.data.shape == (1000, 432)
    error = gguf.dequantize(page.small.data, gguf.GGMLQuantizationType.Q4_K) - page.embeddings
    assert error.std() < 0.08
    result("logits", [table.sum(1)] * 2)
    result("candidates", table[[7, 3, 5]].sum(1))


def twins(page, result):
    result("", np.ones((2, 64)))


def windows(page, result):
    trend = [np.nanmean(page.prices[max(end - 3, 0) : end]) for end in range(1, 7)]
    result("", page.prices / trend - 1)
