"""The functions that formulas may call."""

from rowfold.formulas.math import *  # noqa: F403
from rowfold.formulas.math import __all__ as __all__
