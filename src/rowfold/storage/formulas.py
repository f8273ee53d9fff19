"""Formulas and users' monoids as lists and numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rowfold.numerics import elementary
from rowfold.numerics.monoids import Fold, users_fold
from rowfold.scalars.tracing import Bound, Formula, FormulaNode, Tracer
from rowfold.scalars.values import Value
from rowfold.support.dtypes import BOOL, DType, as_dtype, real_part

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": elementary.exp, "expm1": elementary.expm1, "log": elementary.log,
    "log1p": elementary.log1p, "tanh": elementary.tanh, "erf": elementary.erf, "pow": elementary.pow,
    "decay": elementary.decay, "falling_exp": elementary.falling_exp,
    "tame_quotient": elementary.tame_quotient, "sigmoid": elementary.sigmoid,
}  # fmt: skip
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_CASTS, _COMPARISONS = ("cast", "saturate", "bitcast"), ("lt", "le", "eq", "ne")
_ARITIES = {
    **dict.fromkeys((*_FUNCTIONS, *_CASTS), 1),
    **dict.fromkeys(("neg", "abs", "sqrt", "round", "floor", "ceil", "sin", "cos"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "quot", "rem", "minimum", "maximum", "pow"), 2),
    "tame_quotient": 2,
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", *_COMPARISONS), 2),
    **dict.fromkeys(("fma", "where"), 3),
}


def looked_up(table: Any, name: Any, what: str) -> Any:
    if name not in table:
        raise ValueError(f"unknown {what} {name!r}")
    return table[name]


def below(number: Any, end: int, what: str) -> int:
    if type(number) is not int or not 0 <= number < end:
        raise ValueError(f"there is no {what} {number!r}")
    return number


def _bits(raw: bytes) -> str:
    """Of each kind of number alike, NaNs and the sign of zero included. Bytes are little-endian."""
    return raw[::-1].hex()


def _raw(bits: str, dtype: DType) -> bytes:
    if len(raw := bytes.fromhex(bits)[::-1]) != dtype.itemsize:
        raise ValueError(f"{bits!r} are not the bits of a {dtype}")
    return raw


class _Spelling(Tracer):
    """Writes out the functions that have no stored name."""

    def call(self, function: Callable[..., Value], *args: Value) -> Value:
        return super().call(function, *args) if function in _NAMES else function(*args)


def formula_data(formula: Formula) -> dict[str, Any]:
    tracer = _Spelling()
    inputs = [tracer.input(node.dtype) for node in formula.nodes if node.op == "input"]
    formula = tracer.finish(formula(*inputs))

    def step(node: FormulaNode) -> list[Any]:
        if node.op in ("input", "constant"):
            detail = node.detail if node.op == "input" else _bits(node.detail)
            return [node.op, node.dtype.name, detail]
        name = _NAMES[node.detail.function] if node.op == "call" else node.op
        return [name, node.dtype.name, *node.args]

    return {
        "steps": [*map(step, formula.nodes)],
        "results": [*formula.outputs],
        "dtypes": [dtype.name for dtype in formula.dtypes],
    }


def _node(earlier: list[FormulaNode], name: str, dtype: DType, *args: Any) -> FormulaNode:
    if name == "constant":
        return FormulaNode(name, dtype, detail=_raw(args[0], dtype))
    if name == "input":
        inputs = sum(node.op == "input" for node in earlier)
        return FormulaNode(name, dtype, detail=below(args[0], inputs + 1, "input"))
    arity = looked_up(_ARITIES, name, "step")
    given = [earlier[below(arg, len(earlier), "step")].dtype for arg in args]
    wanted = [BOOL, dtype, dtype] if name == "where" else [dtype] * arity
    if name in (*_CASTS, *_COMPARISONS):
        wanted = given[:1] * arity
    if given != wanted or not given:
        raise ValueError(f"{name} of {[d.name for d in given]} cannot give {dtype}")
    if name in _FUNCTIONS:
        return FormulaNode("call", dtype, args, Bound(_FUNCTIONS[name]))
    return FormulaNode(name, dtype, args)


def formula_from(data: dict[str, Any]) -> Formula:
    nodes: list[FormulaNode] = []
    for name, dtype, *args in data["steps"]:
        nodes.append(_node(nodes, name, as_dtype(dtype, "a step"), *args))
    outputs = tuple(below(number, len(nodes), "step") for number in data["results"])
    dtypes = tuple(as_dtype(dtype, "a result") for dtype in data["dtypes"])
    parts = [real_part(d) for d in dtypes for _ in range(1 + (d.kind == "c"))]
    if parts != [nodes[number].dtype for number in outputs]:
        raise ValueError(f"a formula's results are not of the types {data['dtypes']}")
    return Formula(tuple(nodes), outputs, dtypes)


def monoid_data(fold: Fold) -> dict[str, Any]:
    monoid: Any = fold.accumulator
    return {
        "combine": formula_data(monoid.function),
        "identity": [[d.name, _bits(b)] for d, b in zip(monoid.dtypes, monoid.start, strict=True)],
        "commutative": bool(monoid.commutative),
        "elements": [dtype.name for dtype in fold.elements],
    }


def monoid_from(data: dict[str, Any]) -> Fold:
    state = tuple(as_dtype(dtype, "an identity") for dtype, _ in data["identity"])
    identity = tuple(
        np.frombuffer(_raw(bits, dtype), dtype).item()
        for (_, bits), dtype in zip(data["identity"], state, strict=True)
    )
    elements = tuple(as_dtype(dtype, "an element") for dtype in data["elements"])
    combine = formula_from(data["combine"])
    return users_fold(combine, identity, bool(data["commutative"]), elements, state)
