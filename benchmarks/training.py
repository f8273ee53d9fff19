"""A bfloat16 training step on a GPU, patched and by the peers: `python -m benchmarks.training`.

A step is the forward and backward pass with labels. Liger is `pip install liger-kernel`.

Under `torch.compile`, transformers builds a mask that makes attention three times as slow. The eager
variants get the causal kernel instead, and so does "compiled, no mask".
"""

import argparse
import statistics
import time
from functools import partial

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import rowfold.nn
from benchmarks.turns import in_turns

POSITIONS = 1500
# The layers of Qwen3-0.6B and of SmolLM2-1.7B, fewer of them, and the batch.
MODELS = {
    "Qwen3": ({
        "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 10, "head_dim": 128,
        "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151_936,
    }, 8),
    "Llama": ({
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6,
        "num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 49_152,
    }, 7),
}  # fmt: skip


def liger(model):
    import liger_kernel.transformers as package

    getattr(package, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


def compile_without_mask(model):
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    model.set_attn_implementation("causal")
    model.compile()


VARIANTS = {
    "plain": lambda model: None,
    "patched": rowfold.nn.patch,
    "keep_logits=False": partial(rowfold.nn.patch, keep_logits=False),
    "compiled": lambda model: model.compile(),
    "compiled, no mask": compile_without_mask,
    "Liger": liger,
}


def training_step(family, variant, device="cuda"):
    sizes, batch = MODELS[family]
    config = getattr(transformers, f"{family}Config")(tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, (batch, POSITIONS))
    VARIANTS[variant](model)

    def step():
        model.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach(), model.model.layers[0].self_attn.q_proj.weight.grad

    return step


def kernels_of(step):
    """Each one's milliseconds, launches and name, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    found = [(e.device_time_total / 1e3, e.count, e.key) for e in profile.key_averages()]
    return sorted((kernel for kernel in found if kernel[0]), reverse=True)


def measured(step, profiles, rounds=5, steps=3):
    loss, grad = step()
    check = loss.item(), grad.float().norm().item()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / steps)
    peak, kernels = torch.cuda.max_memory_allocated() / 1e9, kernels_of(step) if profiles else []
    torch.cuda.empty_cache()
    return {"ms": statistics.median(times), "GB": peak, "check": check, "kernels": kernels}


def prepared(family, variant, profiles):
    step = training_step(family, variant)
    if variant != "plain":  # which compiles nothing, and would take the others' memory
        step()
        torch.cuda.empty_cache()
    return partial(measured, step, profiles)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list each step's kernels")
    profiles = parser.parse_args().profile
    print(f"| ms, peak GB | {' | '.join(VARIANTS)} |\n{'|---' * (1 + len(VARIANTS))}|")
    details = []
    for family in MODELS:
        jobs = [(prepared, family, variant, profiles) for variant in VARIANTS]
        results, cells = dict(in_turns(jobs)), []
        for variant, result in zip(VARIANTS, map(results.get, jobs), strict=True):
            failed = isinstance(result, Exception)
            cells.append("failed" if failed else f"{result['ms']:.1f}, {result['GB']:.1f}")
            note = repr(result) if failed else f"loss and a gradient's norm {result['check']}"
            details.append(f"{family}, {variant}: {note}")
            for ms, count, name in [] if failed else result["kernels"]:
                details.append(f"  {ms:6.2f} ms {count:4} x {name[:100]}")
        print(f"| {family} | {' | '.join(cells)} |")
    print("", *details, sep="\n")


if __name__ == "__main__":
    main()
