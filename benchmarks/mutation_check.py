"""Runs `check` in a forked process against a mutated server, until its first failure."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

from harness.cli.main import main
from harness.commands import conformance
from harness.conformance.manifest import ScenarioRecord
from harness.conformance.result_builder import build_check_result
from harness.conformance.suite import SuiteRunner


class FailFastRunner(SuiteRunner):
    _is_interrupted = False

    def _on_scenario_finished(self, record: ScenarioRecord) -> None:
        super()._on_scenario_finished(record)
        streams = self._run.scenario_executor.completed_streams
        # An aggregate violation is valid only for the complete run, so it cannot end one early.
        rule_ids = {rule_id for stream in streams for rule_id in stream.evaluation.violations}
        if rule_ids and not self._is_interrupted:
            result = build_check_result(self._session.protocol, self._run.manifest, streams)
            if any(rule.outcome == "fail" and rule.id in rule_ids for rule in result.rules):
                self._is_interrupted = True
                os.kill(os.getpid(), signal.SIGTERM)  # a background job ignores SIGINT


def run_until_failure(source_directory: Path, arguments: list[str]) -> int:
    """The server process imports `reference_server` from `source_directory`."""
    os.setsid()  # as the server has: Linux shares the CPU equally between sessions
    os.environ["PYTHONPATH"] = os.pathsep.join(
        (str(source_directory), str(Path(__file__).resolve().parent.parent))
    )
    with patch.object(conformance, "SuiteRunner", FailFastRunner):
        return main(arguments)
