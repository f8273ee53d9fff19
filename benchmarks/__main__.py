"""Times rowfold, the installed peers and the copy floor side by side, and checks each answer."""

import argparse
import json
import multiprocessing
import re
import secrets
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import jobs, report, timing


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
    parser.add_argument("--peers", nargs="*", choices=timing.PEERS, default=timing.PEERS)
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10_000), help="of the fresh shapes"
    )
    parser.add_argument(
        "--workers", type=int, default=1, help="processes that compile; one times at once"
    )
    parser.add_argument("--json", type=Path, help="also write every figure here")
    return parser.parse_args()


def main():
    options = parse()
    sizes = options.sizes or (["gpu"] if options.device == "cuda" else ["cpu", "small"])
    chosen = jobs.chosen(options.sets, sizes, options.seed)
    chosen = [
        job for job in chosen if re.search(options.only, f"{job['family']} {jobs.title(job)}")
    ]
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context) for _ in range(options.workers)]

    def submit(number, timed):
        worker = workers[number % len(workers)]
        return worker.submit(
            timing.run, number, chosen[number], options.device, options.peers, timed
        )

    if len(workers) > 1:
        for number, future in enumerate([submit(n, False) for n in range(len(chosen))]):
            future.result()
            print(f"compiled {number + 1}/{len(chosen)}", end="\r", file=sys.stderr)
    records = []
    for number, job in enumerate(chosen):
        print(f"[{number + 1}/{len(chosen)}] {jobs.title(job)}", file=sys.stderr, flush=True)
        records.append(submit(number, True).result())
        if options.json:
            options.json.write_text(json.dumps(records, indent=1))
    for worker in workers:
        worker.shutdown()
    print(
        f"Seed {options.seed}, worst first.",
        report.jobs_table(records),
        report.summary_table(records),
        report.failures_table(records),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
