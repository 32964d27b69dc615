"""Mutation testing of the reference server's pipeline and hedge, with `check` as the only test.

Results are appended to a file, so the same command resumes an interrupted run. Each survivor needs
a label in mutation_survivors.yaml. Exits 1 if one has none, or if the score is below the target.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks.mutation_check import run_until_failure
from benchmarks.mutation_generator import Mutant, generate_mutants
from harness.commands.frontend import TerminalFrontend
from harness.conformance.scenario import CONTROL_SCENARIO, SCHEMA_SCENARIO
from harness.results.common import CheckResult
from harness.results.output_directory import RESULT_FILE
from harness.selftest.runner import run_harness

PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent / "reference_server"
LABELS_FILE = Path(__file__).with_name("mutation_survivors.yaml")
TARGET_SCORE = 0.95
BATCH_SIZE = 20  # mutants for each unmutated control
MAX_ATTEMPTS = 2
# A part of the suite that catches most mutants at a fraction of its CPU time.
SCREENING_SCENARIOS = (
    "flush-each-utterance",
    "pts-gaps",
    "legacy-field",
    "two-streams-at-once",
    "audio-chunk-before-config",
    "second-config",
)
SCREENINGS_PER_JOB = 4
BREAKING = "contract-breaking"
NOT_SERVING = "not-serving"  # the evidence against a server that failed the set-up


class SurvivorLabel(msgspec.Struct, forbid_unknown_fields=True):
    # "warning": it violates only a should-rule. It is contract-breaking unless `check` warns.
    label: Literal["equivalent", "legal", "warning", "contract-breaking"]
    diff: str
    reason: str


class MutantResult(msgspec.Struct):
    id: str
    # "screened": the screening scenarios did not catch it, and the whole suite has not run.
    # "inconclusive": no run gave a confirmed failure or a pass. It counts as a survivor.
    outcome: Literal["caught", "screened", "survived", "inconclusive"]
    evidence: list[str]  # the rules that failed, or those that warned


class MutationRunner:
    """Runs either the screening scenarios or the whole suite on each mutant."""

    def __init__(self, results_file: Path, jobs: int, *, is_screening: bool) -> None:
        self._results_file = results_file
        self._is_screening = is_screening
        self._semaphore = asyncio.Semaphore(jobs)
        self._start_semaphore = asyncio.Semaphore(jobs)

    async def run_mutants(self, mutants: Sequence[Mutant]) -> None:
        batches = itertools.batched(mutants, BATCH_SIZE, strict=False)
        await asyncio.gather(*itertools.starmap(self._run_batch, enumerate(batches)))

    async def _run_batch(self, index: int, mutants: Sequence[Mutant]) -> None:
        """If the control is caught, the machine is too noisy, and no catch of the batch is kept."""
        control = Mutant(f"control-{index}", "", "", str)
        control_result, *results = await asyncio.gather(*map(self._run_mutant, (control, *mutants)))
        if control_result.outcome == "caught":
            results = [result for result in results if result.outcome != "caught"]
        with self._results_file.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(results))

    async def _run_mutant(self, mutant: Mutant) -> MutantResult:
        async with self._semaphore:
            with tempfile.TemporaryDirectory() as directory:
                package = shutil.copytree(PACKAGE_DIRECTORY, Path(directory, "reference_server"))
                if mutant.path:
                    (package / mutant.path).write_text(mutant.get_source())
                result = await self._evaluate_mutant(mutant, Path(directory))
        if self._is_screening and result.outcome != "caught":
            result.outcome = "screened"
        print(result.id, result.outcome, *result.evidence[:3], flush=True)
        return result

    async def _evaluate_mutant(self, mutant: Mutant, source_directory: Path) -> MutantResult:
        """Unless the server crashed, a failure counts only if a second run repeats it."""
        run_check = partial(self._run_check, source_directory)
        selection = SCREENING_SCENARIOS if self._is_screening else ()
        earlier_failures: set[str] = set()
        for attempt in range(1, MAX_ATTEMPTS + 1):
            name = f"{mutant.id}/{'screening' if self._is_screening else 'suite'}-{attempt}"
            result, has_crashed = await run_check(name, selection)
            if result is None:
                continue
            if result.verdict == "pass":
                warnings = [rule.id for rule in result.rules if rule.outcome == "warn"]
                return MutantResult(mutant.id, "survived", warnings)
            failures = find_failures(result)
            confirmed = failures if has_crashed else failures & earlier_failures
            if not confirmed and (scenario := find_failed_scenario(result)):
                rerun, _ = await run_check(f"{name}-rerun", [scenario])
                confirmed = failures & find_failures(rerun) if rerun else set()
            if confirmed:
                return MutantResult(mutant.id, "caught", sorted(confirmed))
            earlier_failures |= failures
        return MutantResult(mutant.id, "inconclusive", sorted(earlier_failures))

    async def _run_check(
        self, source_directory: Path, name: str, selection: Sequence[str]
    ) -> tuple[CheckResult | None, bool]:
        """Also returns whether the server logged an unhandled exception."""
        output_directory = self._results_file.parent / name
        harness_run = await run_harness(
            partial(run_until_failure, source_directory),
            ["check", "bundled", *(f"--only={scenario}" for scenario in selection)],
            output_directory,
            self._start_semaphore,
        )
        if harness_run.result is None:
            return None, False
        result = msgspec.json.decode(
            (output_directory / RESULT_FILE).read_bytes(), type=CheckResult
        )
        return result, b"Traceback" in (output_directory / "server.log").read_bytes()


def find_failures(result: CheckResult) -> set[str]:
    control = next(scenario for scenario in result.scenarios if scenario.name == CONTROL_SCENARIO)
    if result.verdict == "none" and control.outcome == "not-exercised":
        return {NOT_SERVING}
    return {rule.id for rule in result.rules if rule.outcome == "fail"}


def find_failed_scenario(result: CheckResult) -> str | None:
    """Returns the shortest failed scenario that --only can name."""
    scenarios = (
        scenario
        for scenario in result.scenarios
        if scenario.outcome == "fail" and scenario.name not in (SCHEMA_SCENARIO, CONTROL_SCENARIO)
    )
    # An interrupted scenario has no duration.
    shortest = min(scenarios, key=lambda s: (not s.seconds, s.seconds), default=None)
    return shortest and shortest.name


def read_results(path: Path) -> dict[str, MutantResult]:
    results = msgspec.json.Decoder(MutantResult).decode_lines(path.read_bytes())
    return {result.id: result for result in results}


def read_labels() -> dict[str, SurvivorLabel]:
    return msgspec.yaml.decode(LABELS_FILE.read_bytes(), type=dict[str, SurvivorLabel])


def read_explained_ids() -> set[str]:
    """Returns the mutants that do not affect the score if they survive."""
    return {id_ for id_, entry in read_labels().items() if entry.label in ("equivalent", "legal")}


def print_score(mutants: Sequence[Mutant], results: Mapping[str, MutantResult]) -> bool:
    """Returns whether every mutant is accounted for and the score meets the target."""
    labels, explained_ids, counts = read_labels(), read_explained_ids(), Counter[str]()
    for mutant in mutants:
        result = results.get(mutant.id)
        if result is None or result.outcome == "screened":
            is_explained = mutant.id in explained_ids
            counts[f"{labels[mutant.id].label}, not run" if is_explained else "not run"] += 1
        elif result.outcome == "caught":
            counts["caught at set-up" if NOT_SERVING in result.evidence else "caught by rules"] += 1
        else:
            label = labels[mutant.id].label if mutant.id in labels else "unlabelled"
            if label == "warning" and not (result.outcome == "survived" and result.evidence):
                label = BREAKING
            counts[label] += 1
            if label in ("unlabelled", BREAKING):
                print(f"\n{mutant.id}: {result.outcome}, {label}\n{mutant.diff}")
    print("\n" + "\n".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    caught_count = counts["caught at set-up"] + counts["caught by rules"]
    total_count = caught_count + counts[BREAKING] + counts["unlabelled"]
    score = caught_count / max(total_count, 1)
    print(f"score: {caught_count} of {total_count} ({score:.1%}); target {TARGET_SCORE:.0%}")
    return score >= TARGET_SCORE and not (counts["unlabelled"] or counts["not run"])


async def run_stages(
    mutants: Sequence[Mutant], results_file: Path, jobs: int, skips_explained: bool
) -> None:
    results = read_results(results_file)
    skipped_ids = read_explained_ids() if skips_explained else set()
    mutants = [mutant for mutant in mutants if mutant.id not in skipped_ids]
    pending = [mutant for mutant in mutants if mutant.id not in results]
    await MutationRunner(results_file, jobs * SCREENINGS_PER_JOB, is_screening=True).run_mutants(
        pending
    )
    results = read_results(results_file)
    pending = [
        mutant
        for mutant in mutants
        if mutant.id in results and results[mutant.id].outcome in ("screened", "inconclusive")
    ]
    await MutationRunner(results_file, jobs, is_screening=False).run_mutants(pending)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, metavar="N", help="default: every mutant")
    parser.add_argument("--seed", type=int, default=1, help="a larger sample extends a smaller")
    parser.add_argument("--only", nargs="+", metavar="ID", help="run these mutants, even if done")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs of the whole suite")
    parser.add_argument(
        "--skip-explained", action="store_true", help="omit those labelled equivalent or legal"
    )
    parser.add_argument("--out", type=Path, default=Path("reports/mutation"), metavar="DIR")
    arguments = parser.parse_args()

    all_mutants = {mutant.id: mutant for mutant in generate_mutants(PACKAGE_DIRECTORY)}
    if unknown_ids := set(arguments.only or ()) - all_mutants.keys():
        parser.error(f"--only names no mutant: {', '.join(sorted(unknown_ids))}")
    # Each id has its own rank, so that a change to the server replaces few mutants of a sample.
    ids = arguments.only or sorted(
        all_mutants, key=lambda id_: random.Random(f"{arguments.seed}:{id_}").random()
    )
    mutants = [all_mutants[id_] for id_ in ids[: arguments.sample]]
    print(f"{len(mutants)} of {len(all_mutants)} mutants", flush=True)

    arguments.out.mkdir(parents=True, exist_ok=True)
    (results_file := arguments.out / "results.jsonl").touch()
    multiprocessing.set_forkserver_preload(["__main__", "harness.selftest.preload"])
    if arguments.only:
        runner = MutationRunner(results_file, arguments.jobs, is_screening=False)
        TerminalFrontend().run(runner.run_mutants(mutants))
    else:
        TerminalFrontend().run(
            run_stages(mutants, results_file, arguments.jobs, arguments.skip_explained)
        )
    return 0 if print_score(mutants, read_results(results_file)) else 1


if __name__ == "__main__":
    sys.exit(main())
