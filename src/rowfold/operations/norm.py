"""The norms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.accumulators import total_of
from rowfold.numerics.bodies import Measure
from rowfold.numerics.norms import Factors, Norm, normalized_by
from rowfold.planning.expressions import (
    Expression,
    Load,
    broadcast,
    collective,
    concatenated,
    converted,
    mapped,
    reshaped,
    sliced,
)
from rowfold.planning.job import Job
from rowfold.planning.norm_shapes import (
    Cut,
    group_cuts,
    group_spans,
    is_worth_keeping,
    per_channel,
)
from rowfold.planning.norm_stacks import normalize_stack
from rowfold.planning.views import Shape, View, reduced_axes
from rowfold.runtime.calls import call
from rowfold.runtime.options import checked_eps, checked_offset
from rowfold.runtime.plans import Slice
from rowfold.scalars.tracing import bound
from rowfold.scalars.values import Value, fma
from rowfold.support.dtypes import computed, is_real_float


@dataclass(eq=False, repr=False)
class Normalization(Operation):
    """Scales each row of `x`, which lies along `axis`, by a statistic of that row."""

    norm: Norm

    roles: ClassVar = {
        "x": Role.DATA,
        "residual": Role.BROADCAST,
        "weight": Role.BROADCAST,
        "weight_offset": Role.WHOLE,
        "bias": Role.BROADCAST,
        "eps": Role.WHOLE,
        "out": Role.OUT,
    }
    options = ("axis", "groups", "repeat", "out_dtype", "keeps_factors")

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        """Those that a shard must hold whole."""
        return reduced_axes(None if arguments["repeat"] else arguments["axis"], rank)

    def cuts(self, x: View, axis: Any, groups: Any) -> list[Cut]:
        return [(lambda view: view, reduced_axes(axis, len(x.shape)))]

    def fitted(self, view: View, x: View, argument: str) -> View:
        """An argument with the shape of `x`."""
        if self.roles.get(argument) is Role.PER_CHANNEL:
            return per_channel(view, x.shape, argument)
        return view.broadcast(x.shape, argument)

    def checked(self, arguments: Arguments) -> Arguments:
        eps, offset = arguments["eps"], arguments["weight_offset"]
        if type(eps) is not float or not eps >= 0:
            arguments["eps"] = checked_eps(eps)
        if offset is not None:
            arguments["weight_offset"] = checked_offset(offset)
        if type(arguments["axis"]) is list:
            arguments["axis"] = tuple(arguments["axis"])
        return arguments

    def parameter(
        self, given: Expression, x: Expression, argument: str, repeat: bool
    ) -> Expression:
        """A weight or bias with the shape of `x`."""
        if self.roles[argument] is Role.PER_CHANNEL:
            per_channel(View(0, given.dtype, given.shape, given.shape), x.shape, argument)
            given = reshaped(given, (*given.shape, *(1,) * (len(x.shape) - 2)))
        return broadcast(_tiled(given, x.shape, argument) if repeat else given, x.shape, argument)

    def rows(self, x: Expression, axis: Any, groups: Any) -> list[tuple[Expression, Shape]]:
        """The parts of `x` along its axis 1, each reshaped so that a row lies along some axes."""
        return [(x, reduced_axes(axis, len(x.shape)))]

    def lower(
        self,
        job: Job,
        x: Expression,
        residual: Expression | None,
        weight: Expression | None,
        weight_offset: Expression | None,
        bias: Expression | None,
        eps: Expression,
        axis: Any,
        groups: Any,
        repeat: bool,
        keeps_factors: bool,
    ) -> Any:
        """With `keeps_factors`, for autograd, the result is (y, s or None, factors or None)."""
        checked_floats(
            x=x, residual=residual, weight=weight, weight_offset=weight_offset, bias=bias
        )
        given, dtype = x, computed(x.dtype)
        if residual is not None:
            x = converted(
                mapped(bound(_sum), [x, broadcast(residual, x.shape, "residual")], x.dtype), x.dtype
            )
        rows, parts = self.rows(x, axis, groups), []
        for part, axes in rows:
            step, dtypes = Measure((), (), self.norm, dtype, 0), [dtype] * len(Factors._fields)
            factors = collective(step, [part], [eps], axes, dtypes, part.order)
            y = mapped(bound(normalized_by, self.norm), [part, *factors], x.dtype)
            channels = math.prod(part.shape[1:3])
            parts.append(y if part is x else reshaped(y, (x.shape[0], channels, *x.shape[2:])))
        weights = [] if weight is None else [self.parameter(weight, x, "weight", repeat)]
        weights += [] if weight_offset is None else [weight_offset]
        biases = [] if bias is None else [self.parameter(bias, x, "bias", repeat)]
        y = concatenated(parts, 1, x.order)
        if weights or biases:
            y = mapped(bound(_affine, len(weights)), [y, *weights, *biases], x.dtype)
        if not keeps_factors:
            return y if residual is None else (y, x)
        stack = None
        if len(rows) == 1 and isinstance(given, Load):
            view, axes = given.view.reshaped(rows[0][0].shape), rows[0][1]
            if view is not None and is_worth_keeping(job, view, axes, groups is not None):
                order = (max(map(abs, view.strides)) + 1, *view.strides)
                stack = concatenated([reshaped(f, (1, *f.shape)) for f in factors], 0, order)
        return y, residual and x, stack


def _sum(x: Value, residual: Value) -> tuple[Value]:
    return (x + residual,)


def _affine(weights: int, y: Value, *parameters: Value) -> tuple[Value]:
    """The first `weights` parameters add up to the weight. One more is the bias."""
    cast = [parameter.astype(y.dtype) for parameter in parameters]
    if not weights:
        return (y + cast[0],)
    weight = total_of(cast[:weights])
    return (fma(y, weight, cast[-1]) if len(cast) > weights else y * weight,)


def _tiled(given: Expression, shape: Shape, argument: str) -> Expression:
    sizes = list(zip(given.shape, shape[len(shape) - len(given.shape) :], strict=False))
    if len(given.shape) > len(shape) or any(a != b and (not a or b % a) for a, b in sizes):
        raise ValueError(f"{argument}: got shape {given.shape}, expected sizes that divide {shape}")
    pairs = [(1 if own in (1, full) else full // own, own) for own, full in sizes]
    spaced = reshaped(given, tuple(size for _, own in pairs for size in (1, own)))
    return reshaped(broadcast(spaced, sum(pairs, ())), tuple(map(math.prod, pairs)))


class GroupNormalization(Normalization):
    """A row is a group of channels of an (N, C, ...) array."""

    roles: ClassVar = {**Normalization.roles, "weight": Role.PER_CHANNEL, "bias": Role.PER_CHANNEL}

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return tuple(range(1, rank))

    def cuts(self, x: View, axis: Any, groups: Any) -> list[Cut]:
        return group_cuts(x, groups)

    def rows(self, x: Expression, axis: Any, groups: Any) -> list[tuple[Expression, Shape]]:
        axes, parts = tuple(range(2, len(x.shape) + 1)), []
        for start, stop, size in group_spans(x.shape, groups):
            shape = (x.shape[0], (stop - start) // size, size, *x.shape[2:])
            parts.append((reshaped(sliced(x, 1, start, stop), shape), axes))
        return parts


@dataclass(eq=False, repr=False)
class ManyNormalizations(Operation):
    """`single` on each of `xs`. Results of one layout share an allocation."""

    single: Normalization

    roles: ClassVar = {"xs": Role.DATA, "eps": Role.WHOLE}
    groups = ("xs",)

    def checked(self, arguments: Arguments) -> Arguments:
        return {"xs": tuple(arguments["xs"]), "eps": checked_eps(arguments["eps"])}

    def alone(self, x: Any, eps: float) -> Any:
        given = {"x": x, "eps": eps, "axis": -1, "repeat": False, "keeps_factors": False}
        return call(
            self.single, **dict.fromkeys([*self.single.roles, *self.single.options]) | given
        )

    def plan(self, job: Job, xs: tuple[View, ...], eps: View) -> list[Any]:
        layouts: dict[View, list[int]] = {}
        for n, x in enumerate(xs):
            checked_floats(x=x)
            layouts.setdefault(x._replace(slot=0), []).append(n)
        results: list[Any] = [None] * len(xs)
        for x, members in layouts.items():
            like = x.with_axes(0, 0, (len(members),), (max(map(abs, x.strides), default=0) + 1,))
            stack = job.new(like.shape, x.dtype, like)
            rows = [xs[n] if x.shape else xs[n].inserted(0) for n in members]
            normalize_stack(
                job, self.single.norm, eps, rows, stack if x.shape else stack.inserted(1)
            )
            for index, member in enumerate(members):
                results[member] = Slice(stack, index)
        return results


RMS_NORM = Normalization("rms_norm", Norm())
LAYER_NORM = Normalization("layer_norm", Norm(centered=True))
L2_NORM = Normalization("l2_norm", Norm(floored=True))
GROUP_NORM = GroupNormalization("group_norm", Norm(centered=True, varying_width=True))
L2_NORM_MANY = ManyNormalizations("l2_norm_many", L2_NORM)


def checked_floats(**views: Any) -> dict[str, Any]:
    """Those given. Scalars and weights may also be integers."""
    given = {name: view for name, view in views.items() if view is not None}
    for name, view in given.items():
        if view.dtype.kind == "c" or (
            not is_real_float(view.dtype) and name in ("x", "grad", "residual")
        ):
            raise TypeError(f"{name}: got dtype {view.dtype}, expected a real floating-point type")
    if "weight_offset" in given and "weight" not in given:
        raise ValueError("weight_offset: given without weight")
    return given
