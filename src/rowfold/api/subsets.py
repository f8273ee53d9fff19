"""Makes public what can stand where `axis` stands."""

import operator
from typing import Any, TypeVar

from rowfold.api import elementwise, reduce, scans, spreads  # noqa: F401  (they define operations)
from rowfold.api.docstrings import public
from rowfold.operations.subsets import derive_operations
from rowfold.planning.subsets import Subsets
from rowfold.runtime.libraries import refuse_lazy

_Kind = TypeVar("_Kind", bound=type[Subsets])


def integer(value: Any, argument: str) -> int:
    if type(value) is not int:
        refuse_lazy(value, argument)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument}: got {value!r}, expected an int")
    return operator.index(value)


def stands_for_axis(kind: _Kind) -> _Kind:
    derive_operations(kind)
    return public({"axis": "The axis that it divides."})(kind)
