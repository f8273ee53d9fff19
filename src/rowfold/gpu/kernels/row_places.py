"""Where each lane's elements lie in a row, and how they are read and written.

A row's vectors are striped over its group's lanes, `loads` to each in a round, so that loads coalesce.
Where the order of the elements matters, lanes should hold runs of neighbours, since each run costs
an exchange between lanes. Then a vector may be longer than one access, and the block deals it out
through shared memory; or a lane takes all its vectors side by side.

A row may have several axes, such as channels and pixels in a group norm. A segment is its extent along
the last one. A vector may straddle two segments where only their parameters tell them apart.

Rows of an odd length start anywhere in a vector. A realigned row takes its vectors from the first
aligned address on, and the few elements at its two edges go one to a lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.gpu.codegen.memory import PrefixMask
from rowfold.gpu.codegen.thread_groups import GpuEmitter, ThreadGroups
from rowfold.gpu.kernels.indexing import IndexSpace
from rowfold.gpu.kernels.launch import operands
from rowfold.planning.views import View, regroup
from rowfold.scalars.complexes import choose
from rowfold.scalars.values import Scalar, Value, primitive, select


def is_flat(view: View, kept: int) -> bool:
    """Whether the axes of a row merge into one."""
    return regroup([view], range(kept, len(view.shape)))[1] == (1,)


def by_flat_index(view: View, kept: int, vector_width: int) -> Operand:
    """An operand with two more axes: the flat index in the row, and the place in a vector.

    A flat operand moves by the flat index alone, which takes no division. The others ignore it.
    """
    ndim, flat = len(view.shape), is_flat(view, kept)
    if flat:
        view = view.with_axes(kept, ndim - 1, (), ())
    (operand,) = operands([view], -1, vector_width)
    *outer, step = operand.strides
    last = (*(0,) * (ndim - kept), step) if flat else (step, 0)
    return operand._replace(strides=(*outer, *last, step))


class Place(NamedTuple):
    """Where one of a lane's vectors lies in a row."""

    first: Value  # the flat index of its first element
    mask: Value | None  # whether it starts inside the row; None if it surely lies inside
    width: int


class RowLayout(NamedTuple):
    row: IndexSpace  # the row's axes, in vectors
    groups: ThreadGroups
    loads: int  # vectors for each lane, in one round
    unmasked_loads: int | None  # of those; None if the row takes several rounds
    blocked: bool  # a lane's vectors are neighbours
    segment_length: Any  # if a vector may straddle two segments
    dealt_length: Any  # of the row, if vectors are dealt out; the last may then be cut short
    grain: int  # a factor of that length, which masks work in
    realigned_length: Any = None  # of the row, if it is realigned
    head: Any = 0  # elements before its first vector; see `starting_at`

    @property
    def width(self) -> Any:
        """Elements in a row."""
        lengths = [n for n in (self.dealt_length, self.realigned_length) if n is not None]
        return lengths[0] if lengths else self.row.total * self.row.vector_width

    @property
    def whole_vectors(self) -> Any:
        """In every row, at the least."""
        is_ragged = self.dealt_length is not None or self.realigned_length is not None
        return self.row.total - int(is_ragged)

    def starting_at(self, offset: Scalar) -> RowLayout:
        """For the row at that offset in the arrays, which all agree on where vectors start."""
        if self.realigned_length is None:
            return self
        return self._replace(head=-offset % self.row.vector_width)

    def _own_vectors(self) -> Any:
        if self.realigned_length is None:
            return self.row.total
        return (self.realigned_length - self.head) // self.row.vector_width

    def edges(self, k: GpuEmitter) -> list[Place]:
        """This lane's, of the elements before and after a realigned row's vectors."""
        if self.realigned_length is None:
            return []
        lane, width = k.index(k.group_and_lane(self.groups)[1]), self.row.vector_width
        turns = (lane + n for n in range(0, 2 * width - 2, self.groups.size))
        firsts = (select(n < self.head, n, n + self._own_vectors() * width) for n in turns)
        return [Place(first, first < self.realigned_length, 1) for first in firsts]

    @property
    def run_length(self) -> int:
        """How many neighbouring elements a lane holds."""
        return self.row.vector_width * (self.loads if self.blocked else 1)

    def places(self, k: GpuEmitter, base: Scalar = 0, unmasked: bool = False) -> list[Place]:
        """This lane's, in the round that starts at vector `base`."""
        lane, places = k.index(k.group_and_lane(self.groups)[1]), []
        first, step = (lane * self.loads, 1) if self.blocked else (lane, self.groups.size)
        for load in range(self.loads):
            vector = first + base + load * step
            inside = unmasked or load < (self.unmasked_loads or 0)
            mask = None if inside else vector < self._own_vectors()
            start = vector * self.row.vector_width
            start = start if is_fixed(self.head, 0) else start + self.head
            places.append(Place(start, mask, self.row.vector_width))
        return places

    def indices(self, k: GpuEmitter, place: Place, element: int = 0) -> list[Value]:
        """Along each axis of the row, and then the flat index, as `by_flat_index` expects."""
        by_elements = self.row._replace(vector_width=1)
        return [*by_elements.indices(k, place.first + element), place.first + element]

    def valid(self, place: Place) -> list[Value | None]:
        """For each element of a vector, whether it is inside the row."""
        if self.dealt_length is None or place.mask is None:
            return [place.mask] * place.width
        left = self.dealt_length - place.first
        return [left > n - n % self.grain for n in range(self.row.vector_width)]

    def read(
        self, k: GpuEmitter, start: Cursor, place: Place, eviction: str = ""
    ) -> list[tuple[Any, ...]]:
        """For each element of a vector, the values of all operands. `start` is at the row."""
        width, mask = place.width, self._mask(place)

        def read(cursor: Cursor, element: int) -> list[tuple[Any, ...]]:
            moved = self._moved(k, cursor, place, element)
            return moved.read(k, -1, mask, vector_width=width, eviction=eviction)

        values = read(start, 0)
        if self.segment_length is None:
            return values
        # Elements past the end of this segment take the parameters of the vector's last element.
        stepping = [n for n, own in enumerate(start.operands) if self._steps_by_segment(own)]
        beyond = dict(zip(stepping, read(start.picked(stepping), width - 1)[0], strict=True))
        left = self.segment_length - self.indices(k, place)[-2]
        return [
            tuple(
                choose(left > element, own, beyond[n]) if n in beyond else own
                for n, own in enumerate(mine)
            )
            for element, mine in enumerate(values)
        ]

    def write(
        self,
        k: GpuEmitter,
        start: Cursor,
        place: Place,
        results: Sequence[Sequence[Any]],
        exists: Value | None = None,
    ) -> None:
        """`exists` says whether the row does."""
        self._moved(k, start, place).write(k, -1, results, self._mask(place, exists))

    def prefetch(self, k: GpuEmitter, start: Cursor, places: Sequence[Place]) -> None:
        arrays = start.picked([n for n, own in enumerate(start.operands) if own.kind == "memory"])
        for place in places:
            last = (self.row.total - 1) * self.row.vector_width
            inside = place._replace(first=primitive("minimum", place.first, last))
            k.prefetch(self._moved(k, arrays, inside))

    def _moved(self, k: GpuEmitter, start: Cursor, place: Place, element: int = 0) -> Cursor:
        indices = self.indices(k, place, element)
        return start.at(indices, -1 - len(indices))

    def _mask(self, place: Place, exists: Value | None = None) -> Value | PrefixMask | None:
        if self.dealt_length is not None:
            left = self.dealt_length - place.first
            return PrefixMask(left if exists is None else select(exists, left, 0), self.grain)
        if exists is None:
            return place.mask
        return exists if place.mask is None else exists & place.mask

    def _steps_by_segment(self, operand: Operand) -> bool:
        axes = len(self.row.inner) + 1  # of the row; `by_flat_index` adds two after them
        own = operand.strides[-2 - axes : -2]
        return not all(is_fixed(stride, 0) for stride in own)
