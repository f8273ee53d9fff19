"""Chooses scales for formats with sub-blocks, whose values are `d * scale * code - m * minimum`.

Each sub-block first gets a grid of real numbers: codes that span its values, then the line that fits
those codes by least squares. The widest and the deepest grid of a block set `d` and `m`. Each sub-block
then tries the integer scales and minima around its own grid, and keeps those with the least squared
error. That is the error of the values as they will be decoded, so no later rounding spoils the choice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowfold.numerics.accumulators import total_of
from rowfold.numerics.encoders import bounds, extreme, greater, lesser
from rowfold.numerics.packing import IntegerField, Packing
from rowfold.scalars.values import Scalar, Value, copysign, fma, select
from rowfold.support.dtypes import FLOAT16, FLOAT32, INT32

# Adding this rounds a float32 to an integer, and leaves that in its low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_ROUNDER_BITS = int(_ROUNDER.view(INT32))
_HALF_OF_LEAST_FLOAT16 = 2.0**-25
_LEAST_SPACING = 1 / 6  # of a step, between the minima tried; closer ones give the same codes
_CHAINS = 2  # of multiply-adds in a sum, so that one runs while the other waits


class Grid(NamedTuple):
    """The numbers `step * code - depth`."""

    step: Value
    depth: Scalar = None  # where the format has no minima


def _nearest_bits(field: IntegerField, x: Value, inverse: Value) -> Value:
    bits = fma(x, inverse, _ROUNDER).view(INT32)
    return lesser(greater(bits, _ROUNDER_BITS + field.low), _ROUNDER_BITS + field.high)


def _nearest(field: IntegerField, x: Value, inverse: Value) -> Value:
    """The field's integer that is nearest to `x * inverse`, as a float."""
    return _nearest_bits(field, x, inverse).view(FLOAT32) - _ROUNDER


def _ratio(a: Scalar, b: Value) -> Value:
    return select(b == 0, 0, a / b)


def _dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    sums = [a[n] * b[n] for n in range(_CHAINS)]
    for n in range(_CHAINS, len(a)):
        sums[n % _CHAINS] = fma(a[n], b[n], sums[n % _CHAINS])
    return total_of(sums)


def fitted_grid(packing: Packing, values: Sequence[Value]) -> Grid:
    code = packing.code
    if packing.minimum is None:
        inverse = _ratio(code.low, extreme(values))
        codes = [_nearest(code, x, inverse) for x in values]
        return Grid(_ratio(_dot(values, codes), _dot(codes, codes)))
    least, greatest = bounds(values)
    depth = greater(-least, 0)  # a minimum can only lower the grid
    heights = [x + depth for x in values]
    inverse = _ratio(code.high, greatest + depth)
    codes = [_nearest(code, y, inverse) for y in heights]
    total, squares, products = total_of(codes), _dot(codes, codes), _dot(heights, codes)
    intercept = _ratio(
        squares * total_of(heights) - total * products, len(codes) * squares - total * total
    )
    intercept = lesser(intercept, depth)
    return Grid(_ratio(products - intercept * total, squares), depth - intercept)


def _unit(numbers: Sequence[Value], integer: int) -> Value:
    """The float16 by which `integer` gives the farthest of `numbers`.

    Among subnormals it rounds away from zero, or tiny values would be clipped or lost.
    """
    unit = extreme(numbers) / integer
    return copysign(abs(unit) + _HALF_OF_LEAST_FLOAT16, unit).astype(FLOAT16).astype(FLOAT32)


def block_scales(packing: Packing, grids: Sequence[Grid], headroom: int) -> dict[str, Value]:
    """`d`, and `m` if the format has minima."""
    scale, minimum = packing.scale, packing.minimum
    assert scale is not None
    farthest = scale.low + headroom if scale.low else scale.high - headroom
    halves = {"d": _unit([grid.step for grid in grids], farthest)}
    if minimum is not None:
        halves["m"] = _unit([grid.depth for grid in grids], minimum.high)
    return halves


def nearby_scale(packing: Packing, d: Value, fit: Grid, away: Value) -> Value:
    """The integer scale that lies `away` from the fitted step, as a float."""
    assert packing.scale is not None
    return _nearest(packing.scale, fma(away, d, fit.step), _ratio(1, d))


def nearby_minimum(packing: Packing, m: Value, fit: Grid, step: Value, away: Value) -> Value:
    """The integer minimum `away` tries from the one that keeps the grid's middle in place."""
    assert packing.minimum is not None
    depth = fma(step - fit.step, packing.code.high / 2, fit.depth)
    spacing = greater(m, step * _LEAST_SPACING)
    return _nearest(packing.minimum, fma(away, spacing, depth), _ratio(1, m))


def _heights(grid: Grid, values: Sequence[Value]) -> Sequence[Value]:
    return values if grid.depth is None else [x + grid.depth for x in values]


def squared_error(code: IntegerField, grid: Grid, values: Sequence[Value]) -> Value:
    inverse, down = _ratio(1, grid.step), -grid.step
    errors = [fma(down, _nearest(code, y, inverse), y) for y in _heights(grid, values)]
    return _dot(errors, errors)


def nearest_codes(code: IntegerField, grid: Grid, values: Sequence[Value]) -> list[Value]:
    inverse = _ratio(1, grid.step)
    return [_nearest_bits(code, y, inverse) - _ROUNDER_BITS for y in _heights(grid, values)]
