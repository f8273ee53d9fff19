"""Finds stand-ins that a body stored outside itself, and puts back what was there.

The places that it could store to are noted before it runs: the globals, cells and attributes that
its code names, or that of the functions among them, and the containers in those.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from rowfold.fusion.trace import StandIn

_MOST_ITEMS = 64  # of a container, that are searched for more places; each costs time on each trace
_DEEPEST = 4  # containers and objects around a stored stand-in
_LIBRARIES = {*sys.stdlib_module_names, "rowfold", "numpy", "torch", "jax", "cupy", "scipy"}
# What a call of an object reaches, and where `nn.Module` keeps attributes.
_IMPLIED_NAMES = ("__call__", "forward", "function", "_buffers", "_modules")
_CONTAINERS = (dict, list, set, deque)
_UNSET = object()


class _Place(NamedTuple):
    label: str
    contents: Callable[[], list[Any]]
    before: list[Any]
    restore: Callable[[], Any]


@lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(c) for c in code.co_consts if type(c) is CodeType)
    texts = (c for c in code.co_consts if type(c) is str and c.isidentifier())  # for `setattr`
    return frozenset(code.co_names).union(texts, *inner)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _items(container: Any) -> list[Any]:
    return [*(dict.values(container) if isinstance(container, dict) else container)]


def _refill(container: Any, old: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(old)


def _holds_stand_in(value: Any, depth: int = _DEEPEST) -> bool:
    kind = type(value)
    if issubclass(kind, StandIn):
        return value._trace.is_open
    if not depth or issubclass(kind, type | ModuleType):
        return False
    inside = _items(value) if issubclass(kind, (*_CONTAINERS, tuple)) else _items(_own(value))
    return any(_holds_stand_in(item, depth - 1) for item in inside)


def _own(value: Any) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ else {}


class Surroundings:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._places: dict[Any, _Place] = {}
        self._names, known = set(_IMPLIED_NAMES), 0
        while known < len(self._names):  # a function that is met late may name more attributes
            known, seen = len(self._names), dict[int, Any]()
            pending = deque(("an argument", root) for root in roots)
            while pending:
                label, value = pending.popleft()
                if id(value) not in seen:
                    seen[id(value)] = value
                    pending += self._visit(label, value)

    def _visit(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Notes the places in `value`, and yields what they hold."""
        kind = type(value)
        if issubclass(kind, StandIn):
            return
        if kind is FunctionType:
            if _is_users(value.__globals__.get("__name__")):
                yield from self._visit_function(value)
        elif kind is MethodType:
            yield from ((label, value.__func__), (label, value.__self__))
        elif issubclass(kind, partial):
            yield from ((label, part) for part in (value.func, value.args, value.keywords))
        elif issubclass(kind, (*_CONTAINERS, tuple)):
            items = _items(value)
            if not issubclass(kind, tuple) and id(value) not in self._places:
                restore = partial(_refill, value, dict(value) if isinstance(value, dict) else items)
                self._places[id(value)] = _Place(label, partial(_items, value), items, restore)
            yield from ((label, item) for item in islice(items, _MOST_ITEMS))
        elif issubclass(kind, type):
            for base in (base for base in value.__mro__ if _is_users(base.__module__)):
                changes = partial(setattr, base), partial(delattr, base)
                yield from self._entries(base, vars(base), self._names, *changes)
        elif not issubclass(kind, ModuleType) or _is_users(value.__name__):
            yield from self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, scope = function.__code__, function.__globals__
        self._names |= _names_in(code)
        yield from self._entries(scope, scope, _names_in(code), scope.__setitem__, scope.pop)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield self._attribute(name, cell, CellType.cell_contents)
        yield "a default", (function.__defaults__, function.__kwdefaults__)

    def _visit_object(self, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value).__dictoffset__:
            own = vars(value)
            yield from self._entries(own, own, self._names, own.__setitem__, own.pop)
        if _is_users(type(value).__module__):
            yield "a class", type(value)
            for name in self._names:
                if type(slot := getattr(type(value), name, None)) is MemberDescriptorType:
                    yield self._attribute(name, value, slot)

    def _entries(
        self, owner: Any, entries: Any, names: Iterable[str], write: Any, delete: Any
    ) -> Iterator[tuple[str, Any]]:
        for name in names:
            if (id(owner), name) not in self._places:
                self._note(name, owner, partial(entries.get, name, _UNSET), write, delete)
            if name in entries:
                yield f"`{name}`", entries[name]

    def _attribute(self, name: str, owner: Any, descriptor: Any) -> tuple[str, Any]:
        def read() -> Any:
            try:
                return descriptor.__get__(owner)
            except (AttributeError, ValueError):  # an empty slot, or cell
                return _UNSET

        write, delete = descriptor.__set__, descriptor.__delete__
        self._note(name, owner, read, lambda _, old: write(owner, old), lambda _: delete(owner))
        return f"`{name}`", read()

    def _note(self, name: str, owner: Any, read: Any, write: Any, delete: Any) -> None:
        old = read()
        restore = partial(delete, name) if old is _UNSET else partial(write, name, old)
        self._places[id(owner), name] = _Place(f"`{name}`", lambda: [read()], [old], restore)

    def check(self) -> None:
        """If a stand-in was stored, this undoes every change that it sees, and raises."""
        changed, culprit = [], None
        for place in self._places.values():
            now, old = place.contents(), [*map(id, place.before)]
            if [*map(id, now)] != old:
                changed.append(place)
                known = set(old)
                if any(id(item) not in known and _holds_stand_in(item) for item in now):
                    culprit = place.label
        if culprit is not None:
            for place in changed:
                place.restore()
            raise TypeError(
                f"storing a traced value outside the body (in {culprit}) cannot be part of a fused "
                "function; return it, and store it after the call"
            )
