"""What a quantized layer shows as its `weight`: a read-only tensor that holds no values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_change(how: str) -> NoReturn:
    raise TypeError(
        f"the weight of a quantized layer is read-only, and cannot be changed by {how}; "
        "train an adapter and leave it unmerged, or copy `weight.clone()` into a dense layer"
    )


class FrozenWeight(Tensor):
    """Shape, dtype and device cost nothing, and each operation on the values decodes them.

    A write to a decoded copy would be lost, so it raises. Views are frozen too for that reason.
    """

    _decode: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, decode: Callable[[], Tensor]) -> Any:
        """`like` is a meta tensor with the layout of what `decode` returns."""
        weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        weight._decode = decode
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for n, argument in enumerate(func._schema.arguments):
            given = args[n] if n < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                refuse_change(func.overloadpacket.__name__)

        def run(
            stand_in: Callable[[FrozenWeight], Tensor] = lambda weight: weight._decode(),
        ) -> Any:
            positional, named = tree_map_only(cls, stand_in, (args, kwargs))
            return func(*positional, **named)

        if not func.is_view:
            return run()
        # Inference mode passes `to` and the like on whole, and they may or may not give views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        views, device = run(_on_meta), args[0].device
        if isinstance(views, Tensor):
            return cls(views, device, run)
        return [cls(view, device, partial(lambda n: run()[n], n)) for n, view in enumerate(views)]

    # These go around the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse_change("assignment")

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return refuse_change("training") if requires_grad else self

    def numpy(self, *, force: bool = False) -> Any:
        return self._decode().numpy(force=force)

    def tolist(self) -> Any:
        return self._decode().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._decode()

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"FrozenWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        )


def _on_meta(weight: Tensor) -> Tensor:
    room = torch.empty(weight.untyped_storage().nbytes(), dtype=weight.dtype, device="meta")
    return room.as_strided(weight.shape, weight.stride(), weight.storage_offset())
