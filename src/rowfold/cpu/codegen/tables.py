"""Loads from a virtual view: a vector of a table's rows, looked up and decoded.

Ids have been checked by an earlier kernel. The hardware cannot predict where they lead, so each load
also prefetches the same place in the row of a later id.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rowfold.codegen.arguments import Operand
from rowfold.codegen.emitter import Cursor, Fields, is_fixed
from rowfold.codegen.tables import TableOperand, is_along_row
from rowfold.cpu.codegen.decode import BlockDecoder
from rowfold.cpu.codegen.emitter import LANES
from rowfold.cpu.codegen.memory import MemoryEmitter
from rowfold.scalars.values import Scalar, Value, select
from rowfold.support.dtypes import BOOL, FLOAT32, INT64


class Cpu(MemoryEmitter):
    """All that a CPU kernel is written against."""

    def read_table(
        self, operand: Operand, offset: Fields, step: Any, mask: Any, vector_width: int
    ) -> list[Any]:
        table = operand.table
        if table.decoding is None:
            return self._dense(table, offset, step or Fields((0, 0)), mask)
        if is_fixed(step, 0):
            return [self._one_decoded(table, offset)]
        if table.grain == LANES and is_along_row(step):
            vector = self._decoded(table, offset)
        elif table.grain == LANES and is_along_row(step, -1):
            vector = self._decoded(table, offset + (LANES - 1) * step)
            vector = self.shuffle(vector, vector, np.arange(LANES)[::-1])
        else:
            return [self._decoded_by_lanes(table, offset, step, mask)]
        return [vector if mask is None else select(mask, vector, 0)]

    def row_of(self, table: TableOperand, offset: Fields, later: bool = False) -> Cursor:
        if (ids := table.ids) is None:
            return table.row(offset, 0)
        place = ids.clamped(offset[-1] + ids.ahead) if later else offset[-1]
        if ids.operand.kind != "memory":
            return table.row(offset, self.read_one(ids.operand, place).astype(INT64))
        number = self.fetch(ids.operand.base, ids.operand.dtype, place)
        # No store changes an id, so LLVM may take this load out of the loop along the row.
        number.ref.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return table.row(offset, number.astype(INT64))

    def _dense(self, table: TableOperand, offset: Fields, step: Fields, mask: Any) -> list[Any]:
        assert table.ids is not None
        (plane,), (own_step, id_step) = table.planes, step
        if is_fixed(id_step, 0):
            if is_fixed(own_step, 1):
                (later,) = self.row_of(table, offset, later=True).offsets
                self.prefetch(plane.base, later * plane.dtype.itemsize)
            return self.read(plane, self.row_of(table, offset).offsets[0], own_step, mask)
        (numbers,) = self.read(table.ids.operand, offset[-1], id_step, mask)
        (places,) = table.row(offset, numbers.astype(INT64)).offsets
        # A mask and a step that is not fixed make it a gather, which takes an offset for each lane.
        every = self.constant(True, BOOL) if mask is None else mask
        return self.read(plane, places, self.index(own_step), every)

    def _decoded(self, table: TableOperand, offset: Fields) -> Value:
        """The aligned vector that holds the value at `offset`."""
        assert table.decoding is not None
        column, values = self.index(offset[0]), table.decoding.format.values
        block, index = table.block(self.row_of(table, offset), column)
        if table.ids is not None:
            later = self.row_of(table, offset, later=True)
            for plane, start, size in zip(*later, table.decoding.plane_bytes, strict=True):
                self.prefetch(plane.base, start + column * size // values)
        return self.splat(BlockDecoder(self, table.decoding, block, index // LANES).vector(0))

    def _one_decoded(self, table: TableOperand, offset: Fields) -> Value:
        return self.lane(self._decoded(table, offset), self.index(offset[0]) % LANES)

    def _decoded_by_lanes(
        self, table: TableOperand, offset: Fields, step: Fields, mask: Any
    ) -> Value:
        """For lanes that run across rows, or from a column that no vector of a block starts at."""
        vector = self.variable(self.splat(self.constant(0, FLOAT32)))
        with self.loop(0, LANES) as lane:
            wanted: Scalar = self.constant(True, BOOL) if mask is None else self.lane(mask, lane)
            with self.when(wanted):
                value = self._one_decoded(table, offset + step * lane)
                vector.set([self.with_lane(vector.get()[0], lane, value)])
        return vector.get()[0]
