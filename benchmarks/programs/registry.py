"""How a program declares its arguments."""

from collections.abc import Callable
from typing import NamedTuple

_SHRINKAGE = {"gpu": 1, "cpu": 10, "small": 1000}


class Program(NamedTuple):
    function: Callable
    n: int
    arguments: tuple
    native: Callable | None
    backward: bool

    @property
    def family(self):
        return self.function.__module__.rpartition(".")[2]

    def sized(self, size):
        """Its arguments, with a length in place of "n"."""
        n = max(self.n // _SHRINKAGE[size], 1)
        return [[n if item == "n" else item for item in argument] for argument in self.arguments]


PROGRAMS = {}


def inputs(n, *arguments, native=None, backward=False):
    """Each argument is (kind, *shape). The axis "n" has length `n` on a GPU, and a tenth on a CPU.

    A kind is a dtype's name; "positive", "mask" or "gappy" (with NaNs), all float32; a quantized
    format; or the bound on ids into the first argument. `native` is for PyTorch to run instead,
    where it has a kernel for the whole. With `backward`, that pass is timed too.

    A program should only read attributes of `xp`: one that hands it on is traced on every call.
    """

    def register(function):
        if function.__name__ in PROGRAMS:
            raise ValueError(f"two programs are named {function.__name__}")
        PROGRAMS[function.__name__] = Program(function, n, arguments, native, backward)
        return function

    return register
