"""Random fused programs against float64 NumPy. ROWFOLD_TEST_SEEDS=500 runs that many of them."""

import os

import ml_dtypes
import numpy as np
import pytest
from devices import host, wide
from random_programs import RandomProgram

import rowfold as rf

SEEDS = range(int(os.environ.get("ROWFOLD_TEST_SEEDS", "24")))


def fused(program):
    return rf.fuse(lambda *arguments: program(*arguments))


def check_values(program, results):
    for got, (expected, error) in zip(results, program.expected(), strict=True):
        info = ml_dtypes.finfo(host(got).dtype)
        assert got.shape == expected.shape, program
        rtol, atol = 0.51 * float(info.eps), 16 * error + float(info.smallest_subnormal)
        np.testing.assert_allclose(wide(got), expected, rtol, atol, err_msg=str(program))


@pytest.mark.parametrize("seed", SEEDS)
def test_values(device, seed):
    program = RandomProgram(seed)
    check_values(program, fused(program)(*program.arguments(device)))


@pytest.mark.parametrize("seed", SEEDS[::6])  # undecorated, each step compiles a kernel
def test_types_are_those_of_the_undecorated_body(device, seed):
    program = RandomProgram(seed)
    arguments = program.arguments(device)
    for got, expected in zip(fused(program)(*arguments), program(*arguments), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), program
