"""Users' formulas: traced again whenever anything that they can see may have changed."""

import dis
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from rowfold.numerics import math
from rowfold.scalars.tracing import Argument, Bound, Formula, Tracer, replay
from rowfold.scalars.values import HOST, Value
from rowfold.support.dtypes import DType

_PLAIN = frozenset((bool, int, str, type(None)))
FIXED_FUNCTIONS = {id(getattr(math, name)) for name in math.__all__}  # `rowfold.math` adds its own
_MODULES = ("rowfold", "rowfold.math")
_UNSAFE = ("IMPORT", "STORE_GLOBAL", "STORE_DEREF", "MAKE_FUNCTION")
_MOST_REMEMBERED = 1024


class Traced(NamedTuple):
    formula: Formula
    constants: tuple[float, ...]
    narrowed: tuple[tuple[int, DType], ...] = ()  # see `Tracer`
    operands: tuple[int | None, ...] = ()  # the node of each that is a real number

    def check_integers(self, operands: Sequence[Any]) -> None:
        """As in NumPy, a Python integer must fit the type that it meets."""

        def value(number: int) -> Value:
            node = self.formula.nodes[number]
            if node.op == "input" and number not in self.operands:
                inputs = sum(n.op == "input" for n in self.formula.nodes)
                return HOST.constant(self.constants[node.detail - inputs], node.dtype)
            if node.op == "input":
                return HOST.constant(operands[self.operands.index(number)], node.dtype)
            return replay(HOST, node, [value(arg) for arg in node.args])

        for number, dtype in self.narrowed:
            if not np.iinfo(dtype).min <= (got := int(value(number).ref)) <= np.iinfo(dtype).max:
                raise ValueError(f"operands: got {got} in post, expected it to fit {dtype}")


_remembered: dict[Hashable, Traced] = {}


@lru_cache(_MOST_REMEMBERED)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if the code can reach state other than through its closure and these names."""
    instructions = list(dis.get_instructions(code))
    attributes = {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if attributes - {"math", *math.__all__}:
        return None
    if any(i.opname.startswith(_UNSAFE) for i in instructions):
        return None
    return tuple({i.argval: None for i in instructions if i.opname == "LOAD_GLOBAL"})


def fingerprint(function: Any) -> Hashable | None:
    """All that decides what `function` does, or None unless that is numbers and `rf.math`."""
    if id(function) in FIXED_FUNCTIONS or type(function) is Bound:
        return function
    if type(function) is not FunctionType or function.__kwdefaults__:
        return None
    names = _globals_read(function.__code__)
    if names is None:
        return None
    seen = [function.__globals__.get(name, function) for name in names]
    try:
        seen += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a name that is not bound yet, which matters only if it is read
        return None
    parts: list[Any] = [function.__code__]
    for value in (*seen, *(function.__defaults__ or ())):
        if type(value) is float:
            parts.append((value.hex(),))
        elif type(value) in _PLAIN:
            parts.append((type(value), value))
        elif id(value) in FIXED_FUNCTIONS or any(value is sys.modules[name] for name in _MODULES):
            parts.append(value)
        else:
            return None
    return tuple(parts)


def trace_post(post: Callable[..., Any], arguments: tuple[Any, ...]) -> Traced:
    """Each of `arguments` is an `Argument`, or a tuple of them."""
    known = fingerprint(post)
    traced = _remembered.get((known, arguments))
    if traced is not None:
        return traced
    if not callable(post):
        raise TypeError(f"post: got {type(post).__name__}, expected a function")
    written = getattr(getattr(post, "__code__", None), "co_consts", ())
    tracer = Tracer(hoist=True, literals=(-1, 0, 1, *written))
    proxies = _proxies(tracer, arguments)
    result = _called(post, proxies)
    if result is None or isinstance(result, tuple | list):
        raise TypeError(f"post: returned {type(result).__name__}, expected one scalar")
    nodes = tuple(getattr(proxy, "ref", None) for proxy in proxies[1:])
    traced = Traced(tracer.finish([result]), tuple(tracer.constants), tuple(tracer.narrowed), nodes)
    return _remember(known, arguments, traced)


def trace_combine(combine: Callable[..., Any], state: Any) -> Formula:
    """`state` is an `Argument`, or a tuple of them."""
    known, combine_key = fingerprint(combine), ("combine", state)
    traced = _remembered.get((known, combine_key))
    if traced is None:
        tracer = Tracer()
        result = _called(combine, _proxies(tracer, (state, state)))
        wanted = None if isinstance(state, Argument) else len(state)
        got = len(result) if isinstance(result, tuple | list) else None
        if result is None or got != wanted:
            expected = "one scalar" if wanted is None else f"a tuple of {wanted}"
            raise TypeError(f"op: combine returned {type(result).__name__}, expected {expected}")
        formula = tracer.finish([result] if wanted is None else result)
        traced = _remember(known, combine_key, Traced(formula, ()))
    return traced.formula


def _called(formula: Callable[..., Any], proxies: Any) -> Any:
    try:
        return formula(*proxies)
    except TypeError as error:
        error.add_note("A formula gets stand-ins for scalars, on which operators and rf.math work.")
        raise


def _proxies(tracer: Tracer, arguments: Any) -> Any:
    if isinstance(arguments, Argument):
        return tracer.input(*arguments)
    return tuple(_proxies(tracer, argument) for argument in arguments)


def _remember(known: Hashable | None, arguments: Hashable, traced: Traced) -> Traced:
    if known is not None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[known, arguments] = traced
    return traced
