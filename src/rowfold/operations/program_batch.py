"""A program for each sample of a batch, as one operation: every expression gains an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rowfold.graph.program import Program
from rowfold.operations.program import PROGRAM, RunProgram
from rowfold.operations.program_gradient import LoweredProgram
from rowfold.operations.pulls import Pull
from rowfold.planning.expressions import Unknown
from rowfold.planning.job import Job
from rowfold.planning.rebuilding import rebuilt


class BatchedProgram(RunProgram):
    """Runs a program for each index of the first axis of the inputs that `batched` numbers."""

    options = ("program", "batched")

    def lower(self, job: Job, inputs: Any, program: Program, batched: Any) -> Any:  # type: ignore[override]
        return _for_each(inputs, batched, lambda xs: PROGRAM.lower(job, xs, program))

    def pull_back(self, job: Job, pull: Pull, inputs: Any, program: Program, batched: Any) -> Any:
        count, trained = len(inputs), [place for _, place in pull.wanted]

        def gradients(xs: Sequence[Any]) -> Any:
            return LoweredProgram(job, program, xs[:count], trained).gradients(xs[count:])

        pulled = (count + n for n, grad in enumerate(pull.grads) if grad)
        return {"inputs": [*_for_each([*inputs, *pull.grads], [*batched, *pulled], gradients)]}


def _for_each(inputs: Sequence[Any], batched: Sequence[int], lower: Any) -> tuple[Any, ...]:
    samples = {
        n: Unknown(x.shape[1:], x.dtype, (), x.order and x.order[1:])
        for n, x in enumerate(inputs)
        if n in batched
    }
    results = lower([samples.get(n, x) for n, x in enumerate(inputs)])
    arrays = {sample: inputs[n] for n, sample in samples.items()}
    return tuple(rebuilt(results, arrays, inputs[batched[0]].shape[:1]))


BATCHED_PROGRAM = BatchedProgram("program.batched")
