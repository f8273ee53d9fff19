"""Each kind of GPU kernel at ragged sizes, for `make sanitize`. Arguments are a slice of the list."""

import sys

import torch

import rowfold as rf
from rowfold.gpu import tuning

OWN = rf.Monoid(rf.math.maximum, -float("inf"))


def odd(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def ids(rows, *shape):
    return torch.randint(rows, shape, device="cuda")


def zero_table(name, block_bytes, rows=9):
    return rf.QuantizedTensor(
        torch.zeros(rows, 3 * block_bytes, dtype=torch.uint8, device="cuda"), name
    )


def segments(length, count, axis=0):
    """The first is long enough to span tiles."""
    inner = (length // 2 + ids(length // 2, count - 1)).sort().values
    return rf.Segments(torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), length)]), axis)


def groups(length, count):
    return rf.Groups(ids(count + 1, length) - 1, count)


CALLS = [
    lambda: rf.sum(odd(5, 70_003)[:, 1:], 1),
    lambda: rf.var(odd(5003, 11), 1),
    lambda: rf.argmax(odd(2101, 37), 0),
    lambda: rf.sum(odd(37, 71, 3).permute(2, 1, 0), 0),
    lambda: rf.reduce(odd(67, 9001), OWN, 1),
    lambda: rf.cumulative_sum(odd(70_001), reverse=True),
    lambda: rf.cumulative_sum(odd(4101, 11, dtype=torch.complex64), 1),
    lambda: rf.cumulative_sum(odd(4103, 5), 1, reverse=True),
    lambda: rf.vector_norm(odd(37, 1004), 1),
    lambda: rf.group_norm(odd(3, 16, 9, 9), 2, odd(16), odd(16)),
    lambda: rf.layer_norm(odd(5, 3208), odd(3208), odd(3208)),
    lambda: rf.cumulative_max(odd(5003, 21), 0),
    lambda: rf.layer_norm(odd(37, 1001), odd(1001)),
    lambda: rf.rms_norm(odd(3, 40_001)),
    lambda: rf.softmax(odd(3, 140_001), 1),
    lambda: rf.group_norm(odd(2, 601, 70).transpose(1, 2), 7, odd(70)),
    lambda: rf.layer_norm(odd(45, 131), axis=0),
    lambda: rf.layer_norm_backward(odd(37, 143), odd(37, 143), odd(143), odd(143)),
    lambda: rf.group_norm_backward(odd(3, 4, 9, 9), odd(3, 4, 9, 9), 4, odd(4), odd(4)),
    lambda: rf.get_rows(zero_table("Q6_K", 210), ids(9, 13)),
    lambda: rf.get_rows(odd(9, 117), ids(9, 13)),
    lambda: rf.embedding_bag(odd(9, 13), ids(9, 3, 131)),
    lambda: rf.get_rows_backward(odd(301, 13), ids(7, 301), 45),
    lambda: rf.quantize(odd(37, 97)[:, 1:], "Q5_0"),
    lambda: rf.quantize(odd(512, 67).T, "Q4_K"),
    lambda: rf.linear(odd(1, 96), zero_table("Q4_0", 18)),
    lambda: rf.linear(odd(4, 768), zero_table("Q6_K", 210)),
    lambda: rf.linear(odd(1, 768), zero_table("Q6_K", 210, rows=24)),  # in loads of 16 bytes
    lambda: rf.linear(odd(2, 96), zero_table("Q5_0", 22, rows=12)),  # of 8
    lambda: rf.linear(odd(3, 117), odd(9, 117)),
    lambda: rf.cross_entropy(odd(7, 5003), ids(5003, 7)),
    lambda: rf.fuse(lambda t, i: rf.rms_norm(rf.get_rows(t, i)))(
        zero_table("Q4_0", 18), ids(9, 13)
    ),
    lambda: rf.sum(odd(40_003), segments(40_003, 3001)),
    lambda: rf.var(odd(3, 40_004)[:, 1:], segments(40_003, 7, 1)),
    lambda: rf.reduce(odd(20_003), OWN, segments(20_003, 101)),
    lambda: rf.argmax(odd(2101, 37), segments(2101, 301)),
    lambda: rf.mean(odd(1501, 520), segments(1501, 5)),
    lambda: rf.softmax(odd(5003, 3), segments(5003, 301)),
    lambda: rf.cumulative_sum(odd(5003), segments(5003, 301)),
    lambda: rf.max(odd(301, 13), groups(301, 45)),  # sorted by counting
    lambda: rf.nanmean(odd(9001), groups(9001, 37)),  # by radix
    lambda: rf.sum(odd(600_001), groups(600_001, 3)),  # not sorted
    lambda: rf.get_rows_backward(odd(70_001, 3), ids(70_003, 70_001), 70_003),
    lambda: rf.embedding_bag(odd(9, 13), ids(9, 5003), segments(5003, 31).offsets[:-1]),
    lambda: rf.cumulative_sum(odd(5003, 3), groups(5003, 301)),
    lambda: rf.sum(odd(3, 1001), rf.Window(7, 1)),
    lambda: rf.nanstd(odd(3, 5003), rf.Window(365, 1, min_count=2)),
    lambda: rf.reduce(odd(20_011), OWN, rf.Window(9001)),
    lambda: rf.max(odd(301, 37), rf.Window(30)),
    lambda: rf.mean(odd(2503, 21), rf.Window(1101)),
]

if __name__ == "__main__":
    tuning._SMALL_BYTES = 0  # the plans for large inputs have the most ways to go wrong
    for call in CALLS[slice(*map(int, sys.argv[1:]) if sys.argv[1:] else [None])]:
        call()
        rf.synchronize()
