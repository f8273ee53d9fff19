"""What an earlier version saved still loads, and computes the same."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import assert_same_bits, host
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import rowfold as rf
import rowfold.nn

STORED = Path(__file__).parent / "data" / "stored_6efa592"
EXPECTED = dict(np.load(STORED / "expected.npz"))


def from_pickle():
    return torch.load(STORED / "model.pt", weights_only=False)


def from_state_dict():
    first = nn.Sequential(
        rowfold.nn.QuantizedEmbedding(rf.QuantizedTensor(np.zeros((8, 36), "u1"), "Q4_0")),
        nn.LayerNorm(64),
        rowfold.nn.QuantizedLinear(
            rf.QuantizedTensor(np.zeros((32, 68), "u1"), "Q8_0"), torch.zeros(32)
        ),
        LlamaRMSNorm(32),
        nn.RMSNorm(32),
        nn.GroupNorm(4, 32),
    )
    models = nn.ModuleList([first, nn.Embedding(8, 4)])
    rowfold.nn.patch(models)
    models.load_state_dict(torch.load(STORED / "state_dict.pt"))
    return models


@pytest.mark.parametrize("load", [from_pickle, from_state_dict])
def test_models(load):
    models = load()
    assert rowfold.nn.patch(models) == []
    assert [models[0][n].weight.dtype for n in (0, 2)] == [torch.float32] * 2
    for n, model in enumerate(models):
        got = host(model(torch.arange(8)))
        np.testing.assert_allclose(got, EXPECTED[f"model_{n}"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", ["blocks", "planar"])
def test_tables(layout):
    table = pickle.loads((STORED / "tables.pkl").read_bytes())[layout]
    assert (table.format, table.layout) == ("Q4_0", layout)
    assert_same_bits(rf.get_rows(table, np.arange(8)), EXPECTED["table"])


def test_pickles_that_name_functions_and_operators_by_their_first_modules():
    names = ["norms\nrms_norm", "reductions\nsum", "formulas.math\ngelu", "formulas.monoids\nADD"]
    code = f"import pickle; print(*(pickle.loads(f'crowfold.{{n}}\\n.'.encode()) for n in {names}))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(word in printed for word in ("rms_norm", "sum", "gelu", "ops.add"))
