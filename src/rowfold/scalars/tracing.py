"""Run a Python function once on proxies, and keep what it did as a small hashable graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rowfold.scalars.complexes import flatten, to_type, unflatten
from rowfold.scalars.values import Proxy, Scalar, Scope, Value, promoted_type, scope_of
from rowfold.support.dtypes import DType, real_part


class FormulaNode(NamedTuple):
    op: str  # a primitive, or one of: input, constant, call, and what a format reads
    dtype: DType
    args: tuple[int, ...] = ()  # the numbers of earlier nodes
    detail: Any = None  # an input's position, a constant's bytes, or what is called or read


class Argument(NamedTuple):
    dtype: DType
    weak: bool = False


@dataclass(frozen=True, repr=False)
class Bound:
    """A function with its first arguments given, which can stand in a kernel's cache key."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def __call__(self, *args: Any) -> Any:
        return self.function(*self.args, *args)

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}{self.args}"


def bound(function: Callable[..., Any], *args: Any) -> Bound:
    return Bound(function, args)


@dataclass(frozen=True)
class Formula:
    """A traced function: its nodes in order, those that it returns, and the types of its results."""

    nodes: tuple[FormulaNode, ...]
    outputs: tuple[int, ...]
    dtypes: tuple[DType, ...]
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.nodes, self.outputs)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.nodes, self.outputs, self.dtypes)  # a hash holds in one process only

    def __call__(self, *args: Scalar) -> tuple[Scalar, ...]:
        """Do it all again in the scope of `args`: the traced ones, then any hoisted constants."""
        values = self.evaluate(*args)
        return unflatten((values[output] for output in self.outputs), self.dtypes)

    def pruned(self) -> tuple[Formula, list[int]]:
        """Without what its results do not need, and the inputs that it still takes."""
        needed = set(self.outputs)
        for number in reversed(range(len(self.nodes))):
            needed.update(self.nodes[number].args if number in needed else ())
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        nodes, inputs = [], list[int]()
        for node in (self.nodes[old] for old in numbers):
            if node.op == "input":
                inputs.append(node.detail)
                node = node._replace(detail=len(inputs) - 1)
            nodes.append(node._replace(args=tuple(numbers[arg] for arg in node.args)))
        return Formula(tuple(nodes), tuple(numbers[n] for n in self.outputs), self.dtypes), inputs

    def evaluate(self, *args: Scalar) -> list[Value]:
        """The value of every node."""
        scope, inputs = scope_of(*args), flatten(args)
        values: list[Value] = []
        for node in self.nodes:
            if node.op == "input":
                values.append(inputs[node.detail].astype(node.dtype))
            else:
                values.append(replay(scope, node, [values[arg] for arg in node.args]))
        return values


Function = Bound | Formula


def replay(scope: Scope, node: FormulaNode, args: Sequence[Value]) -> Value:
    if node.op == "constant":
        return scope.constant(np.frombuffer(node.detail, node.dtype)[0], node.dtype)
    if node.op == "call":
        return scope.call(node.detail.function, *args)
    return scope.apply(node.op, node.dtype, *args)


class Tracer(Scope):
    """With `hoist`, constants become further inputs, so a new value compiles nothing.

    Integers among `literals` stay, since the compiler makes much of a known divisor or shift.
    """

    def __init__(self, hoist: bool = False, literals: Container[Any] = ()) -> None:
        self.hoist, self._literals = hoist, literals
        self.nodes: dict[FormulaNode, int] = {}
        self.inputs = 0
        self.constants: list[float] = []
        self.narrowed: list[tuple[int, DType]] = []  # Python integers, and the types they must fit

    def record(
        self, op: str, dtype: DType, args: Sequence[Value] = (), detail: Any = None
    ) -> Value:
        if any(arg.scope is not self for arg in args):
            raise TypeError("a formula used a traced value that was kept from another call")
        node = FormulaNode(op, dtype, tuple(arg.ref for arg in args), detail)
        return Value(self, dtype, self.nodes.setdefault(node, len(self.nodes)))

    def input(self, dtype: DType, weak: bool = False) -> Scalar:
        if dtype.kind == "c":
            return unflatten([self.input(real_part(dtype)) for _ in range(2)], [dtype])[0]
        value = self.record("input", dtype, detail=self.inputs)
        self.inputs, value.weak = self.inputs + 1, weak
        return value

    def constant(self, number: Any, dtype: DType) -> Value:
        if self.hoist and dtype.kind == "f":
            self.constants.append(float(number))
            return self.input(dtype)
        if self.hoist and dtype.kind in "iu" and int(number) not in self._literals:
            self.constants.append(int(np.asarray(number, dtype).astype(np.int64)))
            return self.input(dtype)
        # As bytes, which tell -0.0 from 0.0 and make NaN equal itself.
        return self.record("constant", dtype, detail=np.asarray(number, dtype).tobytes())

    def apply(self, op: str, dtype: DType, *args: Value) -> Value:
        if op == "cast" and args[0].weak and args[0].dtype.kind in "iu" and dtype.kind in "iu":
            self.narrowed.append((args[0].ref, dtype))
        return self.record(op, dtype, args)

    def call(self, function: Callable[..., Value], *args: Value) -> Value:
        return self.record("call", args[0].dtype, args, Bound(function))

    def finish(self, results: Sequence[Scalar]) -> Formula:
        scalars: list[Scalar] = [
            result if isinstance(result, Proxy) else to_type(self, result, promoted_type(result))
            for result in results
        ]
        outputs = tuple(part.ref for part in flatten(scalars))
        return Formula(tuple(self.nodes), outputs, tuple(scalar.dtype for scalar in scalars))
