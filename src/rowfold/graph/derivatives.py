"""Differentiates a traced formula, backwards through its graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rowfold.numerics import elementary
from rowfold.numerics import math as m
from rowfold.scalars.tracing import Formula, FormulaNode
from rowfold.scalars.values import Scalar, Value, nearest_integer, select


def _extreme(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Equals share the gradient, as in PyTorch."""
    share = select(a == b, 0.5 * g, g)
    return select((a == y) | (y != y), share, 0), select((b == y) | (y != y), share, 0)


def _power(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return select(b == 0, 0, g * b * m.pow(a, b - 1)), select(
        (a == 0) & (b >= 0), 0, g * y * m.log(a)
    )


# From the gradient of a node, its value and its arguments, to the gradients of the arguments.
_RULES: dict[Any, Callable[..., Sequence[Scalar]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "rem": lambda g, y, a, b: (g, -g * nearest_integer((a - y) / b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * elementary.sign(a),),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "cast": lambda g, y, a: (g,),
    "where": lambda g, y, c, a, b: (None, select(c, g, 0), select(c, 0, g)),
    "minimum": _extreme,
    "maximum": _extreme,
    "bitcast": lambda g, y, a: (None,),
    "round": lambda g, y, a: (None,),
    "floor": lambda g, y, a: (None,),
    "ceil": lambda g, y, a: (None,),
    "sin": lambda g, y, a: (g * m.cos(a),),
    "cos": lambda g, y, a: (-g * m.sin(a),),
    elementary.exp: lambda g, y, a: (g * y,),
    elementary.expm1: lambda g, y, a: (g * m.exp(a),),
    elementary.log: lambda g, y, a: (g / a,),
    elementary.log1p: lambda g, y, a: (g / (1 + a),),
    elementary.tanh: lambda g, y, a: (g * (1 - y * y),),
    elementary.erf: lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * m.exp(-a * a),),
    elementary.pow: _power,
}
_RULES[elementary.tame_quotient] = _RULES["div"]
_RULES[elementary.falling_exp] = _RULES[elementary.exp]


def value(formula: Formula, *args: Scalar) -> Scalar:
    return formula(*args)[0]


def gradient(formula: Formula, which: int, grad: Value, *args: Scalar) -> Scalar:
    """The gradient of input number `which`, given that of the formula's one real result."""
    values, nodes = formula.evaluate(*args), formula.nodes
    grads = {formula.outputs[0]: grad.astype(formula.dtypes[0])}
    for number in reversed(range(len(nodes))):
        node: FormulaNode = nodes[number]
        if node.op == "input" and node.detail == which and number in grads:
            return grads[number]
        if number in grads and node.args:
            rule = _RULES[node.detail.function if node.op == "call" else node.op]
            shares = rule(grads[number], values[number], *(values[arg] for arg in node.args))
            for arg, share in zip(node.args, shares, strict=True):
                if share is not None and nodes[arg].dtype.kind == "f":
                    # A branch that was not taken, or a saturated one, may have an infinite slope.
                    share = select(grads[number] == 0, 0, share).astype(nodes[arg].dtype)
                    grads[arg] = grads[arg] + share if arg in grads else share
    return grad.scope.constant(0, grad.dtype)
