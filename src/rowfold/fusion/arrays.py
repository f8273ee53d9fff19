"""Stand-ins for arrays: their operators and indexing. `twins` gives them their library's methods."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from rowfold.api.lookups import get_rows
from rowfold.fusion.dialects import NUMPY, TORCH, Dialect, Kind, is_weak
from rowfold.fusion.numbers import with_wide_as_floats
from rowfold.fusion.trace import STAND_INS, StandIn, Trace, fixed, is_number
from rowfold.fusion.type_tests import is_users_type_test
from rowfold.graph.program import INPUTS, Ref
from rowfold.operations.elementwise import ARITHMETIC, ASTYPE, COMPARISONS, apply
from rowfold.operations.rearranging import ARRANGE, RESHAPE, SLICE, TRANSPOSE
from rowfold.planning.views import same_shape
from rowfold.runtime.calls import call
from rowfold.runtime.libraries import LIBRARIES, SEQUENCES, Scalars, as_numpy
from rowfold.support.dtypes import INT64, DType, as_dtype


def refused(what: str, advice: str = "") -> TypeError:
    return TypeError(f"{what} cannot be part of a fused function" + (advice and f"; {advice}"))


class TracedArray(StandIn):
    __slots__ = ("__weakref__", "_ref")
    __array_priority__ = 1000
    __hash__ = object.__hash__

    def __init__(self, trace: Trace, ref: Ref) -> None:
        self._trace, self._ref = trace, ref

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would without the decorator."""
        trace = self._trace
        if not (trace.is_open and is_users_type_test(sys._getframe(1))):
            return TracedArray
        if self._ref.call == INPUTS:
            return trace.asked(self._ref, type)
        if self._dialect is TORCH:
            return TORCH.array_type
        others = (type(x) for x in self._inputs_alike() if not isinstance(x, np.ndarray))
        return next(others, np.ndarray if self.shape else self._dtype.type)  # JAX's or CuPy's

    def _inputs_alike(self) -> list[Any]:
        """The program's arrays of the same library."""
        inputs = (self._trace.inputs[r.number] for r in self._trace.dialects if r.call == INPUTS)
        return [array for array in inputs if Dialect.of(array) is self._dialect]

    def _reference(self) -> Ref:
        return self._ref

    def _fixed(self) -> NoReturn:
        raise refused("using an array's value as a Python number")

    @property
    def _dialect(self) -> Dialect:
        return self._trace.dialects[self._ref]

    @property
    def _dtype(self) -> DType:
        return self._trace.expression(self._ref).dtype

    @property
    def _is_weak(self) -> bool:
        return self._ref in self._trace.weak

    @property
    def dtype(self) -> Any:
        return self._dialect.own(self._dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._trace.expression(self._ref).shape
        return sys.modules["torch"].Size(shape) if self._dialect is TORCH else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        """That of the program: of its first array that is not on the host, if there is one."""
        own = [array.device for array in self._inputs_alike()]
        return next((device for device in own if str(device) != "cpu"), own[0])

    def __repr__(self) -> str:
        return f"<traced array of shape {tuple(self.shape)}, dtype {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[n] for n in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise refused("`if` on an array's value (or and, or, not, min, max)", "use rf.math.where")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refused("writing to an array (x[...] = y)", "use rf.math.where or concatenate")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise refused(
            "converting an array to NumPy (np.asarray, np.array, np.ascontiguousarray)",
            "convert it before the call, or use x itself, x.astype(dtype), x.copy() for C order, "
            "or np.stack for a list",
        )

    def __matmul__(self, other: Any) -> NoReturn:
        raise refused("a matrix product (@)", "do it outside, or use rf.vecdot")

    __rmatmul__ = __matmul__

    def __neg__(self) -> TracedArray:
        return apply("neg", self)

    def __pos__(self) -> TracedArray:
        return self if self._dialect is TORCH else apply("copy", self)

    def __abs__(self) -> TracedArray:
        return apply("abs", self)

    def __invert__(self) -> TracedArray:
        return apply("invert", self)

    def __divmod__(self, other: Any) -> tuple[TracedArray, TracedArray]:
        return operate("floordiv", self, other), operate("mod", self, other)

    def __getitem__(self, index: Any) -> TracedArray:
        if type(index) is tuple and len(index) == 2 and _picks_one_of_each_row(self, *index):
            ids = _as_ids(self, index[1])[:, None]
            return apply("copy", take_along(self, ids, 1, wraps=True)[:, 0])
        items = _one_for_each_axis(index if type(index) is tuple else (index,), self.ndim)
        x, shape, axis, lookups = self, list[int](), 0, []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            if type(item) is slice:
                if any(n is not None for n in (item.start, item.stop, item.step)):
                    x = sliced(x, axis, item.start, item.stop, item.step)
            elif _is_integer(item):
                x = sliced(x, axis, *_range_of_one(item, x.shape[axis]))
            else:
                lookups.append((_as_ids(x, item), len(shape)))
            shape += [] if _is_integer(item) else [x.shape[axis]]
            axis += 1
        x = x if same_shape((*shape,), x.shape) else reshape(x, shape)
        # Beside an integer, NumPy may move the axes of the ids to the front and PyTorch does not.
        if len(lookups) > 1 or (lookups and lookups[0][1] and any(map(_is_integer, items))):
            raise refused(
                "indexing with an array beside other arrays or integers",
                "take two steps, or use np.take_along_axis or torch.gather",
            )
        return take(x, *lookups[0], wraps=True) if lookups else x

    if TYPE_CHECKING:  # these are set below, and by `twins`

        def __getattr__(self, name: str) -> Any: ...
        def __mul__(self, other: Any) -> TracedArray: ...


def reshape(x: Any, shape: Any) -> TracedArray:
    return call(RESHAPE, x=x, shape=tuple(map(_size, shape)))


def _size(number: Any) -> Any:
    """A symbolic one stays so, and a compiled graph then serves every length."""
    return fixed(number) if number.__class__.__name__ == "SymInt" else operator.index(number)


def transpose(x: TracedArray, order: Any) -> TracedArray:
    return call(TRANSPOSE, x=x, order=tuple(order))


def sliced(x: TracedArray, axis: int, start: Any, stop: Any, step: Any = None) -> TracedArray:
    start, stop, step = map(_position, (start, stop, step))
    return call(SLICE, x=x, axis=axis, start=start, stop=stop, step=step)


def arranged(x: TracedArray, order: Any) -> TracedArray:
    """A copy whose axes lie in memory in this order, the outermost first."""
    return call(ARRANGE, x=x, order=tuple(order))


def weakened(x: TracedArray, weak: bool) -> TracedArray:
    """Typed weakly or not, as JAX has it."""
    if x._is_weak != weak:
        x = apply("copy", x)
        (x._trace.weak.add if weak else x._trace.weak.discard)(x._ref)
    return x


def converted(x: TracedArray, dtype: Any) -> TracedArray:
    """`x` itself if it has that dtype."""
    dtype = as_dtype(dtype, "dtype")
    return x if x._dtype == dtype else call(ASTYPE, x=x, dtype=dtype)


def take(x: TracedArray, ids: TracedArray, axis: int, wraps: bool) -> TracedArray:
    """`ids` pick along `axis`. With `wraps`, negative ones count from the end."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if ids._ref.call == INPUTS:
        x._trace.indices.add(ids._ref.number)
    if wraps and ids._dtype.kind == "i":
        ids = apply("from_start", ids, size, common=INT64)
    if axis:
        x = transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
    rows = get_rows(x if x.ndim == 2 else reshape(x, [size, math.prod(before + after)]), ids)
    if x.ndim == 2 and not axis:
        return rows
    rows, last = reshape(rows, (*ids.shape, *before, *after)), ids.ndim + axis
    order = [*range(ids.ndim, last), *range(ids.ndim), *range(last, rows.ndim)]
    return apply("copy", transpose(rows, order))  # which, unlike a view, may be changed in place


def take_along(x: TracedArray, ids: TracedArray, axis: int, wraps: bool) -> TracedArray:
    """Their other axes match. Each row of `x` is a table whose rows hold one value."""
    if wraps and ids._dtype.kind == "i":
        ids = apply("from_start", ids, x.shape[axis], common=INT64)
    swap = [*range(x.ndim)]
    swap[axis], swap[-1] = swap[-1], swap[axis]
    x, ids = (transpose(each, swap) for each in (x, ids))
    picked = reshape(get_rows(reshape(x, [*x.shape, 1]), ids), ids.shape)
    return arranged(transpose(picked, swap), range(x.ndim))


def _picks_one_of_each_row(x: TracedArray, rows: Any, columns: Any) -> bool:
    """As in `x[np.arange(len(x)), labels]`."""
    if x.ndim != 2 or type(rows).__name__ not in ("ndarray", "Tensor", "range"):
        return False
    if not isinstance(columns, TracedArray) or columns.shape != x.shape[:1]:
        return False
    numbers = [*rows] if type(rows) is range else rows.tolist()
    return numbers == [*range(len(x))] and all(type(n) is int for n in numbers)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _as_ids(x: TracedArray, item: Any) -> TracedArray:
    if is_number(item) or (type(item) is list and x._dialect is TORCH and np.ndim(fixed(item)) > 1):
        raise refused(f"indexing with {item!r}")
    ids = x._trace.array(item)
    if ids._dtype.kind not in "iu" or (x._dialect is TORCH and ids._dtype == np.uint8):
        raise refused(f"indexing with a mask or an array of {ids.dtype}", "use rf.math.where")
    return ids


def _position(number: Any) -> int | None:
    return None if number is None else operator.index(number)


def _one_for_each_axis(items: tuple[Any, ...], rank: int) -> list[Any]:
    """Or None, for a new axis."""
    dots = [n for n, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"got too many indices for an array of {rank} axes")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _range_of_one(item: Any, size: int) -> tuple[int, int]:
    position = operator.index(item)
    if not -size <= position < size:
        raise IndexError(f"got index {position} for an axis of size {size}")
    return position % size, position % size + 1


def _kind(value: Any) -> Kind:
    if value.__class__ in (bool, int, float, complex):
        return value.__class__
    if isinstance(value, np.generic):
        return value.__class__
    if isinstance(library := LIBRARIES[value.__class__], Scalars):  # a compiled graph's number
        return library.kind
    weak = value._is_weak if isinstance(value, TracedArray) else is_weak(value)
    return as_dtype(value.dtype, "an operand"), len(value.shape) > 0, weak


def operate(name: str, *args: Any) -> TracedArray:
    """The operator `name`, with the result type that the operands' library gives it."""
    args = tuple(
        as_numpy(fixed(a), name)
        if LIBRARIES[type(a)] is SEQUENCES and type(a) is not complex
        else a
        for a in args
    )
    arrays = [arg for arg in args if not is_number(arg)]
    dialects = [a._dialect if isinstance(a, TracedArray) else Dialect.of(a) for a in arrays]
    dialect = next((d for d in dialects if d is not NUMPY), NUMPY)
    kinds = [*map(_kind, args)]
    common, weak = dialect.result_type("mul" if name in COMPARISONS else name, *kinds)
    if name == "pow" and kinds[1] is int and dialect is NUMPY and arrays[0].dtype == bool:
        common = (np.ones(1, bool) ** fixed(args[1])).dtype  # NumPy has a rule of its own for 2
    trace = next(arg for arg in args if isinstance(arg, StandIn))._trace
    trace.note_promotion(dialect, [k[0] for k in kinds if not isinstance(k, type)], common)
    if common.kind in "iu" and name not in COMPARISONS:
        check_integers(name, args, common, wraps=dialect is TORCH)
    result = apply(name, *with_wide_as_floats(args, common), common=common)
    return weakened(result, weak and name not in COMPARISONS)


def check_integers(name: str, args: tuple[Any, ...], dtype: DType, wraps: bool) -> None:
    """Python's own, as the libraries check them. On a stand-in, each test is a guard."""
    for number in args:
        if (
            number.__class__ is int
            and not wraps
            and not _limit(dtype, 0) <= number <= _limit(dtype, 1)
        ):
            raise OverflowError(f"Python integer {number} out of bounds for {dtype}")
    if name == "pow" and args[1].__class__ is int and args[1] < 0:
        raise ValueError(f"an integer cannot be raised to the negative power {args[1]}")


def _limit(dtype: DType, upper: int) -> int:
    return int(np.iinfo(dtype).max if upper else np.iinfo(dtype).min)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedArray, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return operate(name, other, self) if reflected else operate(name, self, other)

    return method


def _in_place(name: str) -> Callable[..., Any]:
    """`y += 1` changes `y` itself, which is allowed unless that would change other memory too."""

    def method(self: TracedArray, other: Any) -> TracedArray:
        result = operate(name, self, other)
        if self._dialect.name == "jax" or (
            self._dialect is NUMPY and not self.shape and self._ref.call != INPUTS
        ):
            return result  # these are immutable
        return overwritten(self, result, f"an in-place operator (__i{name}__)")

    return method


def written_to_real_array(what: str) -> TypeError:
    return refused(
        f"{what} that puts traced values into a real array, such as one from `zeros`,",
        "write acc = acc + ... in place of acc += ...",
    )


def overwritten(x: TracedArray, result: TracedArray, what: str) -> TracedArray:
    trace = x._trace
    if trace.is_constant(x._ref):
        raise written_to_real_array(what)
    if x._ref.call == INPUTS or trace.shares_memory(x._ref):
        raise refused(f"{what} on an argument, or on an array that has views,", "write x = x + y")
    if result.shape != x.shape:
        raise ValueError(f"{what}: got a result of shape {result.shape}, expected {x.shape}")
    if result._dtype != x._dtype:
        order = ["b", "ui", "fV", "c"]
        own, new = (next(n for n, k in enumerate(order) if a._dtype.kind in k) for a in (x, result))
        if new > own:
            raise TypeError(f"{what}: got a result of dtype {result.dtype}, expected {x.dtype}")
    x._ref = converted(result, x._dtype)._ref
    return x


def _needs_value(what: str) -> Callable[..., Any]:
    def method(self: TracedArray, *args: Any) -> NoReturn:
        raise refused(f"{what}() of an array's value", "use rf.math or rf.astype")

    return method


for _name in ARITHMETIC:
    setattr(TracedArray, f"__{_name}__", _operator(_name))
    setattr(TracedArray, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(TracedArray, f"__i{_name}__", _in_place(_name))
for _name in COMPARISONS:
    setattr(TracedArray, f"__{_name}__", _operator(_name))
for _name in ("float", "int", "complex", "index", "round", "floor", "ceil", "trunc"):
    setattr(TracedArray, f"__{_name}__", _needs_value(_name))
Trace.array_class, LIBRARIES[TracedArray] = TracedArray, STAND_INS
