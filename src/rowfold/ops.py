"""The built-in operators of `reduce` and `scan`."""

from rowfold.numerics import monoids as _monoids

add = _monoids.ADD
multiply = _monoids.MULTIPLY
minimum = _monoids.MINIMUM
maximum = _monoids.MAXIMUM
logaddexp = _monoids.LOGADDEXP
hypot = _monoids.HYPOT
logical_and = _monoids.LOGICAL_AND
logical_or = _monoids.LOGICAL_OR
bitwise_and = _monoids.BITWISE_AND
bitwise_or = _monoids.BITWISE_OR
bitwise_xor = _monoids.BITWISE_XOR
