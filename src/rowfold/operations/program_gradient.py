"""The gradient of a program, as one operation whose lowering is fused like any other.

It lowers the calls again from the inputs, and then each one's `pull_back` from the last to the first.
Only what a gradient reads is computed again, and of that the forward run has kept the row statistics.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from rowfold.graph.operation import Node, Role
from rowfold.graph.program import INPUTS, Program, Ref
from rowfold.operations.lookup import GET_ROWS
from rowfold.operations.program import RunProgram, as_results, on_expressions, value_at
from rowfold.operations.pulls import Pull, added, is_inexact, typed, zeros
from rowfold.operations.reverse_mode import fitted, pulled_back, through_function
from rowfold.planning.elementwise import unchanged
from rowfold.planning.expressions import Expression, Load, Mapped, converted
from rowfold.planning.job import Job
from rowfold.planning.rebuilding import rebuilt, unknown
from rowfold.planning.tables import Encoded
from rowfold.planning.views import Shape, same_shape
from rowfold.runtime.lowering import lowered, own_arguments, own_results
from rowfold.scalars.tracing import bound
from rowfold.support.dtypes import computed

# A call's statistics are kept if its data has this many elements for each. Shorter rows are measured
# again, from registers, for less than it costs to store and load them.
_LEAST_ELEMENTS = 16


class _Source(NamedTuple):
    """An array argument that depends on a trained input."""

    name: str
    place: int  # among those of that name
    ref: Ref


class _Step(NamedTuple):
    node: Node  # on expressions
    sources: list[_Source]
    statistics: list[Expression]
    main: list[Expression]  # its own results that `post` applies to
    others: list[Expression]

    @property
    def own_sources(self) -> list[_Source]:
        """Those that reach its results other than through `post`."""
        is_smooth = any(map(is_inexact, (*self.main, *self.others)))
        return [source for source in self.sources if is_smooth and source.name != "operands"]


class LoweredProgram:
    """A lowered program, and which of its values depend on the `trained` inputs."""

    def __init__(
        self,
        job: Job,
        program: Program,
        inputs: Sequence[Any],
        trained: Iterable[int],
        kept: Sequence[Expression | None] = (),
    ) -> None:
        self.job, self.program, self.steps = job, program, list[_Step]()
        self.values: dict[int, Sequence[Any]] = {INPUTS: inputs}
        self.varying = {Ref(INPUTS, number) for number in trained}
        job.is_program, rest = job.is_program or len(program.calls) > 1, iter(kept)
        for number, call in enumerate(program.calls):
            node, sources = on_expressions(call, self.values), [*self._sources(call.node)]
            measured = node.operation.statistics(job, **own_arguments(node)) if sources else []
            statistics = [typed(k, x.dtype) if (k := next(rest, None)) else x for x in measured]
            own = own_results(job, node, **({"statistics": statistics} if statistics else {}))
            self.values[number] = results = as_results(lowered(job, node, own))
            self.steps.append(_Step(node, sources, statistics, *own[:2]))
            if sources:
                self.varying |= {Ref(number, n) for n, y in enumerate(results) if is_inexact(y)}

    def _sources(self, node: Node) -> Iterator[_Source]:
        for name, place, ref in _placed(node):
            if ref in self.varying and not node.operation.stops_gradient(node.arguments, place):
                yield _Source(name, place, ref)

    @property
    def outputs(self) -> list[Expression]:
        return [value_at(self.values, ref) for ref in self.program.outputs]

    @property
    def lookups(self) -> list[int]:
        """The calls that pick rows of a trained input. The gradient ends at those rows."""
        return [
            number
            for number, step in enumerate(self.steps)
            if step.node.operation is GET_ROWS
            if any(source.ref.call == INPUTS for source in step.own_sources)
        ]

    @property
    def apart(self) -> list[int]:
        """The other calls whose gradient cannot share kernels."""
        lookups = self.lookups
        return [
            number
            for number, (node, *_) in enumerate(self.steps)
            if self.steps[number].own_sources and number not in lookups
            if not node.operation.pulls_back(node.arguments)
        ]

    def gradients(self, grads: Sequence[Expression | None]) -> list[Expression | None]:
        """Of each input, and then of each lookup's rows. None for what no gradient reaches."""
        totals: dict[Ref, Expression] = {}
        rows: dict[int, Expression | None] = dict.fromkeys(self.lookups)

        def receive(ref: Ref, grad: Expression | None) -> None:
            if grad is not None and ref in self.varying:
                grad = fitted(self.job, grad, value_at(self.values, ref))
                totals[ref] = added(totals.get(ref), grad)

        for ref, grad in zip(self.program.outputs, grads, strict=True):
            receive(ref, grad)
        for number, step in reversed([*enumerate(self.steps)]):
            pulls = [totals.get(Ref(number, n)) for n in range(len(self.values[number]))]
            if not any(pulls):
                continue
            pulls, found = self._before_post(step, pulls)
            if number in rows:
                rows[number] = pulls[0] and converted(pulls[0], step.main[0].dtype)
            if number in rows or not (step.own_sources and any(pulls)):
                found |= {source.name: None for source in step.sources if source.name not in found}
            else:
                found |= self._of_call(step, pulls)
            for name, place, ref in step.sources:
                if name not in found:
                    raise NotImplementedError(
                        f"{name}: got a tensor that requires grad, but {step.node.operation.name} "
                        "has no derivative in it"
                    )
                grad = found[name]
                receive(ref, grad[place] if isinstance(grad, list | dict) else grad)
        return [
            *(totals.get(Ref(INPUTS, n)) for n in range(len(self.values[INPUTS]))),
            *rows.values(),
        ]

    @property
    def statistics(self) -> list[Expression]:
        return [x for step in self.steps for x in step.statistics]

    def needs(self, size_of: Callable[[Expression], int]) -> tuple[Shape, set[int]]:
        """The numbers of the statistics that are worth keeping, and the slots that are then read.

        It raises if a gradient has no rule.
        """
        small = {
            x
            for node, _, statistics, *_ in self.steps
            if statistics and node.operation.keeps_statistics(node.arguments)
            if size_of(node.data) >= _LEAST_ELEMENTS * sum(map(size_of, statistics))
            for x in statistics
        }
        read = _reached(
            self.gradients([y and zeros(y.shape, y.dtype) for y in self.outputs]), small
        )
        keeps = tuple(n for n, x in enumerate(self.statistics) if x in small and x in read)
        return keeps, {x.view.slot for x in read if isinstance(x, Load) and x.view.kind == "memory"}

    def _of_call(self, step: _Step, pulls: Sequence[Any]) -> dict[str, Any]:
        (operation, _), arguments = step.node, own_arguments(step.node)
        wanted = [(name, place) for name, place, _ in step.own_sources]
        pull = Pull(pulls, [*step.main, *step.others], step.statistics, wanted)
        found = operation.pull_back(self.job, pull, **arguments)
        return self._through_lowering(step.node, pull) if found is NotImplemented else found

    def _through_lowering(self, node: Node, pull: Pull) -> dict[str, Any]:
        """Lowers the call again, on unknowns: a slice of a load would not know where it came from."""
        job, originals, arrays = self.job, {}, []
        for name, place, x in _placed(node):
            if (name, place) in pull.wanted:
                data = x.data if isinstance(x, Encoded) else x
                originals[stand_in := unknown(data)] = data
                x = Encoded(stand_in) if isinstance(x, Encoded) else stand_in
            arrays.append(x)
        was_final, job.is_final = job.is_final, False
        main, others, _ = own_results(job, node.with_arrays(arrays))
        job.is_final = was_final
        grads = pulled_back(job, [*main, *others], pull.grads, [*originals])
        found = defaultdict[str, dict[int, Any]](dict)
        for (name, place), grad in zip(pull.wanted, rebuilt(grads, originals), strict=True):
            found[name][place] = grad
        return found

    def _before_post(self, step: _Step, pulls: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The gradients of its own results, and by name those of its operands."""
        post, count, found = step.node.arguments.get("post"), len(step.main), {}
        if post is not None:
            args = [*step.main, *step.node.arguments["operands"]]
            wanted = [pulls[0] is not None] * len(args)
            shares = through_function(self.job, post, pulls[0], args, wanted)
            pulls, found = [*shares[:count], *pulls[1:]], {"operands": shares[count:]}
        pairs = zip(pulls, (*step.main, *step.others), strict=True)
        return [fitted(self.job, g, y) if g and is_inexact(y) else None for g, y in pairs], found


def _placed(node: Node) -> Iterator[tuple[str, int, Any]]:
    """Each array with its name, and its place among those of that name."""
    counts: dict[str, int] = {}
    for name, _, array in node.arrays():
        place = counts[name] = counts.get(name, -1) + 1
        yield name, place, array


def _stored_like(grad: Expression | None, x: Expression) -> Expression | None:
    """One that only repeats, as that of a sum does, stays small."""
    if grad is None:
        return None
    if isinstance(grad, Mapped) and grad.function == bound(unchanged):
        (grad,) = grad.inputs
    grad = converted(grad, x.dtype)
    if same_shape(grad.shape, x.shape) and any(x.order or ()):
        grad.order = x.order
    return grad


def _reached(results: Iterable[Expression | None], stops: Container[Expression]) -> set[Any]:
    """All that `results` read, if `stops` were in memory."""
    seen = set(pending := [x for x in results if x])
    while pending:
        if (x := pending.pop()) not in stops:
            pending += (new := {*x.inputs} - seen)
            seen |= new
    return seen


class KeepingProgram(RunProgram):
    """Returns the outputs, then each statistic of each call: None unless `keeps` numbers it."""

    options = ("program", "trained", "keeps")

    def lower(self, job: Job, inputs: Any, program: Program, trained: Any, keeps: Any) -> Any:  # type: ignore[override]
        forward = LoweredProgram(job, program, inputs, trained)
        every = enumerate(forward.statistics)
        return *forward.outputs, *(
            converted(x, computed(x.dtype)) if n in keeps else None for n, x in every
        )


class ProgramGradient(RunProgram):
    """Returns `LoweredProgram.gradients`, given those of the outputs and what `KeepingProgram` kept."""

    roles: ClassVar = dict.fromkeys(("inputs", "grads", "kept"), Role.WHOLE)
    groups = tuple(roles)
    options = ("program", "trained")

    def lower(  # type: ignore[override]
        self, job: Job, inputs: Any, grads: Any, kept: Any, program: Program, trained: Any
    ) -> Any:
        found = LoweredProgram(job, program, inputs, trained, kept).gradients(grads)
        return *map(_stored_like, found, inputs), *found[len(inputs) :]


KEEPING_PROGRAM = KeepingProgram("program.keeping")
PROGRAM_GRADIENT = ProgramGradient("program.gradient")
