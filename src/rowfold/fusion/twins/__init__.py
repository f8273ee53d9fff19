"""The functions and methods of NumPy and PyTorch that work on the stand-ins of a fused function."""

from typing import Any

from rowfold.fusion.arrays import TracedArray, refused, reshape


def _attribute(x: TracedArray, name: str) -> Any:
    if name == "reshape":
        return lambda *shape: reshape(x, shape[0] if isinstance(shape[0], tuple | list) else shape)
    raise AttributeError(str(refused(f"`.{name}`")))


TracedArray.__getattr__ = _attribute  # type: ignore[attr-defined]
TracedArray.__array_ufunc__ = None  # type: ignore[attr-defined]
