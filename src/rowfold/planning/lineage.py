"""What lies before and after each expression of a program, found in one pass over it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from operator import or_

from rowfold.planning.expressions import Collective, Expression, Load


class Lineage:
    def __init__(self, outputs: Iterable[Expression]) -> None:
        self.outputs = dict.fromkeys(outputs)
        self.readers: dict[Expression, set[Expression]] = defaultdict(set)
        found = [*self.outputs]
        for x in found:
            for arg in x.inputs:
                found += [] if arg in self.readers or arg in self.outputs else [arg]
                self.readers[arg].add(x)
        self.height: dict[Expression, int] = {}  # the longest path back to a load
        self.nearest: dict[Expression, frozenset[Collective]] = {}  # reach it through no other
        # All those that it depends on, itself included, with a bit for each.
        self.arrays: dict[Expression, int] = {}
        self.collectives: dict[Expression, int] = {}
        for number, x in enumerate(sorted(found, key=lambda x: x.serial)):
            self.height[x] = max((self.height[arg] + 1 for arg in x.inputs), default=0)
            self.arrays[x] = reduce(or_, (self.arrays[arg] for arg in x.inputs), 0)
            self.collectives[x] = reduce(or_, (self.collectives[arg] for arg in x.inputs), 0)
            self.nearest[x] = frozenset().union(*(self.nearest[arg] for arg in x.inputs))
            if isinstance(x, Load) and x.size > 1:
                self.arrays[x] = 1 << number
            if isinstance(x, Collective):
                self.collectives[x] |= 1 << number
                self.nearest[x] = frozenset([x])

    def lengths(self, x: Expression) -> set[int]:
        """Of the rows of the nearest collectives."""
        return {whole.length for whole in self.nearest[x]}

    def feeds(self, whole: Collective, other: Expression) -> bool:
        return whole is not other and not self.collectives[whole] & ~self.collectives[other]
