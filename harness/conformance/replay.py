"""Evaluates saved traces offline."""

from pathlib import Path

import msgspec

from harness.conformance.manifest import (
    CHECK_UNFINISHED,
    CompletedStream,
    RunManifest,
    ScenarioRecord,
)
from harness.conformance.result_builder import build_check_result
from harness.conformance.scenario import SCHEMA_SCENARIO
from harness.core.evaluation import RuleEvaluator
from harness.core.events import Closed, Opened
from harness.core.rules import SPEECH_GROUP
from harness.core.trace import read_events, read_header
from harness.protocol.base import Protocol
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.results.common import CheckResult, SkipCause, TargetInfo, get_timestamp, get_versions
from harness.results.output_directory import RUN_MANIFEST_FILE
from harness.support.config_files import read_text
from harness.support.errors import UsageError, format_suggestion

MAX_MANIFEST_BYTES = 64 << 20  # an hour of `explore` writes a few MB


def replay(path: Path) -> CheckResult:
    """`path` is a run's output directory, a directory of traces with no manifest, or one trace."""
    directory = get_trace_root(path)
    if path.is_dir() and (directory / RUN_MANIFEST_FILE).is_file():
        manifest = _read_manifest(directory / RUN_MANIFEST_FILE)
    else:
        manifest = _infer_manifest(
            path, sorted(path.rglob("*.jsonl")) if path.is_dir() else [path], directory
        )
    if manifest.protocol not in PROTOCOLS:
        hint = format_suggestion(manifest.protocol, PROTOCOLS)
        raise UsageError(f"{path}: unknown protocol. {hint}")
    protocol = load_protocol(manifest.protocol)
    rule_ids = {rule.id for rule in protocol.rules}
    if manifest.added_rules:
        # Their code is not in the traces, and a manifest is not trusted to name code to load.
        manifest.problems.append(
            f"Added rules cannot be replayed: {', '.join(manifest.added_rules)}."
        )
        manifest.known_failures = tuple(
            e for e in manifest.known_failures if e.rule not in manifest.added_rules
        )
    for scenario in manifest.scenarios:
        scenario.exercises = tuple(rule for rule in scenario.exercises if rule in rule_ids)
    streams = [
        _evaluate_trace(protocol, manifest, scenario.name, directory, trace)
        for scenario in manifest.scenarios
        for trace in scenario.traces
    ]
    return build_check_result(protocol, manifest, streams)


def get_trace_root(path: Path) -> Path:
    """Returns the base directory of the trace paths in the result of `replay(path)`."""
    manifest_path = path.parent / RUN_MANIFEST_FILE
    is_traces_directory = manifest_path.parent == path and manifest_path.is_file()
    return path if path.is_dir() and not is_traces_directory else path.parent


def _read_manifest(path: Path) -> RunManifest:
    try:
        return msgspec.json.decode(read_text(path, MAX_MANIFEST_BYTES), type=RunManifest)
    except msgspec.MsgspecError as error:
        raise UsageError(f"{path} is invalid: {error}") from error


def _infer_manifest(path: Path, traces: list[Path], directory: Path) -> RunManifest:
    if not traces:
        raise UsageError(f"{path} contains no traces (*.jsonl).")
    scenarios: dict[str, ScenarioRecord] = {}
    for trace in traces:
        header = read_header(trace)
        record = ScenarioRecord(name=header.scenario, state="played")
        scenarios.setdefault(record.name, record).traces.append(str(trace.relative_to(directory)))
    rules = load_protocol(header.protocol).rules if header.protocol in PROTOCOLS else ()
    skipped_rule_ids = [
        rule.id for rule in rules if rule.get_group() == SPEECH_GROUP and not header.settings.speech
    ]
    # Every `check` and `explore` has a schema trace. With no manifest, the run was killed.
    is_unfinished = (
        SCHEMA_SCENARIO in scenarios and path.is_dir() and path.resolve().name != SCHEMA_SCENARIO
    )
    return RunManifest(
        protocol=header.protocol,
        suite="replayed",
        target=_describe_target(path, traces),
        problems=[CHECK_UNFINISHED] if is_unfinished else [],
        bounds=header.settings.thresholds,
        started_at=get_timestamp(),
        versions=get_versions(),
        skipped_rules=dict.fromkeys(skipped_rule_ids, SkipCause.SKIP),
        scenarios=list(scenarios.values()),
    )


def _describe_target(path: Path, traces: list[Path]) -> TargetInfo:
    """Traces that are still in their run's directory keep its "simulated" label."""
    manifest_paths = {trace.resolve().parent.parent.parent / RUN_MANIFEST_FILE for trace in traces}
    targets = (_read_manifest(file).target for file in manifest_paths if file.is_file())
    return TargetInfo(name=str(path), simulated=any(target.simulated for target in targets))


def _evaluate_trace(
    protocol: Protocol, manifest: RunManifest, scenario: str, directory: Path, trace: str
) -> CompletedStream:
    header = read_header(directory / trace)
    events = read_events(directory / trace, protocol.messages)
    event_types = set(map(type, events))
    if not header.is_complete or (Opened in event_types and Closed not in event_types):
        manifest.problems.append(
            f"Trace {trace} is incomplete (its header has `whole: false`, or it has no `Closed` "
            "event), so it cannot give a pass."
        )
    state = protocol.create_state(header.settings)
    evaluator = RuleEvaluator(
        state, (rule for rule in protocol.rules if rule.id not in manifest.skipped_rules)
    )
    for event in events:
        state.observe(event)
    evaluation = evaluator.finish()
    retained_events = events if evaluation.examples else []
    return CompletedStream(
        scenario, header.stream, trace, state.session_id, retained_events, evaluation
    )
