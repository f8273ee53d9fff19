"""Switches a model's layers by changing their class, so that all else about them stays."""

import logging
import re
from typing import Any

from torch import nn

from rowfold.nn import families, layers
from rowfold.nn.quantized import QuantizedEmbedding

_log = logging.getLogger("rowfold")
_NORM = re.compile("norm(?!al)|normali[sz]", re.IGNORECASE)
_OWN: dict[type, type] = {
    nn.RMSNorm: layers.RMSNorm,
    nn.LayerNorm: layers.LayerNorm,
    nn.GroupNorm: layers.GroupNorm,
    nn.Embedding: layers.Embedding,
}


def _obstacle(layer: Any, replacement: type | None) -> str | None:
    if replacement is None:
        return "its class is not one whose arithmetic is known"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if isinstance(layer, nn.Embedding) and (options := layers.unsupported_options(layer)):
        return f"it uses {', '.join(options)}"
    if type(layer) not in _OWN and not families.agrees(layer.__class__):
        return "this version of its class computes something else"
    return None


def _is_norm_like(layer: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__) for kind in type(layer).__mro__)


def _is_candidate(layer: nn.Module) -> bool:
    if families.is_switched(layer) or isinstance(layer, (*_OWN.values(), QuantizedEmbedding)):
        return False
    # A block such as PreNorm only holds a norm, which is switched or reported by itself.
    return isinstance(layer, tuple(_OWN)) or (
        _is_norm_like(layer) and not any(map(_is_norm_like, list(layer.modules())[1:]))
    )


def patch(model: nn.Module) -> list[str]:
    """Switch norm and embedding layers to rowfold in place, and return their names.

    A layer that might compute something else is left alone, with a warning on the "rowfold" logger.
    """
    changed, skipped = [], dict[tuple[str, str], list[str]]()
    for name, layer in model.named_modules():
        if _is_candidate(layer):
            kind: Any = type(layer)
            replacement = _OWN.get(kind) or families.switched_class(kind)
            obstacle = _obstacle(layer, replacement)
            if replacement is not None and obstacle is None:
                layer.__class__ = replacement
                changed.append(name)
            else:
                skipped.setdefault((type(layer).__name__, str(obstacle)), []).append(name)
    for (class_name, reason), names in skipped.items():
        _log.warning("left %s alone, as %s: %s", class_name, reason, ", ".join(names))
    return changed
