"""Complex scalars as pairs of real ones, so that no back end knows about them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rowfold.scalars.values import (
    Proxy,
    Scalar,
    Scope,
    Value,
    convert,
    primitive,
    promoted_type,
    scope_of,
    select,
)
from rowfold.support.dtypes import COMPLEX64, DType, real_part


class Complex(Proxy):
    __slots__ = ("imag", "real")

    def __init__(self, real: Value, imag: Value) -> None:
        self.real, self.imag = real, imag

    @staticmethod
    def of(value: Value) -> Complex:
        return to_type(value.scope, value, np.promote_types(value.dtype, COMPLEX64))

    @property
    def scope(self) -> Scope:
        return self.real.scope

    @property
    def dtype(self) -> DType:
        return np.promote_types(self.real.dtype, COMPLEX64)

    def _with(self, other: Scalar) -> tuple[Complex, Complex]:
        dtype = promoted_type(self, other)
        return to_type(self.scope, self, dtype), to_type(self.scope, other, dtype)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Value:
        return hypot(self.real, self.imag)

    def __add__(self, other: Scalar) -> Complex:
        a, b = self._with(other)
        return Complex(a.real + b.real, a.imag + b.imag)

    def __sub__(self, other: Scalar) -> Complex:
        a, b = self._with(other)
        return Complex(a.real - b.real, a.imag - b.imag)

    def __rsub__(self, other: Scalar) -> Complex:
        return -self + other

    def __mul__(self, other: Scalar) -> Complex:
        if promoted_type(other).kind != "c":
            return Complex(self.real * other, self.imag * other)
        a, b = self._with(other)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def __truediv__(self, other: Scalar) -> Complex:
        if promoted_type(other).kind != "c":
            return Complex(self.real / other, self.imag / other)
        a, b = self._with(other)
        magnitude = abs(b)
        return a * (b.conjugate() / magnitude) / magnitude

    def __rtruediv__(self, other: Scalar) -> Complex:
        a, b = self._with(other)
        return b / a

    def __pow__(self, exponent: Scalar) -> Complex:
        if type(exponent) is not int or exponent < 1:
            raise TypeError(f"a complex power needs a positive int exponent, but got {exponent}")
        return integer_power(self, exponent)

    def __eq__(self, other: Scalar) -> Any:
        a, b = self._with(other)
        return (a.real == b.real) & (a.imag == b.imag)

    def __ne__(self, other: Scalar) -> Any:
        return ~(self == other)

    def __lt__(self, other: Scalar) -> Value:
        a, b = self._with(other)
        ordered = (a == a) & (b == b)
        return ordered & ((a.real < b.real) | ((a.real == b.real) & (a.imag < b.imag)))

    def __gt__(self, other: Scalar) -> Value:
        a, b = self._with(other)
        return b < a

    def __le__(self, other: Scalar) -> Value:
        return (self < other) | (self == other)

    def __ge__(self, other: Scalar) -> Value:
        return (self > other) | (self == other)

    __radd__, __rmul__ = __add__, __mul__


Value.as_complex = Complex.of


def integer_power(base: Scalar, exponent: int) -> Scalar:
    if exponent == 1:
        return base
    half = integer_power(base * base, exponent // 2)
    return half * base if exponent % 2 else half


def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    large, small = primitive("maximum", a, b), primitive("minimum", a, b)
    ratio = select(large == 0, 0, small / large)
    magnitude = large * primitive("sqrt", ratio * ratio + 1)
    return select((a == np.inf) | (b == np.inf), np.inf, magnitude)


def to_type(scope: Scope, arg: Scalar, dtype: DType) -> Scalar:
    """`convert`, for real and complex types alike."""
    if dtype.kind != "c":
        return convert(scope, arg, dtype)
    pair = (arg, 0) if isinstance(arg, Value) else (arg.real, arg.imag)
    return Complex(*(convert(scope, part, real_part(dtype)) for part in pair))


def choose(condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    """`select`, for real and complex types alike."""
    dtype = promoted_type(chosen, other)
    if dtype.kind != "c":
        return select(condition, chosen, other)
    scope = scope_of(condition, chosen, other)
    a, b = to_type(scope, chosen, dtype), to_type(scope, other, dtype)
    return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def flatten(scalars: Iterable[Scalar]) -> tuple[Any, ...]:
    """The real numbers that make up `scalars`."""
    pairs = ((s.real, s.imag) if s.dtype.kind == "c" else (s,) for s in scalars)
    return tuple(part for pair in pairs for part in pair)


def unflatten(parts: Iterable[Value], dtypes: Sequence[DType]) -> tuple[Scalar, ...]:
    rest = iter(parts)
    return tuple(Complex(next(rest), next(rest)) if d.kind == "c" else next(rest) for d in dtypes)
