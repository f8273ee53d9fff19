"""The decorator, and the path of a warm call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from sys import modules
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from rowfold.api.docstrings import public
from rowfold.fusion.arguments import READERS, flatten
from rowfold.fusion.explanation import explanation
from rowfold.fusion.guards import Binder
from rowfold.fusion.tracing import TRACING, TracedFunction, traced
from rowfold.planning.job import NeedsCopy
from rowfold.runtime.calls import FUSED_PLANS, for_dynamo, make_plan, make_room, run
from rowfold.runtime.libraries import LIBRARIES, Deferred, Redirect
from rowfold.runtime.plans import Plan

_MOST_VARIANTS = 32  # of one function and layout, which differ in what their guards require
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Variant(NamedTuple):
    bind: Binder
    plan: Plan | None  # None if the inputs need more than kernels
    traced: TracedFunction


class Fused(Generic[_Parameters, _Result]):
    """A function that `rowfold.fuse` has decorated."""

    def __init__(self, function: Callable[_Parameters, _Result]) -> None:
        update_wrapper(self, function)
        self.function = function
        # Closures of one definition share their traces. The guards check all that a trace rests on.
        self._identity = id(getattr(function, "__code__", type(function)))

    def __call__(self, /, *args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return for_dynamo().handle_fused(self.function, args, options)
        leaves: Any = (*args, *options.values()) if options else args
        key: list[Any] = [self._identity, *options]
        slots = []
        try:
            for leaf in leaves:
                layout, slot = READERS[type(leaf)](leaf)
                key.append(layout)
                slots.append(slot)
        except (KeyError, ValueError, Redirect, Deferred):
            given, key, leaves, slots = leaves, [self._identity, *options], [], []
            try:
                flatten(given, key, leaves, slots)
            except Deferred:
                return self._run_deferred(args, options)
        for bind, plan, function in FUSED_PLANS.get(frozen := tuple(key), ()):  # noqa: B007
            if (bound := bind(self.function, leaves)) is not None:
                break
        else:
            if TRACING.get():
                return self.function(*args, **options)
            function, trace = traced(self.function, args, options)
            if not trace.guards.reusable:
                return _run(function, trace.inputs)
            bind, plan = (
                trace.guards.binder(trace.names[len(leaves) :]),
                _plan(function, trace.inputs),
            )
            make_room()
            variants = [_Variant(bind, plan, function), *FUSED_PLANS.get(frozen, ())]
            FUSED_PLANS[frozen] = variants[:_MOST_VARIANTS]
            if (bound := bind(self.function, leaves)) is None:  # what it read has changed since
                return _run(function, trace.inputs)
        if plan is not None:
            arrays = []
            slots += bound[1]
            for allocate in plan.allocators:
                array, slot = allocate()
                arrays.append(array)
                slots.append(slot)
            if not plan.run(slots):
                return function.assemble(plan.pick(arrays), (*leaves, *bound[0]))
        return _run(function, (*leaves, *bound[0]))

    def _run_deferred(self, args: Any, options: Any) -> Any:
        """For arguments that another tracer stands behind."""
        if TRACING.get():
            return self.function(*args, **options)
        function, trace = traced(self.function, args, options, lifts=False)
        return _run(function, trace.inputs)

    def explain(self, /, *args: _Parameters.args, **options: _Parameters.kwargs) -> str:
        """A line for each kernel that this call would run, and why each cut was made."""
        function, trace = traced(self.function, args, options)
        return explanation(function.node(trace.inputs))

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return self if owner is None else lambda *args, **options: self(owner, *args, **options)
        return self if owner is None else _Method(self, owner)

    @property
    def __code__(self) -> Any:
        """`torch.export` asks a module's `forward` for it."""
        return self.function.__code__

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<fused {self.function!r}>"


class _Method(partial[Any]):
    @property
    def function(self) -> Any:
        return self.func.function.__get__(*self.args)  # type: ignore[attr-defined]

    def explain(self, /, *args: Any, **options: Any) -> str:
        return self.func.explain(*self.args, *args, **options)  # type: ignore[attr-defined]


def _run(function: TracedFunction, inputs: Any) -> Any:
    return function.assemble(run(function.node(inputs)) if function.program.outputs else (), inputs)


def _plan(function: TracedFunction, inputs: list[Any]) -> Plan | None:
    if not function.program.outputs or function.travelling(inputs):
        return None
    try:
        for n in function.read:
            LIBRARIES[type(inputs[n])].read(inputs[n])
        return make_plan(function.node(inputs))[0]
    except (Redirect, NeedsCopy):
        return None


@public({})
def fuse(function: Callable[_Parameters, _Result]) -> Fused[_Parameters, _Result]:
    """Run a function's maps, reductions, norms, scans and lookups as one kernel, or as few.

    Only speed and rounding change. The result's `explain(*args)` lists the kernels of a call.

    Args:
        function: It takes arrays, quantized tensors, numbers and options, and returns an array or
            a tuple. It may use operators, rowfold's functions, and those of NumPy and PyTorch that
            have a twin here. It cannot branch on an array's values or write to an argument.

    Example:
        >>> @rf.fuse
        ... def weighted_mean(x, weights):
        ...     return rf.sum(x * weights, -1) / rf.sum(weights, -1)
        >>> weighted_mean(np.array([[1.0, 3.0]]), np.array([[3.0, 1.0]]))
        array([1.5])
    """
    if not callable(function):
        raise TypeError(f"function: got {type(function).__name__}, expected a function")
    return function if isinstance(function, Fused) else Fused(function)
