"""A GGUF model beside transformers' own loading of it: `python -m benchmarks.generation FILE`.

Each loader has a process of its own, in which it loads and runs the model twice. The first time
takes care of late imports and compilation. Memory is what the second adds to the resident set,
mapped pages included, or to the allocations on a GPU. Speed counts the tokens after the first.
"""

import argparse
import ctypes
import gc
import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
import transformers

import rowfold as rf
import rowfold.nn
from rowfold.nn.gguf_config import MODEL_CLASSES

PROMPT_TOKENS = 8


def load_with_transformers(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=options["dtype"]
    ).to(options["device"])


LOADERS = {"rowfold": rowfold.nn.load_gguf, "transformers": load_with_transformers}


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def tokens_a_second(model, count):
    prompt, clock = torch.arange(10, 10 + PROMPT_TOKENS, device=model.device)[None], Clock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count + 1,
        eos_token_id=None,
        do_sample=False,
        streamer=clock,
    )
    return count / (clock.times[count + 1] - clock.times[1])


def held_bytes(device):
    gc.collect()
    if device != "cpu":
        return torch.accelerator.memory_allocated(device)
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def measure(name, path, device, dtype, tokens):
    transformers.logging.set_verbosity_error()
    getattr(transformers, MODEL_CLASSES[rf.open_gguf(path).metadata["general.architecture"]])
    seconds = []
    for count in (2, tokens):
        before, start = held_bytes(device), time.perf_counter()
        model = LOADERS[name](path, device=device, dtype=getattr(torch, dtype))
        seconds.append(time.perf_counter() - start)
        speed, held = tokens_a_second(model, count), held_bytes(device) - before
        del model
    return *seconds, held, speed


def llama_cpp_speed(program, path, tokens):
    options = f"-p 0 -n {tokens} -t {torch.get_num_threads()} -o json".split()
    printed = subprocess.run([program, "-m", path, *options], capture_output=True, check=True)
    return json.loads(printed.stdout)[0]["avg_ts"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--loaders", nargs="+", default=list(LOADERS), choices=LOADERS)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, for one more row")
    args = parser.parse_args()
    size = sum(part.stat().st_size for part in rf.open_gguf(args.path).paths)
    print(
        f"{args.path.name}: {size / 1e6:.0f} MB, {args.device}, {args.dtype}, "
        f"{torch.get_num_threads()} threads\n\n"
        "| loader | first load s | second load s | memory MB | times the file | tokens/s |\n"
        "|---|---|---|---|---|---|"
    )
    for name in args.loaders:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = process.submit(measure, name, args.path, args.device, args.dtype, args.tokens)
            first, second, held, speed = job.result()
        print(
            f"| {name} | {first:.2f} | {second:.2f} | {held / 1e6:.0f} | {held / size:.2f} "
            f"| {speed:.1f} |"
        )
    if args.llama_bench:
        speed = llama_cpp_speed(args.llama_bench, args.path, args.tokens)
        print(f"| llama.cpp | | | | | {speed:.1f} |")


if __name__ == "__main__":
    main()
