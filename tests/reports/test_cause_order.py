"""Every report names the root cause before its consequences, although the rule is defined later."""

import io

import pytest
from rich.console import Console

from harness.conformance.manifest import CompletedStream, RunManifest, ScenarioRecord
from harness.conformance.result_builder import build_check_result
from harness.core.evaluation import StreamEvaluation, Symptom
from harness.core.events import Opened
from harness.core.rules import MISSING_OUTPUT, StreamViolation
from harness.core.settings import Thresholds
from harness.protocol.registry import load_protocol
from harness.reports.html import render_html_report
from harness.reports.junit import render_junit_xml
from harness.reports.markdown import render_markdown_summary
from harness.reports.terminal import print_result
from harness.results.common import TargetInfo

ROOT, CONSEQUENCE = "pts.overlaps-speech", "audio.speech-gets-sentence"
FEATURE = "config.diarization"


@pytest.fixture(scope="module")
def result():
    symptoms = [
        Symptom(FEATURE, MISSING_OUTPUT, "diarization"),
        Symptom(CONSEQUENCE, MISSING_OUTPUT, ""),
        Symptom(ROOT, "", ""),
    ]
    counts = {symptom.rule: 1 for symptom in symptoms}
    examples = [StreamViolation(rule_id, 1.0, "this", f"seen by {rule_id}") for rule_id in counts]
    evaluation = StreamEvaluation(counts, counts, examples=examples, symptoms=symptoms)
    manifest = RunManifest(
        protocol="translate",
        suite="quick",
        target=TargetInfo(name="target"),
        bounds=Thresholds(),
        started_at="",
        versions={},
        scenarios=[ScenarioRecord(name="voices", exercises=(FEATURE,), state="played")],
    )
    stream = CompletedStream("voices", "main", "", "id", [Opened(0, "/m")], evaluation)
    return build_check_result(load_protocol("translate"), manifest, [stream])


def render_terminal(result):
    print_result(Console(file=(output := io.StringIO())), result, None)
    return output.getvalue()


def test_the_result_and_the_verdict_line_name_the_root_cause(result):
    assert result.summary.startswith(f"fail, quick suite; 2 rules failed, from 1 cause: {ROOT}; ")
    [cause] = result.causes
    assert (cause.rule, cause.consequences, cause.not_exercised) == (ROOT, [CONSEQUENCE], [FEATURE])
    assert result.problems == []


def test_each_report_shows_the_root_cause_first(result, tmp_path):
    for text in (
        render_terminal(result),
        render_markdown_summary(result),
        render_junit_xml(result).decode(),
        render_html_report(result, tmp_path),
    ):
        assert text.index(f"seen by {ROOT}") < text.index(f"seen by {CONSEQUENCE}")
        assert f"seen by {FEATURE}" not in text
        assert "hides whether it holds" in text
