"""Plain float64 definitions of the norms."""

import numpy as np
from devices import wide

EPS = {"rms_norm": 1e-6, "layer_norm": 1e-5, "l2_norm": 1e-12}


def norm(name, x, weight=None, bias=None, eps=None, axis=-1):
    x, eps = wide(x).astype(np.longdouble), EPS[name] if eps is None else eps
    with np.errstate(all="ignore"):
        if name == "layer_norm":
            x = x - x.mean(axis, keepdims=True)
            x = x - x.mean(axis, keepdims=True)
        if name == "l2_norm":
            y = x / np.maximum(np.sqrt((x * x).sum(axis, keepdims=True)), eps)
        else:
            y = x / np.sqrt((x * x).mean(axis, keepdims=True) + eps)
    y = y.astype(np.float64) * (1 if weight is None else wide(weight))
    return y + (0 if bias is None else wide(bias))


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    x = wide(x)
    size, axes = -(-x.shape[1] // groups), tuple(range(1, x.ndim))
    parts = [x[:, start : start + size] for start in range(0, x.shape[1], size)]
    y = np.concatenate([norm("layer_norm", part, eps=eps, axis=axes) for part in parts], 1)
    per_channel = (-1,) + (1,) * (x.ndim - 2)
    y = y * (1 if weight is None else wide(weight).reshape(per_channel))
    return y + (0 if bias is None else wide(bias).reshape(per_channel))
