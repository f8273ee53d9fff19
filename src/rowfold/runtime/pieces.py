"""Runs a call on a piece of the axes that it combines, with the states of the other pieces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rowfold.graph.operation import Arguments, Node, Operation, Role
from rowfold.planning.expressions import load
from rowfold.planning.job import Job
from rowfold.planning.shards import Span, Stage
from rowfold.runtime.calls import execute
from rowfold.runtime.libraries import LIBRARIES, Array, Deferred, Library
from rowfold.support import forks

State = Sequence[Array]
_STAGED: dict[str, Operation] = {}


class Held(NamedTuple):
    """Says that one of a call's arrays is only a part, along its own `axis`, of what it stands for."""

    array: int  # its place among `Node.arrays`
    axis: int
    span: Span  # of the data


def state_of(node: Node, pieces: tuple[Held, ...], gathered: State = ()) -> State:
    """Of the piece. Or else of the `gathered` states together, and then no array of `node` is read."""
    unfinished = {"post": None, "operands": (), "out_dtype": None, "several": False}
    own = {"pieces": pieces, "states": tuple(gathered), "rank": None, "finishes": False}
    return execute(_staged(node.operation), node.arguments | unfinished | own)


def result_of(node: Node, pieces: tuple[Held, ...], gathered: State, rank: int | None) -> Any:
    """See `Stage` for `gathered` and `rank`. A reduction reads nothing of the piece."""
    own = {"pieces": pieces, "states": tuple(gathered), "rank": rank, "finishes": True}
    return execute(_staged(node.operation), node.arguments | own)


class Piece:
    """Stands in a call for a rank's part of an array."""

    def __init__(
        self, local: Array, span: Span, rank: int, exchange: Callable[[Array], Array]
    ) -> None:
        self.local, self.span, self.rank, self.exchange = local, span, rank, exchange
        self.shape, self.dtype = local.shape, local.dtype

    def run(self, node: Node) -> Any:
        arrays, span = [array for _, _, array in node.arrays()], self.span
        local = node.with_arrays(x.local if isinstance(x, Piece) else x for x in arrays)
        pieces = tuple(Held(n, span.axis, span) for n, x in enumerate(arrays) if type(x) is Piece)
        return result_of(local, pieces, [*map(self.exchange, state_of(local, pieces))], self.rank)


def _staged(inner: Operation) -> Operation:
    if (name := f"{inner.name}.staged") not in _STAGED:
        with forks.lock:  # a name can be taken only once
            _STAGED[name] = _STAGED.get(name) or _new_staged(name, inner)
    return _STAGED[name]


def _new_staged(name: str, inner: Operation) -> Operation:
    """`inner`, lowered on arrays of the whole size. It gives a state, unless it `finishes`."""

    class Staged(Operation):
        roles = {**inner.roles, "states": Role.WHOLE}  # noqa: RUF012
        groups = (*inner.groups, "states")
        options = (*inner.options, "pieces", "rank", "finishes")

        def lower(
            self, job: Job, states: Any, pieces: Any, rank: Any, finishes: bool, **given: Any
        ) -> Any:
            outs = (None,) * len(given["x"]) if "out" in inner.groups else None
            node = Node(inner, given | {"out": outs})
            arrays = [x for _, _, x in node.arrays()]
            for n, axis, (_, start, _, size) in pieces:
                view = arrays[n].view
                arrays[n] = load(view.sliced(len(view.shape) + axis, -start, size - start))
            stage = job.stage = Stage(sorted({held.span for held in pieces}), states, rank)
            whole = node.with_arrays(arrays).arguments
            results = inner.lower(job, **{name: whole[name] for name in given})
            return results if finishes else stage.states

        def bad_indices(self, arguments: Arguments) -> IndexError:
            return inner.bad_indices(arguments)

    return Staged(name)


class _Pieces(Library):
    def read(self, array: Array) -> tuple[Hashable, int]:
        raise Deferred(array.run)


LIBRARIES[Piece] = _Pieces()
