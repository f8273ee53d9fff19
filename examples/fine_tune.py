"""Fine-tune a language model on a text, patched and as it is, and compare the two loss curves.

    python examples/fine_tune.py [HuggingFaceTB/SmolLM2-135M [TEXT_FILE]]

Without arguments it builds a tiny model, and trains it on the bytes of this file.
"""

import sys
from pathlib import Path

import torch
import transformers

import rowfold.nn

STEPS, ACCUMULATED, POSITIONS = 20, 2, 32
device = "cuda" if torch.cuda.is_available() else "cpu"
text = Path(sys.argv[2] if len(sys.argv) > 2 else __file__).read_text()


def load():
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(sys.argv[1])(text).input_ids
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config), [*text.encode()]


def fine_tune(patches):
    model, tokens = load()
    model.to(device).train()
    if patches:
        rowfold.nn.patch(model, keep_logits=False)
    samples = torch.tensor(tokens, device=device).unfold(0, POSITIONS, POSITIONS)
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for _ in range(STEPS):
        batch = samples[torch.randint(len(samples), (ACCUMULATED, 1))]
        count, total = batch[..., 1:].numel(), 0.0  # of the whole step's targets
        for ids in batch:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(ids, labels=ids, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(total)
    return curve


patched, plain = fine_tune(patches=True), fine_tune(patches=False)
for step, (ours, theirs) in enumerate(zip(patched, plain, strict=True)):
    print(f"step {step:2}: loss {ours:.5f}, without the patch {theirs:.5f}")
tolerance = 5e-2 if device == "cuda" else 1e-3
torch.testing.assert_close(patched, plain, rtol=tolerance, atol=tolerance)
