"""Patch a language model, and compare its logits, text and training loss with the original's.

    python examples/patch_model.py [HuggingFaceTB/SmolLM2-135M-Instruct [MODEL.gguf]]

Without arguments it builds a tiny model. With a GGUF file, the embedding is also read from there.
"""

import copy
import sys

import torch
import transformers

import rowfold.nn

torch.manual_seed(0)
if len(sys.argv) > 1:
    plain = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    ids = tokenizer("The three primary colours of light are", return_tensors="pt").input_ids
else:
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    ids = torch.randint(3, 100, (1, 8))

patched = copy.deepcopy(plain)
print("switched", len(rowfold.nn.patch(patched)), "layers")
if len(sys.argv) > 2:
    embedding = rowfold.nn.QuantizedEmbedding.from_gguf(sys.argv[2])
    patched.set_input_embeddings(embedding)
    decoded = embedding(torch.arange(embedding.num_embeddings))
    plain.set_input_embeddings(torch.nn.Embedding.from_pretrained(decoded))


def outcome(model):
    with torch.no_grad():
        logits = model(ids).logits
    text = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-4), []
    for _ in range(20):
        loss = model(text, labels=text).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return logits, text, torch.stack(losses)


before, after = outcome(plain), outcome(patched)
torch.testing.assert_close(after, before, rtol=1e-3, atol=1e-3)
for name, old, new in zip(("logits", "tokens", "losses"), before, after, strict=True):
    print(f"{name} differ by at most {(old - new).abs().max():.1e}")
