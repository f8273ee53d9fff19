"""The norms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from rowfold.graph.operation import Arguments, Operation, Role
from rowfold.numerics.norms import Forward, Norm
from rowfold.planning.job import Job
from rowfold.planning.norm_shapes import Cut, group_cuts, per_channel, repeat_cut
from rowfold.planning.normalize import new_factors, normalize, normalize_stack
from rowfold.planning.views import Shape, View, reduced_axes
from rowfold.runtime.options import checked_eps, checked_offset
from rowfold.runtime.plans import Slice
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
            return per_channel(view, x, argument)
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

    def plan(
        self, job: Job, x: View, residual: View | None, weight: View | None,
        weight_offset: View | None, bias: View | None, eps: View, out: View | None,
        axis: Any, groups: Any, repeat: bool, out_dtype: Any, keeps_factors: bool,
    ) -> Any:  # fmt: skip
        """With `keeps_factors`, for autograd, the result is (y, s or None, factors or None)."""
        given = checked_floats(
            x=x, residual=residual, weight=weight, weight_offset=weight_offset, bias=bias
        )
        cuts, dtype = self.cuts(x, axis, groups), computed(x.dtype)
        ready: dict[str, View] = {}
        if repeat:
            parameters: dict[str, View] = {
                name: given[name] for name in ("weight", "bias") if name in given
            }
            cuts[0], ready = repeat_cut(job, x, cuts[0][1], parameters)
        inputs = {
            name: self.fitted(view, x, name) for name, view in given.items() if name not in ready
        }
        post, operands = job.post(dtype, x.shape)
        outputs = [job.result(x.shape, x.dtype, out, out_dtype, like=x)]
        outputs += [] if residual is None else [job.new(x.shape, x.dtype, like=x)]
        job.in_place.update(view.slot for view in inputs.values())
        formulas = Forward(
            self.norm, dtype, None if residual is None else x.dtype,
            (weight is not None) + (weight_offset is not None), bias is not None, post,
        )  # fmt: skip
        factors = (
            new_factors(job, formulas, cuts[0][0](x), cuts[0][1], groups is not None)
            if keeps_factors and len(cuts) == 1
            else None
        )
        for cut, axes in cuts:
            views = [ready[name] if name in ready else cut(inputs[name]) for name in given]
            normalize(
                job,
                formulas,
                eps,
                [*views, *map(cut, operands)],
                [*map(cut, outputs)],
                axes,
                factors,
            )
        if keeps_factors:
            return outputs[0], residual and outputs[1], factors
        return outputs[0] if residual is None else tuple(outputs)


class GroupNormalization(Normalization):
    """A row is a group of channels of an (N, C, ...) array."""

    roles: ClassVar = {**Normalization.roles, "weight": Role.PER_CHANNEL, "bias": Role.PER_CHANNEL}

    def axes(self, arguments: Arguments, rank: int) -> Shape:
        return tuple(range(1, rank))

    def cuts(self, x: View, axis: Any, groups: Any) -> list[Cut]:
        return group_cuts(x, groups)


@dataclass(eq=False, repr=False)
class ManyNormalizations(Operation):
    """`single` on each of `xs`. Results of one layout share an allocation."""

    single: Normalization

    roles: ClassVar = {"xs": Role.DATA, "eps": Role.WHOLE}
    groups = ("xs",)

    def checked(self, arguments: Arguments) -> Arguments:
        return {"xs": tuple(arguments["xs"]), "eps": checked_eps(arguments["eps"])}

    def plan(self, job: Job, xs: tuple[View, ...], eps: View) -> list[Any]:
        layouts: dict[View, list[int]] = {}
        for n, x in enumerate(xs):
            checked_floats(x=x)
            layouts.setdefault(x._replace(slot=0), []).append(n)
        results: list[Any] = [None] * len(xs)
        for x, members in layouts.items():
            like = x.with_axes(0, 0, (len(members),), (max(map(abs, x.strides), default=0) + 1,))
            stack = job.new(like.shape, x.dtype, like)
            formulas = Forward(self.single.norm, computed(x.dtype), None, 0, False, None)
            rows = [xs[n] if x.shape else xs[n].inserted(0) for n in members]
            normalize_stack(job, formulas, eps, rows, stack if x.shape else stack.inserted(1))
            for index, member in enumerate(members):
                results[member] = Slice(stack, index)
        return results


RMS_NORM = Normalization("rms_norm", Norm())
LAYER_NORM = Normalization("layer_norm", Norm(centered=True))
L2_NORM = Normalization("l2_norm", Norm(floored=True))
GROUP_NORM = GroupNormalization("group_norm", Norm(centered=True, varying_width=True))
L2_NORM_MANY = ManyNormalizations("l2_norm_many", L2_NORM)


def checked_floats(**views: View | None) -> dict[str, View]:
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
