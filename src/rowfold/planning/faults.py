"""Values that a kernel cannot encode. A CPU job returns the fault; a GPU leaves it in its alarm."""

from __future__ import annotations

from rowfold.numerics.blocks import Format
from rowfold.numerics.formats import FORMATS

NOT_FINITE, TOO_LARGE = 1, 2
_CAUSE_SHIFT = 8  # below it is the format's id; a job's other failures are smaller numbers


def value_fault(cause: int, format: Format) -> int:
    return cause << _CAUSE_SHIFT | format.id


def bad_values(status: int) -> str | None:
    """What was wrong with them, if that is why a job failed."""
    cause, id = divmod(status, 1 << _CAUSE_SHIFT)
    if not cause:
        return None
    name = next(format.name for format in FORMATS.values() if format.id == id)
    if cause == NOT_FINITE:
        return f"NaN or infinity, which {name} cannot hold"
    return f"values too large for the float16 scales of {name}"
