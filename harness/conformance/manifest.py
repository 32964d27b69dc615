"""The contents of traces/run.json. The manifest and the traces determine a run's result."""

# ruff: noqa: RUF012  # msgspec copies mutable defaults, but ruff does not recognise a Struct subclass

from dataclasses import dataclass
from typing import Literal

import msgspec

from harness.core.evaluation import StreamEvaluation
from harness.core.events import Event
from harness.core.settings import Thresholds
from harness.results.common import VERSION_0_1_SKIP_CAUSES, SkipCause, TargetInfo
from harness.results.rule_outcomes import OutcomePolicy

GENERATED_SUITE = "generated"  # the suite name of `explore`
CHECK_UNFINISHED = "The run did not finish, so its traces cannot give a pass."


class ScenarioRecord(msgspec.Struct, kw_only=True):
    name: str
    about: str = ""
    exercises: tuple[str, ...] = ()
    # "played": it ran to completion. "unfinished": it was selected, and did not.
    state: Literal["played", "unfinished", "skipped", "not-applicable"] = "unfinished"
    skipped_by: SkipCause | None = None
    reason: str = ""
    seconds: float = 0.0
    reruns: list[str] = []
    traces: list[str] = []

    def __post_init__(self) -> None:
        self.skipped_by = self.skipped_by or VERSION_0_1_SKIP_CAUSES.get(self.reason)

    @property
    def is_finished(self) -> bool:
        return self.state == "played"


class RunManifest(OutcomePolicy, kw_only=True):
    format: Literal[1] = 1
    command: str = "check"
    protocol: str
    suite: str
    target: TargetInfo
    bounds: Thresholds
    options: dict[str, object] = {}
    started_at: str
    seconds: float = 0.0
    versions: dict[str, str]
    added_rules: tuple[str, ...] = ()  # ids of the user-defined rules
    rerun: str = ""  # the command line, without --only
    scenarios: list[ScenarioRecord] = []
    setup_problem: str = ""  # if set, the result includes no stream's evidence or violations
    problems: list[str] = []
    notes: list[str] = []

    def encode(self) -> bytes:
        """The first keys are the signature by which a later run recognises the file."""
        signature = {"format": self.format, "command": self.command, "protocol": self.protocol}
        return msgspec.json.encode(signature | msgspec.structs.asdict(self))


@dataclass
class CompletedStream:
    scenario: str
    name: str
    trace: str
    session_id: str
    events: list[Event]  # empty unless `evaluation` has a violation to display
    evaluation: StreamEvaluation
    is_rejected_for_capacity: bool = False
