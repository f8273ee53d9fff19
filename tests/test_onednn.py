"""oneDNN's own outputs, with its post-ops written as formulas."""

import json
import operator
from pathlib import Path

import numpy as np
import pytest
from devices import BF16, host, wide

import rowfold as rf
from rowfold import math as m

DATA = np.load(Path(__file__).parent / "data" / "onednn_golden.npz")
CASES = json.loads(str(DATA["cases"]))
TYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": BF16,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
PLAIN = {"max": rf.max, "min": rf.min, "sum": rf.sum, "mul": rf.prod, "mean": rf.mean}
ELTWISE = {
    "relu": lambda v, a, b: m.relu(v, a),
    "linear": lambda v, a, b: a * v + b,
    "clip": m.clip,
    "clip_v2": m.clip,
    "hardswish": m.hardswish,
    "hardsigmoid": m.hardsigmoid,
    "gelu_tanh": lambda v, a, b: m.gelu(v, approximate="tanh"),
    "gelu_erf": lambda v, a, b: m.gelu(v),
    "logistic": lambda v, a, b: m.sigmoid(v),
    "swish": lambda v, a, b: m.swish(v, a),
    "elu": lambda v, a, b: m.elu(v, a),
    "pow": lambda v, a, b: a * v**b,
    "soft_relu": lambda v, a, b: m.softplus(v, a),
}
BINARY = {"div": operator.truediv, "max": m.maximum, "min": m.minimum}


def array(key, kind):
    return DATA[key].view(BF16) if kind == "bf16" else DATA[key]


def apply(step, v, operands):
    if step["kind"] == "sum":
        return v + step["scale"] * (next(operands) * np.float32(1) - step["zero_point"])
    name = step["alg"]
    if step["kind"] == "eltwise":
        return (
            ELTWISE[name](v, step["alpha"], step["beta"])
            if name in ELTWISE
            else getattr(m, name)(v)
        )
    other = next(operands)
    if name == "select":
        return m.where(next(operands), v, other)
    return (BINARY.get(name) or getattr(operator, name))(v, other) * np.float32(1)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["id"]))
def test_golden(device, case):
    expected = array(case["dst"], case["dst_dtype"])
    before = (
        array(case["dst_init"], case["dst_dtype"]) if case["dst_init"] else np.zeros_like(expected)
    )
    out, operands = device(before.copy()), []
    for step in case["post_ops"]:
        sources = [
            device(array(step[s], step[f"{s}_dtype"])) for s in ("src1", "src2") if s in step
        ]
        operands += [out] if step["kind"] == "sum" else sources

    def post(v, *rest):
        rest = iter(rest)
        for step in case["post_ops"]:
            v = apply(step, v, rest)
        return v

    x, algorithm = device(array(case["src"], case["src_dtype"])), case["alg"]
    options = {"keepdims": True, "out": out, "post": post, "operands": operands}
    if algorithm not in PLAIN:
        mode, root = "max" if algorithm.endswith("max") else "add", "power" not in algorithm
        options |= {"ord": case["p"], "eps": case["eps"], "eps_mode": mode, "root": root}
    PLAIN.get(algorithm, rf.vector_norm)(x, tuple(case["axes"]), **options)
    assert host(out).dtype == TYPES[case["dst_dtype"]]
    np.testing.assert_allclose(wide(out), wide(expected), rtol=case["rtol"], atol=case["atol"])


def test_all_cases_are_there():
    assert len(CASES) == 66
