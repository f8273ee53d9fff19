"""Times rowfold, the installed peers and the copy floor side by side, and checks each answer."""

import argparse
import json
import os
import re
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch

from benchmarks import jobs, report, timing
from benchmarks.workers import Worker


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--sets", nargs="+", choices=jobs.SETS, default=["workloads", "fresh"])
    parser.add_argument(
        "--sizes", nargs="+", choices=jobs.ELEMENTS, help="default: all for the device"
    )
    parser.add_argument(
        "--only", default="", help="a regular expression for a job's family and title"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=timing.PEERS,
        default=timing.PEERS,
        help="no names: the floor alone",
    )
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10_000), help="of the fresh shapes"
    )
    parser.add_argument(
        "--workers", type=int, default=1, help="processes that compile; one times at once"
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds before a job fails")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    return parser.parse_args()


def main():
    options = parse()
    sizes = options.sizes or (["gpu"] if options.device == "cuda" else ["cpu", "small"])
    chosen = jobs.chosen(options.sets, sizes, options.seed)
    chosen = [
        job for job in chosen if re.search(options.only, f"{job['family']} {jobs.title(job)}")
    ]
    if options.workers > 1:  # or each would start a compiling process for every core
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    workers = [
        Worker(options.device, options.peers, options.timeout) for _ in range(options.workers)
    ]
    owners, broken, waiting = {}, {}, SimpleQueue()

    def compile_in(worker):
        for number, job in iter(waiting.get, None):
            owners[number] = worker
            if "error" in (record := worker.run(number, job, timed=False)):
                broken[number] = record
            print(f"compiled {number + 1}/{len(chosen)}", end="\r", file=sys.stderr)

    with ThreadPoolExecutor(len(workers)) as threads:
        if len(workers) > 1:
            for item in [*enumerate(chosen), *[None] * len(workers)]:
                waiting.put(item)
            list(threads.map(compile_in, workers))
        records = []
        for number, job in enumerate(chosen):
            print(f"[{number + 1}/{len(chosen)}] {jobs.title(job)}", file=sys.stderr, flush=True)
            worker = owners.get(number, workers[0])
            records.append(broken.get(number) or worker.run(number, job, timed=True))
            if options.json:
                options.json.write_text(json.dumps(records, indent=1))
        print(f"Seed {options.seed}, worst first.", *report.tables(records), sep="\n\n", flush=True)
        list(threads.map(Worker.close, workers))
    return int(any("error" in record for record in records))


if __name__ == "__main__":
    sys.exit(main())
