"""From a node with real arrays to its job. This runs once for each new layout."""

from __future__ import annotations

from typing import Any

from rowfold.graph.operation import Node, Role
from rowfold.planning.expressions import load
from rowfold.planning.job import Job
from rowfold.planning.tables import Encoded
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
from rowfold.runtime.lowering import plan_node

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
        if name in ("ids", "inputs") and library is NUMPY:
            library = other_library
    return library, device


def with_sequences_converted(node: Node, library: Library, device: Device) -> Node | None:
    """With arrays in place of lists and the like; None if there are none."""
    arrays, converted = [], False
    for n, (name, role, array) in enumerate(node.arrays()):
        if array is None and ((n == 0 and role is not Role.WHOLE) or role is Role.PER_RESULT):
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
    operation, views, given = node.operation, [], []
    for slot, (name, role, array) in enumerate(node.arrays()):
        if hasattr(array, "with_data") and role is not Role.TABLE:
            raise TypeError(f"{name}: got a QuantizedTensor, expected an array; dequantize it")
        view: Any = None if array is None else LIBRARIES[type(array)].view(array, slot, name)
        views.append(view)
        if operation.lowers and view is not None and role is not Role.OUT:
            view = load(view)
        encoding = (array.format, array.layout) if hasattr(array, "with_data") else ()
        given.append(Encoded(view, *encoding) if role is Role.TABLE else view)
    node, job = node.with_arrays(given), Job(backend, len(views), guarded)
    if not operation.lowers:
        wanted = (*operation.roles, *operation.options)
        return job, views, operation.plan(job, **{name: node.arguments[name] for name in wanted})
    # Each result then needs only its own element of an array that has its shape. One with fewer axes
    # than the others may lie along a reduced axis, where every result reads all of it.
    if operation.works_in_place and Role.INDICES not in operation.roles.values():
        ranks = {slot: len(view.shape) for slot, view in enumerate(views) if view is not None}
        highest = max(ranks.values(), default=0)
        job.in_place.update(slot for slot, rank in ranks.items() if rank == highest)
    job.in_place.update(x.view.slot for x in node.arguments.get("operands", ()))
    return job, views, plan_node(job, node)
