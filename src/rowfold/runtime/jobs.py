"""From a node with real arrays to its job. This runs once for each new layout."""

from __future__ import annotations

from typing import Any

from rowfold.graph.operation import Node, Role
from rowfold.planning.job import Job
from rowfold.planning.tables import Table
from rowfold.runtime.libraries import (
    HOST,
    LIBRARIES,
    NUMPY,
    SEQUENCES,
    Device,
    Library,
    as_numpy,
    device_of,
)

_WHOLE_ARRAYS = (Role.DATA, Role.TABLE, Role.OUT)  # a plain number there becomes an array


def common_place(node: Node) -> tuple[Library, Device]:
    """The library and device of the result. NumPy gives way to another library for ids."""
    places = [
        (name, LIBRARIES[type(array)].owner(array), device)
        for name, _, array in node.arrays()
        if array is not None and (device := device_of(array)) is not None
    ]
    first, library, device = places[0] if places else ("", NUMPY, HOST)
    for name, other_library, other in places:
        if other != device:
            raise ValueError(f"{name}: got an array on {other}, but {first} is on {device}")
        if name == "ids" and library is NUMPY:
            library = other_library
    return library, device


def with_sequences_converted(node: Node, library: Library, device: Device) -> Node | None:
    """With arrays in place of lists and the like; None if there are none."""
    arrays, converted = [], False
    for n, (name, role, array) in enumerate(node.arrays()):
        if array is None and (n == 0 or role is Role.PER_RESULT):
            raise TypeError(f"{name}: got None, expected an array")
        if array is not None and (
            LIBRARIES[type(array)] is SEQUENCES
            or (role in _WHOLE_ARRAYS and device_of(array) is None)
        ):
            if role is Role.OUT:
                raise TypeError(f"out: got {type(array).__name__}, expected an array")
            upload = lambda value, name=name: library.upload(as_numpy(value, name), device)  # noqa: E731
            array = (
                array.with_data(upload(array.data))
                if hasattr(array, "with_data")
                else upload(array)
            )
            converted = True
        arrays.append(array)
    return node.with_arrays(arrays) if converted else None


def build_job(backend: Any, node: Node, guarded: bool = False) -> tuple[Job, list[Any], Any]:
    """The job, its arguments' views and what it returns. Without a back end it has no steps."""
    views, given = [], []
    for slot, (name, role, array) in enumerate(node.arrays()):
        if hasattr(array, "with_data") and role is not Role.TABLE:
            raise TypeError(f"{name}: got a QuantizedTensor, expected an array; dequantize it")
        view: Any = None if array is None else LIBRARIES[type(array)].view(array, slot, name)
        views.append(view)
        encoding = (array.format, array.layout) if hasattr(array, "with_data") else (None, None)
        given.append(Table.of(view, *encoding) if role is Role.TABLE else view)
    operation, arguments = node.with_arrays(given)
    job = Job(backend, len(views), arguments.get("post"), arguments.get("operands", ()), guarded)
    wanted = (*operation.roles, *operation.options)
    return job, views, operation.plan(job, **{name: arguments[name] for name in wanted})
