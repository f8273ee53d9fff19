"""The path of one call: find its plan by the arguments' layouts, allocate, and run.

An argument that plain kernels cannot serve, such as a tensor that requires grad, raises `Redirect`
when it is read. The module that it names then takes the whole call, so plain calls pay nothing for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from sys import modules
from typing import Any

from rowfold.graph.operation import Arguments, Node, Operation, Role
from rowfold.numerics.user_formulas import Traced, trace_post
from rowfold.planning.faults import bad_values
from rowfold.planning.job import OUT_OF_RANGE, Job, NeedsCopy
from rowfold.planning.subsets import Subsets
from rowfold.runtime.devices import backend_for
from rowfold.runtime.jobs import build_job, common_place, with_sequences_converted
from rowfold.runtime.libraries import LIBRARIES, Deferred, Redirect, slot_of
from rowfold.runtime.options import by_value, is_integral
from rowfold.runtime.plans import Plan
from rowfold.scalars.tracing import Formula
from rowfold.support import forks

MOST_PLANS = 4096
_NO_OPERANDS = ()

_plans: dict[Hashable, Plan] = {}
_library_plans: dict[Hashable, Callable[[Arguments], Any]] = {}
_post_arguments: dict[Hashable, tuple[Any, ...]] = {}
FUSED_PLANS: dict[Hashable, list[Any]] = {}  # see `rowfold.fusion.fused`


class _Readers(dict[int, Callable[[list[Any]], tuple[Hashable, list[int]]]]):
    """For each number of arrays, a function that gives their layouts and slots.

    It is written out, since a loop would take a tenth of a small call.
    """

    def __missing__(self, count: int) -> Any:
        def each(text: str) -> str:
            return "".join(text.format(n) for n in range(count))

        source = (
            f"def read(arrays):\n    [{each('a{0}, ')}] = arrays\n"
            + each(
                "    l{0}, s{0} = (0, 0) if a{0} is None else LIBRARIES[type(a{0})].read(a{0})\n"
            )
            + f"    return ({each('l{0}, ')}), [{each('s{0}, ')}]"
        )
        exec(source, namespace := {"LIBRARIES": LIBRARIES})
        return self.setdefault(count, namespace["read"])  # type: ignore[arg-type]


_READERS = _Readers()


def forget_plans() -> None:
    _plans.clear()
    _library_plans.clear()
    _post_arguments.clear()
    FUSED_PLANS.clear()


@cache
def _handler(module: str) -> Callable[..., Any]:
    return forks.import_module(module).handle


def is_compiling() -> bool:
    """Whether Dynamo traces this call. Warm calls write it out, which is faster."""
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def for_dynamo() -> Any:
    """The one import that points up the layers: Dynamo can follow no other way to load a module."""
    from rowfold.frameworks.pytorch import dynamo

    return dynamo


def call(operation: Operation, /, **arguments: Any) -> Any:
    """What every public function does, with all of its arguments."""
    if isinstance(arguments.get("axis"), Subsets):
        operation, arguments = arguments["axis"].applied(operation, arguments)
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        return for_dynamo().handle(operation, arguments)
    try:
        return execute(operation, operation.checked(arguments))
    except Redirect as redirect:
        module = redirect.module
    return _handler(module)(Node(operation, arguments))


def run(node: Node, **changes: Any) -> Any:
    return call(node.operation, **node.arguments | changes)


def run_checked(node: Node) -> Any:
    """For a call of a program, whose arguments have only the form that `lower` takes."""
    try:
        return execute(*node)
    except Redirect as redirect:
        module = redirect.module
    return _handler(module)(node)


def execute(operation: Operation, arguments: Arguments, guarded: bool = False) -> Any:
    """For checked arguments. See `Job.tries_unguarded` for `guarded`."""
    options, post = operation.options_of(arguments), arguments.get("post")
    operands = arguments.get("operands", _NO_OPERANDS)
    if operands is _NO_OPERANDS and not operation.groups:
        arrays, counts = [*operation.arrays_of(arguments)], None
    elif type(operands) is not tuple and type(operands) is not list:
        raise TypeError(f"operands: got {type(operands).__name__}, expected a tuple")
    elif not operation.groups:
        arrays, counts = [*operation.arrays_of(arguments), *operands], None
    else:
        arrays = [array for _, _, array in Node(operation, arguments).arrays()]
        counts = len(operands)
    try:
        layouts, slots = _READERS[len(arrays)](arrays)
    except (Deferred, Redirect) as reason:
        records = (LIBRARIES[type(array)].record for array in arrays)
        if (record := next(filter(None, records), getattr(reason, "record", None))) is None:
            raise
        return record(Node(operation, arguments))
    key: Hashable = (layouts, counts, operation, options, post is None, guarded)

    traced = None
    try:
        if post is None:
            plan = _plans.get(key)
        elif type(post) is Formula:  # as a stored program has it
            plan = _plans.get(key := (key, post))
        else:
            known = _post_arguments.get(key)
            traced = None if known is None else trace_post(post, known)
            plan = _plans.get((key, traced and traced.formula))
    except TypeError:
        if by_value(options) is options:
            raise
        plan = key = None
    if plan is not None:
        for place, integer in plan.integers:
            if options[place] is not integer and not is_integral(options[place]):
                plan = None  # equal, but of another type: the planner is to judge it
    if plan is None:
        if (by_library := _library_plans.get(key)) is not None:
            return by_library(arguments)
        node = Node(operation, arguments)
        if (plain := _plainer(node, options)) is not None:
            return execute(*plain, guarded)
        if (by_library := operation.by_library(arguments)) is not None:
            make_room()
            return _library_plans.setdefault(key, by_library)(arguments)
        try:
            plan, traced = _new_plan(node, key, guarded)
        except NeedsCopy as irregular:
            return _with_copy(node, irregular.slot)

    if traced is not None:
        if traced.narrowed:
            traced.check_integers(operands)
        slots += map(slot_of, traced.constants)
    if plan.outs:
        overlapping = plan.overlapping(slots)
        if overlapping is not None and plan.may_fail:
            return execute(operation, arguments, guarded=True)
        if overlapping is not None:
            return _with_copy(Node(operation, arguments), overlapping)
        for slot in plan.outs:
            LIBRARIES[type(arrays[slot])].before_writing(arrays[slot])
    for allocate in plan.allocators:
        array, slot = allocate()
        arrays.append(array)
        slots.append(slot)
    if status := plan.run(slots):
        if status == OUT_OF_RANGE:
            return execute(operation, arguments, guarded=True)
        if values := bad_values(status):
            raise ValueError(f"x: got {values}")
        raise operation.bad_indices(arguments)
    return plan.pick(arrays)


def _plainer(node: Node, options: tuple[Any, ...]) -> Node | None:
    """With options that hash by value and arrays in place of lists; None if it has them already."""
    if (plain := by_value(options)) is not options:
        return node.replace(**dict(zip(node.operation.options, plain, strict=True)))
    return with_sequences_converted(node, *common_place(node))


def make_plan(node: Node, guarded: bool = False) -> tuple[Plan, Job]:
    library, device = common_place(node)
    with forks.lock:
        job, views, returned = build_job(backend_for(device), node, guarded)
        options = node.operation.options_of(node.arguments)
        return Plan(job, views, returned, library, device, options), job


def make_room() -> None:
    if len(_plans) + len(_library_plans) + len(FUSED_PLANS) >= MOST_PLANS:
        forget_plans()


def _new_plan(node: Node, key: Hashable, guarded: bool) -> tuple[Plan, Traced | None]:
    plan, job = make_plan(node, guarded)
    make_room()
    if job.traced is None:
        _plans[key] = plan
    else:
        _post_arguments[key] = job.post_arguments
        _plans[key, job.traced.formula] = plan
    return plan, job.traced


def _with_copy(node: Node, slot: int) -> Any:
    _, roles, arrays = map(list, zip(*node.arrays(), strict=True))
    original, library = arrays[slot], LIBRARIES[type(arrays[slot])]
    if roles[slot] is Role.OUT:
        library.before_writing(original)
    arrays[slot] = copy = library.clone(original)
    result = execute(*node.with_arrays(arrays))
    if roles[slot] is not Role.OUT:
        return result
    original[...] = copy
    return original if result is copy else tuple(original if r is copy else r for r in result)
