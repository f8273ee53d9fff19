"""The functions that formulas may call."""

from rowfold.numerics.math import *  # noqa: F403
from rowfold.numerics.math import __all__ as __all__
