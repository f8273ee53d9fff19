"""Modules that pickles of format version 1 name, for a model that holds a function or an operator."""

import sys

from rowfold.numerics import math, monoids

_package = sys.modules["rowfold"]
sys.modules |= {f"rowfold.{name}": _package for name in ("formulas", "norms", "norm_gradients")}
sys.modules |= {f"rowfold.{name}": _package for name in ("reductions", "scans", "rows", "bags")}
sys.modules |= {"rowfold.formulas.math": math, "rowfold.formulas.monoids": monoids}
