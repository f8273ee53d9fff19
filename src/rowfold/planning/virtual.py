"""Looked-up and decoded rows as one view, which any kernel can load from.

No single stride leads from one such element to the next, but several do together: one in the ids, one
in each plane of the table, and for a quantized table one along the decoded row. A virtual stride packs
these into one long integer, a field for each. Slicing, splitting and merging axes are linear, so the
planner treats the view like any other. The ids take the top field, which makes their axes outermost.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rowfold.planning.views import View
from rowfold.planning.work import Decoding, Lookup
from rowfold.support.dtypes import DType

_FIELD = 1 << 64


class Access(NamedTuple):
    """What the fields of a virtual view count in."""

    fields: tuple[View, ...]  # the column if quantized, then the planes, then the ids if any
    decoding: Decoding | None
    codebooks: tuple[int, ...]  # their addresses, on a device that keeps them in memory
    lookup: Lookup | None  # with the ids in their own shape


def _packed(numbers: Iterable[int]) -> int:
    return sum(number * _FIELD**place for place, number in enumerate(numbers))


def _unpacked(packed: int, count: int) -> list[int]:
    numbers = []
    for _ in range(count):
        packed, biased = divmod(packed + _FIELD // 2, _FIELD)
        numbers.append(biased - _FIELD // 2)
    return numbers


def virtual_view(access: Access, dtype: DType) -> View:
    """The fields all have its shape."""
    fields = access.fields
    return View(
        slot=fields[0].slot,
        dtype=dtype,
        shape=fields[0].shape,
        strides=tuple(map(_packed, zip(*(field.strides for field in fields), strict=True))),
        offset=_packed(field.offset for field in fields),
        kind="table",
        access=access,
    )


def fields_of(view: View) -> Sequence[View]:
    """As plain views, with all that has been done to `view` since it was made."""
    fields = view.access.fields
    offsets, *strides = (_unpacked(packed, len(fields)) for packed in (view.offset, *view.strides))
    return [
        field._replace(
            shape=view.shape, strides=tuple(own[n] for own in strides), offset=offsets[n]
        )
        for n, field in enumerate(fields)
    ]
