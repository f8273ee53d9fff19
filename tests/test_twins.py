"""Plain NumPy, PyTorch and JAX code gives the same inside `rf.fuse` as outside."""

import warnings
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import twin_cases
from devices import BF16, draw, host, to_torch, wide
from scipy import special
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

import rowfold as rf

CONVERT = {"numpy": np.asarray, "torch": to_torch, "jax": jnp.asarray}
SHARED = {"operators": twin_cases.OPERATORS, "indexing": twin_cases.INDEXING}
GROUPS = {
    "numpy": SHARED | twin_cases.NUMPY,
    "torch": SHARED | twin_cases.TORCH,
    "jax": {"operators": twin_cases.OPERATORS, "methods": twin_cases.NUMPY["methods"]},
}
EACH_GROUP = [(library, group) for library, groups in GROUPS.items() for group in groups]
MODULES = {"np": np, "jnp": jnp, "torch": torch, "F": F, "special": special, "rf": rf}


def arguments(random, library, dtype, special_values=False):
    def values(*shape):
        if np.dtype(dtype).kind in "iu":
            return random.choice([-7, -2, 1, 2, 3, 5], shape).astype(dtype)
        return draw(random, shape, dtype)

    x, y = values(3, 4), values(3, 4)
    y = abs(y) if y.dtype.kind == "i" else y
    if special_values:
        x[:] = [[np.nan, np.inf, -np.inf, 0], [1e30, -1e-30, 2.5, -0.0], [30, -30, 1000, 0.125]]
        y[:] = [[1, np.inf, -np.inf, 0], [1e30, np.nan, 2.5, -1], [-np.inf, 0, 3, np.inf]]
    arrays = {
        "x": x, "y": y, "w": values(4), "c": values(2, 3, 4), "m": draw(random, (3, 4), bool),
        "i": np.array([[2, 0], [1, 2]]), "j": np.array([[-1, 0], [-3, 2]]),
    }  # fmt: skip
    captured = {name.upper(): arrays[name].copy() for name in "ymi"} | {
        "W": np.ones(4, dtype) + (y[0] > 0)
    }
    given, captured = ({k: CONVERT[library](v) for k, v in d.items()} for d in (arrays, captured))
    return given | {"k": 0.75, "n": 2}, captured


def evaluated(case, given, captured):
    with warnings.catch_warnings(action="ignore"):
        return eval(case, MODULES | captured, given)


def form(value):
    if isinstance(value, tuple | list):
        return type(value).__name__, [*map(form, value)]
    return (
        (tuple(value.shape), str(value.dtype))
        if hasattr(value, "ndim") and hasattr(value, "dtype")
        else value
    )


def in_jax(case, given, captured):
    """JAX would compile each case."""
    arrays, found = {k: v for k, v in given.items() if hasattr(v, "dtype")}, []
    jax.eval_shape(lambda arrays: found.append(evaluated(case, given | arrays, captured)), arrays)
    return found[0]


def accepted(cases, given, captured):
    """What the library gives for the cases that it does not refuse."""
    results = {}
    for case in cases:
        with suppress(TypeError, RuntimeError, ValueError, OverflowError, NotImplementedError):
            results[case] = (
                evaluated(case, given, captured)
                if isinstance(given["x"], np.ndarray | torch.Tensor)
                else in_jax(case, given, captured)
            )
    return results


def traced_forms(cases, given, captured):
    """Nothing is returned, so nothing is compiled."""
    forms = {}

    def body(**given):
        for case in cases:
            try:
                forms[case] = form(evaluated(case, given, captured))
            except Exception as error:
                forms[case] = error

    rf.fuse(body)(**given)
    return forms


def leaves(value):
    return (
        [leaf for item in value for leaf in leaves(item)]
        if isinstance(value, tuple | list)
        else [value]
    )


def in_float64(arrays):
    def widened(x):
        if "float" not in str(getattr(x, "dtype", "")):
            return x
        return x.double() if isinstance(x, torch.Tensor) else x.astype(float)

    return {name: widened(x) for name, x in arrays.items()}


def is_close(a, b):
    b = b.resolve_conj().resolve_neg() if isinstance(b, torch.Tensor) else b
    return np.isclose(wide(a), wide(b), 2e-6, 2e-6, equal_nan=True)


def wrong_values(cases, given, captured):
    """Where the library overflows on the way, its result for float64 is right too."""
    expected = accepted(cases, given, captured)
    exact = expected | accepted(expected, in_float64(given), in_float64(captured))
    expected = {case: leaves(y) for case, y in expected.items() if hasattr(leaves(y)[0], "dtype")}
    got = rf.fuse(
        lambda **given: tuple(tuple(leaves(evaluated(c, given, captured))) for c in expected)
    )(**given)
    wrong = {}
    for (case, theirs), ours in zip(expected.items(), got, strict=True):
        for a, b, c in zip(ours, theirs, leaves(exact[case]), strict=True):
            if form(a) != form(b) or not (is_close(a, b) | is_close(a, c)).all():
                wrong[case] = host(a).tolist(), host(b).tolist()
    return wrong


@pytest.mark.parametrize(("library", "group"), EACH_GROUP)
def test_shapes_and_dtypes_are_the_librarys(library, group, random):
    cases, wrong, seen = GROUPS[library][group], {}, set()
    for dtype in ("f4", "f2", "i1", "?", *{"numpy": ["u8"], "torch": [BF16], "jax": []}[library]):
        given, captured = arguments(random, library, dtype)
        expected = accepted(cases, given, captured)
        seen |= expected.keys()
        for case, got in traced_forms(expected, given, captured).items():
            is_refused = isinstance(got, TypeError) and "complex32" in str(got)  # rowfold has none
            if got != form(expected[case]) and not is_refused:
                wrong[case, str(dtype)] = got, form(expected[case])
    assert not wrong
    assert seen == set(cases)


@pytest.mark.parametrize(("library", "group"), [each for each in EACH_GROUP if each[0] != "jax"])
def test_values_are_the_librarys(library, group, random):
    assert not wrong_values(GROUPS[library][group], *arguments(random, library, "f4"))
    if group in ("elementwise", "reductions"):  # with values that are not finite or far from one
        assert not wrong_values(GROUPS[library][group], *arguments(random, library, "f4", True))


@pytest.mark.parametrize("norm", [LlamaRMSNorm, GemmaRMSNorm])
@torch.no_grad()
def test_norms_of_transformers_are_one_kernel_as_they_are(norm, random):
    class Decorated(norm):
        forward = rf.fuse(norm.forward)

    layer, x = Decorated(64).bfloat16(), to_torch(draw(random, (2, 3, 64), BF16))
    for _ in range(2):
        layer.weight.copy_(to_torch(draw(random, (64,))))
        torch.testing.assert_close(layer(x), norm.forward(layer, x))
    assert len(layer.forward.explain(x).splitlines()) == 1


def test_rotary_embedding_of_transformers_as_it_is(random):
    shapes = (2, 4, 3, 16), (2, 2, 3, 16), (2, 3, 16), (2, 3, 16)
    args = [to_torch(draw(random, shape)) for shape in shapes]
    fused = rf.fuse(apply_rotary_pos_emb)
    torch.testing.assert_close(fused(*args), apply_rotary_pos_emb(*args))
    assert len(fused.explain(*args).splitlines()) == 2  # one for the queries and one for the keys
