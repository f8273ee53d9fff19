"""The gradient of an elementwise function, from the graph of its formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from rowfold.graph import derivatives
from rowfold.graph.operation import Operation, Role
from rowfold.operations.dot import repeated_axes, summed
from rowfold.operations.elementwise import Apply, formula_of
from rowfold.planning.expressions import Expression, converted, mapped, reshaped
from rowfold.planning.job import Job
from rowfold.scalars.tracing import Formula, bound
from rowfold.scalars.values import Scalar


class ApplyGradient(Operation):
    """That of the argument number `which` of an `Apply`, in its shape and type."""

    roles: ClassVar = {"grad": Role.DATA, **Apply.roles}
    groups = Apply.groups
    options = (*Apply.options, "which")

    def lower(
        self, job: Job, grad: Expression, args: Sequence[Expression], which: int, **options: Any
    ) -> Expression:
        formula, _ = formula_of(tuple((x.dtype, x.weak) for x in args), **options)
        x = args[which]
        shares = mapped(bound(_share, formula, which), [grad, *args], formula.dtypes[0])
        total = summed(job, shares, repeated_axes(x.shape, grad.shape), keepdims=True)
        return converted(reshaped(total, x.shape), x.dtype)


def _share(formula: Formula, which: int, grad: Scalar, *args: Scalar) -> tuple[Scalar]:
    return (derivatives.gradient(formula, which, grad, *args).astype(formula.dtypes[0]),)


APPLY_GRADIENT = ApplyGradient("apply.gradient")
