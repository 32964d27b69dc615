"""Tests that repeated runs of `check bundled` give every rule the same outcome.

    python -m benchmarks.repeatability [--runs 50] [--at-once 1] [-- CHECK_OPTION...]

In the second half of the runs, a busy loop competes for each core. Exits 1 unless every
run passes with the same outcomes.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.running import HARNESS, pin_to_cpu, run_harness

# Exits when its parent does, so that killing this script leaves no orphan.
BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


def run_check(check_options: list[str], phase: str) -> dict[str, Any]:
    result = run_harness(*HARNESS, "check", "bundled", *check_options)
    rerun_count = sum(len(scenario["reruns"]) for scenario in result["scenarios"])
    lines = [f"{phase:5} {result['summary']}, {result['seconds']} s, reruns: {rerun_count}"]
    for rule in result["rules"]:
        if rule["outcome"] not in ("pass", "skipped"):
            lines.append(f"{rule['id']} {rule['outcome']} {rule['violations'][:2]}")
    print("\n    ".join(lines + result["problems"]), flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--at-once", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument("check_options", nargs="*", help="such as --only=hedge")
    options = parser.parse_args()
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for phase, run_count in {"idle": options.runs // 2, "busy": (options.runs + 1) // 2}.items():
        with ExitStack() as busy_processes, ThreadPoolExecutor(options.at_once) as pool:
            for cpu in os.sched_getaffinity(0) if phase == "busy" else ():
                command = pin_to_cpu(cpu, sys.executable, "-c", BUSY_LOOP)
                busy_processes.callback(
                    busy_processes.enter_context(subprocess.Popen(command)).kill
                )
            results = list(pool.map(partial(run_check, options.check_options), [phase] * run_count))
        for result in results:
            outcomes["verdict"][result["verdict"]] += 1
            for rule in result["rules"]:
                outcomes[rule["id"]][rule["outcome"]] += 1
        if durations_s := [result["seconds"] for result in results]:
            median_s, max_s = statistics.median(durations_s), max(durations_s)
            print(f"{phase}: median {median_s:.1f} s, max {max_s:.1f} s")
    differing = {name: dict(counts) for name, counts in outcomes.items() if len(counts) > 1}
    print(f"rules: {len(outcomes) - 1}; runs: {options.runs}", end="; ")
    print(f"differing outcomes: {differing or 'none'}")
    return int(bool(differing) or "pass" not in outcomes["verdict"])


if __name__ == "__main__":
    sys.exit(main())
