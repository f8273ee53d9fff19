"""The path of one call: find its plan by the arguments' layouts, allocate, and run.

A planner is `planner(job, *views, *options)`, with one view or None for each array. It returns the
views that the caller gets back. Parameters named `out` and `operands` get their usual treatment.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from rowfold.numerics.user_formulas import trace_post
from rowfold.planning.job import OUT_OF_RANGE, Job, NeedsCopy
from rowfold.planning.views import View
from rowfold.runtime.devices import backend_for
from rowfold.runtime.libraries import (
    HOST,
    LIBRARIES,
    NUMPY,
    SEQUENCES,
    Array,
    Deferred,
    Device,
    Library,
    as_numpy,
    slot_of,
)
from rowfold.runtime.options import by_value, integers_in, is_integral
from rowfold.support import forks

Planner = Callable[..., Any]
MOST_PLANS = 4096
_NO_OPERANDS = ()
_WHOLE_ARRAYS = ("x", "table", "grad", "b", "out")  # a plain number there becomes an array


class BadIndices(IndexError):
    """A kernel found an id or offset out of range before anything was written."""


class Plan:
    def __init__(
        self,
        job: Job,
        views: Sequence[View | None],
        returned: Any,
        library: Library,
        device: Device,
        options: tuple[Any, ...],
    ) -> None:
        self.integers = integers_in(options)
        self.run = job.backend.link(job, library)
        self.allocators = [
            library.scratch(job.scratch_bytes, device)
            if view.slot == job.scratch_slot
            else library.allocator(view, device)
            for view in reversed(job.buffers)
        ]
        self.may_fail = bool(job.watched)
        self.pick = _picker(returned, library)
        self.outs = [out.slot for out in job.outs]
        self.hazards = [hazard for out in job.outs for hazard in _hazards(job, out, views)]

    def overlapping(self, slots: list[int]) -> int | None:
        """An argument that could be overwritten before it is read."""
        for out, slot, low, high, may_coincide in self.hazards:
            gap = slots[slot] - slots[out]
            if low < gap < high and not (may_coincide and gap == 0):
                return slot
        return None


def _hazards(job: Job, out: View, views: Sequence[View | None]) -> Iterator[tuple[int, ...]]:
    """For each other array, the range of distances from `out` at which the two share memory."""
    out_low, out_high = (end * out.dtype.itemsize for end in out.reach)
    for view in views:
        if (
            view is not None
            and view is not out
            and view.kind == "memory"
            and view.size
            and out.size
        ):
            low, high = (end * view.dtype.itemsize for end in view.reach)
            alike = view.shape == out.shape and view.dtype.itemsize == out.dtype.itemsize
            alike = alike and view.broadcast(view.shape).strides == out.broadcast(out.shape).strides
            safe = alike and view.slot in job.in_place and not job.watched  # a second try rereads
            yield out.slot, view.slot, out_low - high, out_high - low, safe


def _picker(returned: Any, library: Library) -> Callable[[list[Array]], Any]:
    if returned is None or isinstance(returned, int):
        return lambda arrays: returned
    if not isinstance(returned, View):
        pickers, kind = [_picker(item, library) for item in returned], type(returned)
        return lambda arrays: kind([pick(arrays) for pick in pickers])
    slot = returned.slot
    finish = library.finisher(returned) if slot < 0 else None
    return itemgetter(slot) if finish is None else lambda arrays: finish(arrays[slot])


_plans: dict[Hashable, Plan] = {}
_post_arguments: dict[Hashable, tuple[Any, ...]] = {}
_list_names: dict[Planner, Callable[[int], list[str]]] = {}


def forget_plans() -> None:
    _plans.clear()
    _post_arguments.clear()


def call(
    planner: Planner,
    arrays: list[Array],
    options: tuple[Any, ...],
    post: Any = None,
    operands: Any = (),
    guarded: bool = False,
) -> Any:
    """`arrays` is used up."""
    count = len(arrays)
    slots = [0] * count
    if operands is not _NO_OPERANDS:
        if type(operands) is not tuple and type(operands) is not list:
            raise TypeError(f"operands: got {type(operands).__name__}, expected a tuple")
        arrays += operands
        slots = [0] * len(arrays)
    layouts: list[Hashable] = [*slots, count, planner, options, post is None, guarded]
    try:
        for place, array in enumerate(arrays):
            if array is not None:
                layouts[place], slots[place] = LIBRARIES[type(array)].read(array)
    except Deferred as deferred:
        return deferred.record(planner, arrays, count, options, post)
    key = tuple(layouts)

    traced = None
    try:
        if post is None:
            plan = _plans.get(key)
        else:
            arguments = _post_arguments.get(key)
            traced = None if arguments is None else trace_post(post, arguments)
            plan = _plans.get((key, traced and traced.formula))
    except TypeError:
        if by_value(options) is options:
            raise
        plan = None
    if plan is not None:
        for place, known in plan.integers:
            if options[place] is not known and not is_integral(options[place]):
                plan = None  # equal, but of another type: the planner is to judge it
    if plan is None:
        if (plain := by_value(options)) is not options:
            return call(planner, arrays[:count], plain, post, arrays[count:])
        library, device = common_place(planner, arrays, count)
        if _convert_sequences(planner, arrays, count, library, device):
            return call(planner, arrays[:count], options, post, arrays[count:])
        try:
            job, views, returned = build_job(
                backend_for(device), planner, arrays, count, options, post, guarded
            )
        except NeedsCopy as irregular:
            return _with_copy(irregular.slot, planner, arrays, count, options, post)
        traced, plan = job.traced, Plan(job, views, returned, library, device, options)
        _remember(key, job, plan)

    if traced is not None:
        if traced.narrowed:
            traced.check_integers(operands)
        slots += map(slot_of, traced.constants)
    if plan.outs:
        overlapping = plan.overlapping(slots)
        if overlapping is not None and plan.may_fail:
            return call(planner, arrays[:count], options, post, operands, guarded=True)
        if overlapping is not None:
            return _with_copy(overlapping, planner, arrays, count, options, post)
        for slot in plan.outs:
            LIBRARIES[type(arrays[slot])].before_writing(arrays[slot])
    for allocate in plan.allocators:
        array, slot = allocate()
        arrays.append(array)
        slots.append(slot)
    if status := plan.run(slots):
        if status == OUT_OF_RANGE:
            return call(planner, arrays[:count], options, post, operands, guarded=True)
        raise BadIndices("ids or offsets: got one that is out of range")
    return plan.pick(arrays)


def _remember(key: Hashable, job: Job, plan: Plan) -> None:
    if len(_plans) >= MOST_PLANS:
        forget_plans()
    if job.traced is None:
        _plans[key] = plan
    else:
        _post_arguments[key] = job.post_arguments
        _plans[key, job.traced.formula] = plan


def takes_list(names: Callable[[int], list[str]]) -> Callable[[Planner], Planner]:
    """Marks a planner that gets its views as one list; `names(count)` says what each is."""

    def mark(planner: Planner) -> Planner:
        _list_names[planner] = names
        return planner

    return mark


@cache
def _parameters(planner: Planner) -> list[str]:
    return list(inspect.signature(planner).parameters)[1:]


def argument_names(planner: Planner, total: int, count: int) -> list[str]:
    own = _list_names[planner](count) if planner in _list_names else _parameters(planner)[:count]
    return own + ["operands"] * (total - count)


def common_place(planner: Planner, arrays: list[Array], count: int) -> tuple[Library, Device]:
    """The library and device of the result. NumPy gives way to another library for ids."""
    places = [
        (name, LIBRARIES[type(array)], device)
        for name, array in zip(argument_names(planner, len(arrays), count), arrays, strict=True)
        if array is not None and (device := LIBRARIES[type(array)].device(array)) is not None
    ]
    first, library, device = places[0] if places else ("", NUMPY, HOST)
    for name, other_library, other in places:
        if other != device:
            raise ValueError(f"{name}: got an array on {other}, but {first} is on {device}")
        if name == "ids" and library is NUMPY:
            library = other_library
    return library, device


def _convert_sequences(
    planner: Planner, arrays: list[Array], count: int, library: Library, device: Device
) -> bool:
    converted = False
    for n, (name, array) in enumerate(
        zip(argument_names(planner, len(arrays), count), arrays, strict=True)
    ):
        if array is None and (n == 0 or n >= count):
            raise TypeError(f"{name}: got None, expected an array")
        own = LIBRARIES[type(array)]
        if array is not None and (
            own is SEQUENCES or (name in _WHOLE_ARRAYS and own.device(array) is None)
        ):
            if name == "out":
                raise TypeError(f"out: got {type(array).__name__}, expected an array")
            arrays[n], converted = library.upload(as_numpy(array, name), device), True
    return converted


def build_job(
    backend: Any,
    planner: Planner,
    arrays: list[Array],
    count: int,
    options: tuple[Any, ...],
    post: Any,
    guarded: bool = False,
) -> tuple[Job, list[Any], Any]:
    """The job, its arguments' views and what it returns. Without a back end it has no steps."""
    views: list[Any] = [
        None if array is None else LIBRARIES[type(array)].view(array, slot, name)
        for slot, (name, array) in enumerate(
            zip(argument_names(planner, len(arrays), count), arrays, strict=True)
        )
    ]
    job = Job(backend, len(arrays), post, views[count:])
    job.guarded = guarded
    return job, views, run_planner(planner, job, views[:count], options)


def run_planner(planner: Planner, job: Job, views: list[Any], options: tuple[Any, ...]) -> Any:
    with forks.lock:  # planners import modules and fill cached properties
        return planner(job, *([views] if planner in _list_names else views), *options)


def _with_copy(
    slot: int,
    planner: Planner,
    arrays: list[Array],
    count: int,
    options: tuple[Any, ...],
    post: Any,
) -> Any:
    original, library = arrays[slot], LIBRARIES[type(arrays[slot])]
    is_out = argument_names(planner, len(arrays), count)[slot] == "out"
    if is_out:
        library.before_writing(original)
    arrays[slot] = copy = library.clone(original)
    result = call(planner, arrays[:count], options, post, arrays[count:])
    if not is_out:
        return result
    original[...] = copy
    return original if result is copy else tuple(original if r is copy else r for r in result)
