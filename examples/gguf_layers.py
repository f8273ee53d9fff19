"""Run the embedding and the first feed-forward block of a Llama-style model from its GGUF file.

python examples/gguf_layers.py MODEL.gguf
"""

import sys

import torch

import rowfold as rf
import rowfold.nn

file = rf.open_gguf(sys.argv[1])
eps = file.metadata[f"{file.metadata['general.architecture']}.attention.layer_norm_rms_epsilon"]

embedding = rowfold.nn.QuantizedEmbedding.from_gguf(sys.argv[1])
gate, up, down = (
    rowfold.nn.QuantizedLinear(file[f"blk.0.ffn_{name}.weight"]) for name in ("gate", "up", "down")
)

x = embedding(torch.tensor([[1, 2, 3]]))
hidden = rf.rms_norm(x, file["blk.0.ffn_norm.weight"], eps=eps)
x = x + down(torch.nn.functional.silu(gate(hidden)) * up(hidden))
print(x.shape, x[0, 0, :4])
