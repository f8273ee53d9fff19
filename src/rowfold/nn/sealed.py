"""Runs a layer's `forward` sealed off from the process, to learn all that it depends on.

The code gets stand-ins for its input, for `self` and for its globals, so it can change nothing. Each
flag or function that it reads becomes a guard, and it is refused whatever no guard could watch.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rowfold.nn import terms
from rowfold.nn.serving import parameter
from rowfold.nn.terms import Opaque, Setting, StandIn, UnrecognizedError, refuse

_MISSING = object()
_TORCH = (torch, nn, nn.functional)
_WRITES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE_")


class Guards(NamedTuple):
    """What a run took for granted."""

    flags: tuple[tuple[str, Any], ...]  # the layer's attributes, with their values
    numbers: tuple[str, ...]  # those that may be any float
    methods: tuple[str, ...]  # those that must come from its class
    shared: tuple[tuple[Any, str, Any], ...]  # attributes of classes and of Python modules
    functions: tuple[tuple[str, Any], ...]  # the layer's attributes that are PyTorch's functions

    def hold(self, layer: nn.Module) -> bool:
        for name, value in self.flags:
            found = parameter(layer, name)
            if type(found) is not type(value) or found != value:
                return False
        for name in self.numbers:
            if not isinstance(getattr(layer, name), float):
                return False
        for name in self.methods:
            if name in layer.__dict__:
                return False
        for name, parts in self.functions:
            if _parts(getattr(layer, name)) != parts:
                return False
        for owner, name, value in self.shared:  # noqa: SIM110  (a generator takes twice as long)
            if getattr(owner, name, None) is not value:
                return False
        return True


def _parts(function: Any) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """The function, arguments and keywords of what may be a `partial`."""
    if type(function) is partial:
        return function.func, function.args, tuple(function.keywords.items())
    return function, (), ()


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


@cache
def _hidden_behaviour(code: CodeType) -> str | None:
    """What the code may do that no stand-in would notice."""
    if code.co_exceptiontable:
        return "has a try or with statement"
    previous = ""
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name.startswith(_WRITES):
            return "has a side effect"
        if name == "MAKE_FUNCTION":
            return "defines a function"
        if name == "IS_OP" and previous != "LOAD_CONST":
            return "compares identities"
        previous = name
    return None


class _Namespace(Opaque):
    """Stands for a layer, a class or a module."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)


class _Globals(dict[str, Any]):
    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name)


class SealedRuns:
    """Runs of one layer in any settings, and what they read."""

    functions = terms.FUNCTIONS  # those of PyTorch that it knows, and what stands for each

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._self = layer, _Namespace(self._of_layer)
        self._flags, self._shared = dict[str, Any](), dict[tuple[Any, str], Any]()
        self._numbers, self._methods = set[str](), set[str]()
        self._functions, self.tensors = dict[str, Any](), set[str]()

    def guards(self) -> Guards:
        shared = tuple((*place, value) for place, value in self._shared.items())
        numbers, methods = tuple(sorted(self._numbers)), tuple(sorted(self._methods))
        flags, functions = tuple(self._flags.items()), tuple(self._functions.items())
        return Guards(flags, numbers, methods, shared, functions)

    def run(self, setting: Setting, other: str | None = None) -> tuple[Any, torch.dtype | None]:
        """The result's term and dtype. `other` names the tensor whose dtype is `setting.other`."""
        self._setting, self._other = setting, other
        result = self.follow(StandIn(terms.Input(), setting.input, setting))
        if type(result) is not StandIn:
            refuse("does not return one tensor")
        return result._term, result._dtype

    def follow(self, x: Opaque) -> Any:
        """What `forward` returns for this stand-in."""
        kind = type(self._layer)
        if (kind.__getattr__, kind.__getattribute__) != (
            nn.Module.__getattr__,
            nn.Module.__getattribute__,
        ):
            refuse("has its own way of finding attributes")
        forward = self._of_class(kind, "forward")
        code = forward.__code__
        variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if code.co_argcount != 2 or code.co_kwonlyargcount or variadic:
            refuse("takes more than one argument")
        try:
            return forward(self._self, x)
        except UnrecognizedError:
            raise
        except Exception as error:  # a stand-in lacks most of a tensor, and the code is anyone's
            refuse(f"cannot be followed ({type(error).__name__}: {error})")

    def _of_layer(self, name: str) -> Any:
        layer = self._layer
        in_class = inspect.getattr_static(type(layer), name, None)
        if hasattr(in_class, "__get__"):
            if name in vars(layer):
                refuse(f"uses self.{name}, which has been replaced")
            self._methods.add(name)
            return partial(self._of_class(type(layer), name), self._self)
        value = getattr(layer, name, _MISSING)
        if isinstance(value, Tensor):
            self.tensors.add(name)
            setting = self._setting
            dtype = setting.other if name == self._other else setting.weight
            return StandIn(terms.Parameter(name), dtype, setting)
        if isinstance(value, float):
            self._numbers.add(name)
            return StandIn(terms.Number(name), None, self._setting)
        function, args, keywords = parts = _parts(value)
        if any(function is known for known in self.functions) and _is_constant((args, keywords)):
            self._functions[name] = parts
            return partial(self.functions[function], *args, **dict(keywords))
        if not _is_constant(value):
            refuse(f"uses self.{name}")
        return self._flags.setdefault(name, value)

    def _of_class(self, kind: type, name: str) -> FunctionType:
        function = inspect.getattr_static(kind, name, None)
        if type(function) is not FunctionType:
            refuse(f"uses {kind.__name__}.{name}")
        self._shared[kind, name] = function
        return self._sealed(function)

    def _super(self, kind: type | None, *arguments: Any) -> _Namespace:
        order = type(self._layer).__mro__
        if arguments or kind is None:
            refuse("passes arguments to super")

        def read(name: str) -> Any:
            owner = next(base for base in order[order.index(kind) + 1 :] if name in vars(base))
            return partial(self._of_class(owner, name), self._self)

        return _Namespace(read)

    def _of_module(self, module: ModuleType, name: str) -> Any:
        value = vars(module).get(name, _MISSING)
        if any(value is known for known in _TORCH):
            return _Namespace(partial(self._of_module, value))
        if isinstance(value, type) and issubclass(value, nn.Module):
            return _Namespace(partial(self._of_class, value))
        if callable(value) and value in self.functions:
            return self.functions[value]
        if module in _TORCH:
            return value if isinstance(value, torch.dtype) else refuse(f"uses {name}")
        if type(value) is not FunctionType and not _is_constant(value):
            refuse(f"uses {name}")
        self._shared[module, name] = value
        return self._sealed(value) if type(value) is FunctionType else value

    def _sealed(self, function: FunctionType) -> FunctionType:
        code, module = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
        if behaviour := _hidden_behaviour(code):
            refuse(behaviour)
        if set(code.co_freevars) - {"__class__"}:
            refuse("is decorated, or reads an enclosing function's variables")
        if module is None or vars(module) is not function.__globals__:
            refuse("belongs to no module")
        if not _is_constant(function.__defaults__) or function.__kwdefaults__:
            refuse("has a default that may change")
        kind = function.__closure__[0].cell_contents if function.__closure__ else None

        def read(name: str) -> Any:
            return partial(self._super, kind) if name == "super" else self._of_module(module, name)

        closure = None if kind is None else (CellType(Opaque()),)
        return FunctionType(code, _Globals(read), None, function.__defaults__, closure)
