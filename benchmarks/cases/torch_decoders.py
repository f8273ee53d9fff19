"""Quantized formats decoded with ordinary array operations: peers, and references."""

import gguf
import numpy as np
import torch


def _blocks(data, size):
    return data.reshape(len(data), -1, size)


def _half(blocks, start):
    return blocks[..., start : start + 2].contiguous().view(torch.float16).float()


def q4_0(data):
    blocks = _blocks(data, 18)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    return (_half(blocks, 0) * (codes.float() - 8)).flatten(1)


def q8_0(data):
    blocks = _blocks(data, 34)
    return (_half(blocks, 0) * blocks[..., 2:].to(torch.int8)).flatten(1)


def q4_k(data):
    blocks = _blocks(data, 144)
    first, second, third = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], -1) * _half(blocks, 0)
    minima = torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1) * _half(blocks, 2)
    pairs = blocks[..., 16:].unflatten(-1, (4, 32))
    codes = torch.stack([pairs & 15, pairs >> 4], -2).flatten(2, 3)
    return (scales[..., None] * codes - minima[..., None]).flatten(1)


def by_numpy(data, name):
    if name not in ("Q1_0", "Q2_0"):  # which the gguf package lacks
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    blocks = _blocks(data, 18)
    bits = np.unpackbits(blocks[..., 2:], -1, bitorder="little").astype(np.float32)
    codes = 2 * bits if name == "Q1_0" else bits[..., ::2] + 2 * bits[..., 1::2]
    return (blocks[..., :2].copy().view(np.float16) * (codes - 1)).reshape(len(data), -1)
