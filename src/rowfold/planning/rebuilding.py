"""Makes expressions again on other arrays, or for a whole batch of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowfold.planning import expressions as e
from rowfold.planning.expressions import Expression, Unknown
from rowfold.planning.views import Shape


def unknown(x: Expression) -> Unknown:
    return Unknown(x.shape, x.dtype, (), x.order)


def made_from(results: Iterable[Expression | None], sources: Iterable[Expression]) -> list[Any]:
    """The expressions on the way from `sources` to `results`, each after its inputs."""
    reached = set(sources)
    oldest = min((x.serial for x in reached), default=None)
    seen = {x for x in results if x and oldest is not None and x.serial > oldest}
    for x in (pending := [*seen]):
        pending += (new := {arg for arg in x.inputs if arg.serial > oldest} - seen)  # type: ignore[operator]
        seen |= new
    found = []
    for x in sorted(seen, key=lambda x: x.serial):
        if not reached.isdisjoint(x.inputs):
            reached.add(x)
            found.append(x)
    return found


def rebuilt(
    results: Sequence[Expression | None], arrays: Mapping[Any, Expression], batch: Shape = ()
) -> list[Any]:
    """With each unknown replaced. Its array has one more first axis if there is a `batch` size.

    All results then have that axis too.
    """
    new: dict[Expression, Any] = dict(arrays)

    def aligned(x: Expression, rank: int) -> Expression:
        """It broadcasts against what has `rank` axes besides the batch."""
        ones = (1,) * (rank - len(x.shape))
        return (
            e.reshaped(new[x], (*batch, *ones, *x.shape)) if batch and x in new else new.get(x, x)
        )

    def whole(x: Expression) -> Expression:
        return e.broadcast(new.get(x, x), (*batch, *x.shape))

    for x in made_from(results, arrays):
        shape, first, shift = (*batch, *x.shape), x.inputs[0], len(batch)
        args = [aligned(arg, len(x.shape)) for arg in x.inputs if not isinstance(x, e.Result)]
        if isinstance(x, e.Mapped):
            new[x] = e.broadcast(e.mapped(x.function, args, x.dtype, type(x)), shape)
        elif isinstance(x, e.Collective):
            elements, axes = [whole(first), *args[1 : x.arity]], tuple(a + shift for a in x.axes)
            order = elements[0].order if x.shape == x.domain else None
            new[x] = e.collective(x.step, elements, args[x.arity :], axes, x.dtypes, order)
        elif isinstance(x, e.Result):
            new[x] = new[first][x.number]
        elif isinstance(x, e.Transposed):
            new[x] = e.transposed(new[first], (*range(shift), *(a + shift for a in x.axes)))
        elif isinstance(x, e.Sliced):
            stop = x.start + x.shape[x.axis] * x.step
            new[x] = e.sliced(new[first], x.axis + shift, x.start, stop, x.step)
        elif isinstance(x, e.Reshaped):
            new[x] = e.reshaped(new[first], shape)
        elif isinstance(x, e.Concatenated):
            new[x] = e.concatenated([*map(whole, x.inputs)], x.axis + shift)
        elif x.takes_batches or not batch:
            new[x] = replace(x, shape=shape, inputs=(*map(whole, x.inputs),))
        else:
            new[x] = _one_by_one(x, new, *batch)
    return [x and whole(x) for x in results]


def _one_by_one(
    source: e.Source, batched: Mapping[Expression, Expression], size: int
) -> Expression:
    def sample(x: Expression, n: int) -> Expression:
        return e.reshaped(e.sliced(batched[x], 0, n, n + 1), x.shape) if x in batched else x

    each = (replace(source, inputs=(*(sample(x, n) for x in source.inputs),)) for n in range(size))
    parts = [e.reshaped(y, (1, *source.shape)) for y in each]
    return e.concatenated(parts, 0) if size else e.broadcast(source, (0, *source.shape))
