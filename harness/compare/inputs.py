"""Loads the results to compare, and checks that they are comparable."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from harness.results.common import CheckResult, Result
from harness.results.comparison import ResultKind
from harness.results.load import CapacityResult, LoadResult
from harness.results.output_directory import RESULT_FILE
from harness.support.config_files import read_text
from harness.support.errors import UsageError

MAX_BYTES = 64 << 20
MAX_RUNS = 100  # per group

# Each kind of result, with a key that the later kinds lack.
_KINDS: tuple[tuple[str, ResultKind, type[Result]], ...] = (
    ("capacity_streams", "capacity", CapacityResult),
    ("audio_seconds", "load", LoadResult),
    ("scenarios", "check", CheckResult),
)

# Labels and paths. The audio is compared by its digest.
_IGNORED_PROFILE_KEYS = ("name", "about", "audio")
_SEARCH_PROFILE_KEYS = ("streams", "duration_s", "rise_s", "warmup_s")
_WEB_UI_PROFILE_NAME = "steered"  # stored if the stream count was changed during the run
# By protocol: the defaults that version 0.1.0 did not store.
_OMITTED_OPTIONS: dict[str, dict[str, object]] = {"translate": {"pairs": ["en:ja"]}}
MAX_LISTED_RULES = 3


class LoadedResult(NamedTuple):
    path: Path
    kind: ResultKind
    result: Result

    def __str__(self) -> str:
        is_in_directory = self.path.name == RESULT_FILE and self.path.parent.name
        return str(self.path.parent if is_in_directory else self.path)


def read_results(path: Path) -> list[LoadedResult]:
    """`path` is a result file, a run's directory, or a directory of runs. Drops duplicates."""
    if not path.is_dir():
        files = [path]
    elif (path / RESULT_FILE).exists():
        files = [path / RESULT_FILE]
    elif not (files := sorted(path.glob(f"*/{RESULT_FILE}"))):
        raise UsageError(f"Neither {path} nor its subdirectories contain a {RESULT_FILE}.")
    if len(files) > MAX_RUNS:
        raise UsageError(f"{path} contains {len(files)} runs; the limit is {MAX_RUNS}.")
    group: list[LoadedResult] = []
    for run in map(_read_result, files):
        if all(run.result != other.result for other in group):
            group.append(run)
    return group


def _read_result(path: Path) -> LoadedResult:
    text = read_text(path, MAX_BYTES)
    try:
        keys = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        for key, kind, result_type in _KINDS:
            if key in keys and "format" in keys:
                if msgspec.json.decode(keys["format"]) != 1:
                    raise UsageError(f"{path} is not in format 1. Upgrade hibiki-harness.")
                return LoadedResult(path, kind, msgspec.json.decode(text, type=result_type))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a valid result: {error}.") from error
    raise UsageError(f"{path} is not a result of check, load or capacity.")


def find_incompatibilities(runs: Sequence[tuple[str, LoadResult]]) -> Iterator[str]:
    first_name, first = runs[0]
    expected = _get_conditions(first)
    for name, result in runs:
        if reason := _describe_inconclusive(result):
            yield f"{name} is inconclusive: {reason}"
            continue
        conditions = _get_conditions(result)
        for key in expected | conditions:
            actual_value, expected_value = conditions.get(key), expected.get(key)
            if actual_value != expected_value and not _describe_inconclusive(first):
                yield (
                    f"The runs differ in {key}: {expected_value} in {first_name}, "
                    f"{actual_value} in {name}."
                )


def find_definition_mismatch(runs: Sequence[tuple[str, LoadResult]]) -> Iterator[str]:
    if len({result.latency_definition for _, result in runs}) > 1:
        outdated = ", ".join(name for name, result in runs if result.latency_definition == 1)
        yield (
            f"The runs differ in latency_definition. In {outdated}, latency counts from when a "
            "chunk was scheduled; in the others, from when the speech was captured, which is "
            f"up to chunk_ms earlier. Record {outdated} again with this version of the harness."
        )


def find_rule_set_mismatches(runs: Sequence[tuple[str, Result]]) -> Iterator[str]:
    """--skip and --only also change what counts as evidence for other rules and for metrics."""
    (first_name, first), *others = runs
    expected = _get_exclusions(first)
    for name, result in others:
        exclusions = _get_exclusions(result)
        if rule_ids := [
            rule_id for rule_id in expected if exclusions.get(rule_id) == (not expected[rule_id])
        ]:
            listed = ", ".join(rule_ids[:MAX_LISTED_RULES])
            yield (
                f"{first_name} and {name} differ in their excluded rules "
                f"({len(rule_ids)}, such as {listed}). Run both with the same --skip and --only."
            )


def _get_exclusions(result: Result) -> dict[str, bool]:
    """Returns, by rule id, whether --skip or --only excluded it. `load` has no other skips."""
    is_load = isinstance(result, LoadResult)
    return {
        rule.id: rule.outcome == "skipped" and (is_load or rule.id in result.excluded_rules)
        for rule in result.rules
    }


def _describe_inconclusive(result: LoadResult) -> str:
    if result.verdict == "none":
        return " ".join(result.problems) or f"{result.summary}."
    if not result.generator.is_on_schedule:
        return "its generator fell behind the send schedule."
    if result.profile.name == _WEB_UI_PROFILE_NAME:
        return "its load was changed in the web UI."
    if isinstance(result, CapacityResult) and result.capacity_streams is None:
        return "its capacity search did not finish."
    return ""


def _get_conditions(result: LoadResult) -> dict[str, object]:
    profile = msgspec.structs.asdict(result.profile)
    profile["slos"] = sorted(slo.replace(" ", "") for slo in result.profile.slos)
    if isinstance(result, CapacityResult):
        profile = {key: value for key, value in profile.items() if key not in _SEARCH_PROFILE_KEYS}
    options = _OMITTED_OPTIONS.get(result.protocol, {}) | result.options
    return {
        "audio": result.audio.digest[:16],
        "seed": profile.pop("seed"),
        **{
            f"the profile's {key}": v
            for key, v in profile.items()
            if key not in _IGNORED_PROFILE_KEYS
        },
        **{f"the bound {key}": v for key, v in msgspec.structs.asdict(result.bounds).items()},
        **{f"the option {key}": value for key, value in options.items()},
    }
