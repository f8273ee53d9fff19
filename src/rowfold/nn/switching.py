"""Subclasses that run a recognised layer on the kernels, so that type checks on it still hold."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rowfold.nn.recognition import Reading, recognize
from rowfold.nn.serving import device_type, parameter
from rowfold.nn.terms import UnrecognizedError

_classes: dict[tuple[type, int], type] = {}


class _Switched(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        original = next(filter(None, map(original_class, type(self).__mro__)))
        return _blank, (original,), self.__getstate__()


def _blank(original: type) -> nn.Module:
    """Pickles call this. The layer is recognised anew, since its class may have changed since."""
    return object.__new__(_subclass(original, None))


def _restore(layer: nn.Module, state: Any) -> None:
    blank = type(layer)
    layer.__class__ = original = original_class(blank)
    layer.__setstate__(state)
    try:
        kind = switched_class(layer)
    except UnrecognizedError:
        kind = original
    layer.__class__ = blank
    set_class(layer, kind)


def _forward(original: Any, reading: Reading | None) -> Any:
    def unread(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return original.forward(self, *args, **kwargs)

    if reading is None:
        return unread
    recipe, guards, results = reading
    (first, second), absent = recipe.tensors, torch.float32
    keyword = original.forward.__code__.co_varnames[1]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) + len(kwargs) == 1 and (args or keyword in kwargs) and guards.hold(self):
            x = args[0] if args else kwargs[keyword]
            weight = None if first is None else parameter(self, first)
            other = None if second is None else parameter(self, second)
            present = (weight is None, other is None) == (first is None, second is None)
            if present and recipe.fits(x, weight, other):
                device = device_type(x)
                setting = (
                    x.dtype,
                    absent if weight is None else weight.dtype,
                    absent if other is None else other.dtype,
                    device if torch.is_autocast_enabled(device) else None,
                )
                if setting in results:
                    return recipe.run(self, x, weight, other, results[setting])
        return original.forward(self, *args, **kwargs)

    forward.__wrapped__ = original.forward  # type: ignore[attr-defined]  # for its signature
    return forward


def _subclass(original: type, reading: Reading | None) -> type:
    key = original, id(reading)  # readings are kept for good
    if key not in _classes:
        members = {"forward": _forward(original, reading), "__module__": __name__}
        if reading is None:
            members["__setstate__"] = _restore
        _classes[key] = type(original.__name__, (_Switched, original), members)
    return _classes[key]


def switched_class(layer: nn.Module) -> type:
    """Raises `UnrecognizedError` with the reason if there is none."""
    kind, reading = type(layer), recognize(layer)
    if any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
        raise UnrecognizedError("its class runs code for each new subclass")
    return _subclass(kind, reading)


def original_class(kind: type) -> Any:
    """None for a class that was not made here, such as a later subclass of one that was."""
    return kind.__bases__[1] if kind.__bases__[0] is _Switched else None


def is_switched(layer: nn.Module) -> bool:
    return isinstance(layer, _Switched)


def set_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper that has kept the layer's bound `forward`, as accelerate's do, gets the new one."""
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == MethodType(type(layer).forward, layer):
            vars(layer)[name] = MethodType(kind.forward, layer)
    layer.__class__ = kind
