"""Whole models before and after `rowfold.nn.patch`: `python -m benchmarks.models`."""

import argparse
import copy
import time

import torch
import transformers
from torch import nn

import rowfold as rf
import rowfold.nn


def llama(device, batch):
    """The layers of SmolLM2-135M, fewer of them, without the output head."""
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    config = transformers.LlamaConfig(
        vocab_size=49152, num_hidden_layers=4, use_cache=False, **sizes
    )
    ids = torch.randint(49152, (batch, 512 if device == "cuda" else 32), device=device)
    return transformers.LlamaModel(config), lambda model: model(ids).last_hidden_state


def convolutions(device, batch):
    blocks = [
        layer
        for _ in range(4)
        for layer in (nn.Conv2d(128, 128, 3, padding=1), nn.GroupNorm(32, 128), nn.SiLU())
    ]
    side, dtype = (64, torch.bfloat16) if device == "cuda" else (32, torch.float32)
    images = torch.randn(batch, 128, side, side, device=device, dtype=dtype).to(
        memory_format=torch.channels_last
    )
    return nn.Sequential(*blocks).to(memory_format=torch.channels_last), lambda model: model(images)


def race(calls, device, rounds=30):
    """The median milliseconds of each, taking turns."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            torch.get_device_module(device).synchronize()
            own.append(time.perf_counter() - start)
    return [sorted(own)[rounds // 2] * 1e3 for own in times]


def peak_megabytes(call, device):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [
        e.nbytes()
        for e in sorted(events, key=lambda e: e.start_ns())
        if e.device_type().name.lower() == device
    ]
    return torch.tensor([0, *changes]).cumsum(0).max().item() / 1e6


def step(model, run, trains):
    def call():
        with torch.set_grad_enabled(trains):
            y = run(model)
        if trains:
            torch.autograd.grad(y, list(model.parameters()), y.detach())

    return call


def neighbours():
    """Whether a PyTorch operation slows down when it follows one of ours."""
    x, times = torch.randn(256, 1024), [[], []]
    for turn in range(2000):
        (rf.rms_norm if turn // 100 % 2 else torch.neg)(x)
        start = time.perf_counter()
        x.sin()
        times[turn // 100 % 2].append(time.perf_counter() - start)
    plain, beside = (sorted(own)[len(own) // 2] * 1e6 for own in times)
    print(
        f"\ntorch.sin after a PyTorch operation {plain:.0f} us, after one of rowfold's {beside:.0f} us"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    print(
        "| model | batch | pass | PyTorch ms | patched ms | speed-up | PyTorch MB | patched MB |\n"
        + "|---" * 8
        + "|"
    )
    for build in (llama, convolutions):
        for batch in (1, 64 if device == "cuda" else 16):
            plain, run = build(device, batch)
            plain = plain.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
            rowfold.nn.patch(patched := copy.deepcopy(plain))
            for trains in (False, True):
                calls = [step(model, run, trains) for model in (plain, patched)]
                before, after = race(calls, device)
                memory = " | ".join(f"{peak_megabytes(call, device):.0f}" for call in calls)
                name = "forward and backward" if trains else "forward"
                print(
                    f"| {build.__name__} | {batch} | {name} | {before:.2f} | {after:.2f} "
                    f"| {before / after:.2f} | {memory} |"
                )
    if device == "cpu":
        neighbours()


if __name__ == "__main__":
    main()
