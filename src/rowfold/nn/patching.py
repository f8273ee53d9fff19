"""Switches a model's layers by changing their class, so that all else about them stays."""

import logging
import re

from torch import nn

from rowfold.nn import layers, patched, switching
from rowfold.nn.quantized import QuantizedEmbedding
from rowfold.nn.terms import UnrecognizedError

_log = logging.getLogger("rowfold")
_NORM = re.compile("norm(?!al)|normali[sz]", re.IGNORECASE)
_OWN: dict[type, type] = {
    nn.RMSNorm: patched.RMSNorm,
    nn.LayerNorm: patched.LayerNorm,
    nn.GroupNorm: patched.GroupNorm,
    nn.Embedding: patched.Embedding,
}
_PYTORCHS = {kind: theirs for theirs, ours in _OWN.items() for kind in (ours, ours.__bases__[0])}


def _replacement(layer: nn.Module, keep_logits: bool) -> type:
    if "forward" in vars(layer):
        raise UnrecognizedError("its forward has been replaced")
    if isinstance(layer, nn.Embedding) and (options := layers.unsupported_options(layer)):
        raise UnrecognizedError(f"it uses {', '.join(options)}")
    return _OWN.get(type(layer)) or switching.switched_class(layer, keep_logits)


def _is_norm_like(layer: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__) for kind in type(layer).__mro__)


def _is_missed(layer: nn.Module) -> bool:
    """Whether a user would expect it to be switched. Names decide nothing but this warning."""
    # A block such as PreNorm only holds a norm, which is switched or reported by itself.
    return isinstance(layer, tuple(_OWN)) or (
        _is_norm_like(layer) and not any(map(_is_norm_like, list(layer.modules())[1:]))
    )


def patch(model: nn.Module, *, keep_logits: bool = True) -> list[str]:
    """Switch a model's layers to rowfold in place, and return their names.

    Those are norms, embeddings, gated MLPs, attention layers for their rotary embedding, and a causal
    language model for its loss. A layer is known by what its code does. A norm that might compute
    something else is left alone, with a warning on the "rowfold" logger.

    With `keep_logits=False`, a call with labels uses `linear_cross_entropy` and returns no logits.
    """
    changed, skipped, keep_logits = [], dict[tuple[str, str], list[str]](), bool(keep_logits)
    for name, layer in model.named_modules():
        original = switching.original_class(type(layer))
        if original and hasattr(original, "loss_function") and layer._keeps_logits != keep_logits:
            switching.set_class(layer, original)
        if switching.is_switched(layer) or isinstance(layer, (*_PYTORCHS, QuantizedEmbedding)):
            continue
        try:
            switching.set_class(layer, _replacement(layer, keep_logits))
            changed.append(name)
        except UnrecognizedError as reason:
            if _is_missed(layer):
                skipped.setdefault((type(layer).__name__, str(reason)), []).append(name)
    for (class_name, why), names in skipped.items():
        _log.warning("left %s alone, as %s: %s", class_name, why, ", ".join(names))
    if not keep_logits and all(getattr(layer, "_keeps_logits", True) for layer in model.modules()):
        _log.warning("keep_logits=False has no effect, as no language model's loss was recognised")
    return changed


def unpatch(model: nn.Module) -> list[str]:
    """Give the layers that `patch` switched their own classes back, and return their names.

    Layers that were built as `rowfold.nn.LayerNorm` and the like become PyTorch's too.
    """
    changed = []
    for name, layer in model.named_modules():
        kind = type(layer)
        if original := _PYTORCHS.get(kind) or switching.original_class(kind):
            switching.set_class(layer, original)
            changed.append(name)
        elif switching.is_switched(layer) or isinstance(layer, tuple(_PYTORCHS)):
            _log.warning("left %s switched, as %s extends its class", name, kind.__name__)
    return changed
