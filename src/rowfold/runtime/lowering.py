"""From a node to expressions, and from those to results. All operations share `post` and `out`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowfold.graph.operation import Arguments, Node, Role
from rowfold.numerics.user_formulas import trace_post
from rowfold.planning.expressions import Expression, broadcast, converted, load, mapped
from rowfold.planning.job import Job
from rowfold.planning.partition import plan_expressions
from rowfold.planning.views import View
from rowfold.scalars.casts import check_cast
from rowfold.scalars.tracing import Argument, Formula
from rowfold.support.dtypes import DType, as_dtype, computed

# Those that `post` and `out` apply to, any others, and the kind of sequence that they come in.
OwnResults = tuple[list[Expression], list[Any], type | None]


def type_after(dtype: DType, post: Formula) -> DType:
    """`post` keeps a result's type unless it returns another kind of number."""
    return dtype if post.dtypes[0].kind == computed(dtype).kind else post.dtypes[0]


def post_arguments(node: Node, results: Sequence[Expression]) -> tuple[Any, ...]:
    """The types that `post` is traced with."""
    main = tuple(Argument(computed(y.dtype)) for y in results)
    operands = (Argument(computed(x.dtype), x.weak) for x in node.arguments["operands"])
    return main if node.arguments.get("several") else main[0], *operands


def own_arguments(node: Node) -> Arguments:
    """Those that its operation's `lower` takes."""
    names = (*node.operation.roles, *node.operation.options)
    return {name: node.arguments[name] for name in names if name not in ("out", "out_dtype")}


def own_results(job: Job, node: Node, **further: Any) -> OwnResults:
    operation, arguments = node
    found = operation.lower(job, **own_arguments(node), **further)
    if isinstance(found, Expression):
        return [found], [], None
    count = len(found) if arguments.get("several") else 1
    return [*found[:count]], [*found[count:]], type(found)


def _after_post(job: Job, node: Node, results: list[Expression]) -> Expression:
    post, operands = node.arguments["post"], [*node.arguments["operands"]]
    if not isinstance(post, Formula):  # as it already is in a program
        job.post_arguments = post_arguments(node, results)
        job.traced = trace_post(post, job.post_arguments)
        for slot, constant in enumerate(job.traced.constants, job.arguments):
            operands.append(load(View(slot, np.dtype(type(constant)), (), (), kind="scalar")))
        post = job.traced.formula
    operands = [broadcast(x, results[0].shape) for x in operands]
    return mapped(post, [*results, *operands], type_after(results[0].dtype, post))


def _outs(node: Node) -> list[Any]:
    return [array for _, role, array in node.arrays() if role is Role.OUT]


def lowered(job: Job, node: Node, own: OwnResults | None = None) -> Any:
    """What the node returns, for expressions in place of its arrays and views in place of `out`."""
    (*main,), others, kind = own or own_results(job, node)
    if node.arguments.get("post") is not None:
        main, kind = [_after_post(job, node, main)], kind if others else None
    elif node.arguments.get("operands"):
        raise ValueError("operands: given without post")
    out_dtype = node.arguments.get("out_dtype")
    chosen = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    for n, (y, out) in enumerate(zip(main, _outs(node) or [None], strict=False)):
        if out is not None and out.kind == "memory" and chosen is not None and chosen != out.dtype:
            raise TypeError(f"out: got dtype {out.dtype}, but out_dtype is {chosen}")
        dtype = chosen if out is None else out.dtype
        if dtype is not None:
            check_cast(y.dtype, dtype, "out_dtype" if out is None else "out")
            main[n] = converted(y, dtype)
    return main[0] if kind is None else kind([*main, *others])


def planned(job: Job, results: Any, outs: Sequence[View | None] = ()) -> Any:
    """The views of `results`, which the job now computes. The first ones go into `outs`."""
    stores: list[tuple[Expression, View]] = []

    def view_of(result: Any) -> Any:
        if not isinstance(result, Expression):
            return result and type(result)(map(view_of, result))
        out = outs[len(stores)] if len(stores) < len(outs) else None
        stores.append((result, job.result(result.shape, result.dtype, out, result.like)))
        return stores[-1][1]

    views = view_of(results)
    plan_expressions(job, stores)
    return views


def plan_node(job: Job, node: Node) -> Any:
    return planned(job, lowered(job, node), _outs(node))
