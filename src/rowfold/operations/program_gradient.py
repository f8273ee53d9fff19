"""The gradient of a program, as one operation whose lowering is fused like any other.

It lowers the calls again from the inputs, and then each one's `pull_back` from the last to the first.
Only what a gradient reads is computed again, and of that the forward run has kept the row statistics.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from rowfold.graph.operation import Node, Role
from rowfold.graph.program import INPUTS, Program, Ref
from rowfold.operations.dot import summed_to
from rowfold.operations.lookup import GET_ROWS
from rowfold.operations.program import RunProgram, as_results, on_expressions, value_at
from rowfold.operations.pulls import Pull, added, each_element, through_formula, zeros
from rowfold.planning.expressions import Expression, converted
from rowfold.planning.job import Job
from rowfold.runtime.lowering import lowered, own_arguments, own_results
from rowfold.support.dtypes import DType, computed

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
        is_smooth = any(map(_is_inexact, (*self.main, *self.others)))
        return [source for source in self.sources if is_smooth and source.name != "operands"]


def _is_inexact(x: Expression) -> bool:
    return computed(x.dtype).kind in "fc"


def _typed(x: Expression, dtype: DType) -> Expression:
    """Unlike `converted`, it does not round to fewer than 32 bits."""
    return each_element(lambda value: value, [x], dtype)


class Forward:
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
        job.is_program, rest = True, iter(kept)
        for number, call in enumerate(program.calls):
            node, sources = on_expressions(call, self.values), [*self._sources(call.node)]
            is_real = all(value_at(self.values, ref).dtype.kind != "c" for ref in call.refs)
            measured = (
                node.operation.statistics(job, **own_arguments(node)) if sources and is_real else []
            )
            statistics = [_typed(k, x.dtype) if (k := next(rest, None)) else x for x in measured]
            own = own_results(job, node, **({"statistics": statistics} if statistics else {}))
            self.values[number] = results = as_results(lowered(job, node, own))
            self.steps.append(_Step(node, sources, statistics, *own[:2]))
            if sources:
                self.varying |= {Ref(number, n) for n, y in enumerate(results) if _is_inexact(y)}

    def _sources(self, node: Node) -> Iterator[_Source]:
        counts: dict[str, int] = {}
        for name, _, ref in node.arrays():
            place = counts[name] = counts.get(name, -1) + 1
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
                grad = self._fitted(grad, value_at(self.values, ref))
                totals[ref] = added(totals[ref], grad) if ref in totals else grad

        for ref, grad in zip(self.program.outputs, grads, strict=True):
            receive(ref, grad)
        for number, step in reversed([*enumerate(self.steps)]):
            pulls = [totals.get(Ref(number, n)) for n in range(len(self.values[number]))]
            if not any(pulls):
                continue
            self._refuse_complex(number)
            pulls, found = self._before_post(step, pulls)
            if number in rows:
                rows[number] = pulls[0] and converted(pulls[0], step.main[0].dtype)
            if number in rows or not (step.own_sources and any(pulls)):
                found |= {source.name: None for source in step.sources if source.name not in found}
            else:
                pull = Pull(pulls, [*step.main, *step.others], step.statistics)
                found |= step.node.operation.pull_back(self.job, pull, **own_arguments(step.node))
            for name, place, ref in step.sources:
                if name not in found:
                    raise NotImplementedError(
                        f"{name}: got a tensor that requires grad, but {step.node.operation.name} "
                        "has no derivative in it"
                    )
                receive(ref, found[name][place] if type(found[name]) is list else found[name])
        inputs = enumerate(self.values[INPUTS])
        return [*(_stored_like(totals.get(Ref(INPUTS, n)), x) for n, x in inputs), *rows.values()]

    def _fitted(self, grad: Expression, x: Expression) -> Expression:
        grad = summed_to(self.job, grad, x.shape)
        return (
            grad if computed(grad.dtype) == computed(x.dtype) else _typed(grad, computed(x.dtype))
        )

    def _before_post(self, step: _Step, pulls: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The gradients of its own results, and by name those of its operands."""
        post, count, found = step.node.arguments.get("post"), len(step.main), {}
        if post is not None:
            args = [*step.main, *step.node.arguments["operands"]]
            shares = through_formula(post, pulls[0], args) if pulls[0] else [None] * len(args)
            pulls, found = [*shares[:count], *pulls[1:]], {"operands": shares[count:]}
        pairs = zip(pulls, (*step.main, *step.others), strict=True)
        return [self._fitted(g, y) if g and _is_inexact(y) else None for g, y in pairs], found

    def _refuse_complex(self, number: int) -> None:
        arguments = (value_at(self.values, ref) for ref in self.program.calls[number].refs)
        values = (*arguments, *self.steps[number].main, *self.values[number])
        if any(x.dtype.kind == "c" for x in values):
            raise NotImplementedError("derivatives of complex functions are not provided")


def _stored_like(grad: Expression | None, x: Expression) -> Expression | None:
    if grad is not None:
        grad = converted(grad, x.dtype)
        grad.order = x.order
    return grad


def _read_among(wanted: set[Expression], results: Iterable[Expression | None]) -> set[Expression]:
    """Those that `results` read, if all of `wanted` were in memory."""
    seen = set(pending := [x for x in results if x])
    while pending:
        if (x := pending.pop()) not in wanted:
            pending += (new := {*x.inputs} - seen)
            seen |= new
    return seen & wanted


class KeepingProgram(RunProgram):
    """Returns the outputs, then each statistic of each call: None unless the gradient is to load it.

    `trained` numbers the inputs that need a gradient. It raises if one of theirs has no rule.
    """

    options = ("program", "trained")

    def lower(self, job: Job, inputs: Any, program: Program, trained: Any) -> Any:  # type: ignore[override]
        forward = Forward(job, program, inputs, trained)
        small = {
            x
            for step in forward.steps
            for x in step.statistics
            if step.node.data.size >= _LEAST_ELEMENTS * sum(s.size for s in step.statistics)
        }
        grads = [zeros(y.shape, y.dtype) for y in forward.outputs]
        read = _read_among(small, forward.gradients(grads))
        every = (x for step in forward.steps for x in step.statistics)
        return *forward.outputs, *(
            converted(x, computed(x.dtype)) if x in read else None for x in every
        )


class ProgramGradient(RunProgram):
    """Returns `Forward.gradients`, given those of the outputs and what `KeepingProgram` kept."""

    roles: ClassVar = dict.fromkeys(("inputs", "grads", "kept"), Role.WHOLE)
    groups = tuple(roles)
    options = KeepingProgram.options

    def lower(  # type: ignore[override]
        self, job: Job, inputs: Any, grads: Any, kept: Any, program: Program, trained: Any
    ) -> Any:
        return tuple(Forward(job, program, inputs, trained, kept).gradients(grads))


KEEPING_PROGRAM = KeepingProgram("program.keeping")
PROGRAM_GRADIENT = ProgramGradient("program.gradient")
