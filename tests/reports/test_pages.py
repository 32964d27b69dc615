"""The content and size limits of the HTML and Markdown reports."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

from benchmarks.report_fixtures import synthesise_result
from harness.cli.main import main
from harness.core.settings import EvaluationSettings, Thresholds
from harness.core.trace import TraceHeader, get_load_trace_path, write_trace
from harness.reports.formatting import get_test_conditions
from harness.reports.html import render_html_report
from harness.reports.html.charts import compute_time_ticks
from harness.reports.junit import render_junit_xml
from harness.reports.markdown import TRUNCATION_NOTICE, render_markdown_summary
from harness.reports.writer import write_reports
from harness.results.load import SloResult
from harness.results.output_directory import lock_scope, prepare_output_directory
from harness.results.statistics import PercentileSummary
from tests.support.reports import (
    KINDS,
    TRACE,
    Page,
    compare_with_a_copy,
    make_result,
    render_markdown_page,
    with_text,
)

CONTENTS = {
    "check": ["Rule coverage", "give it access", "sentence_s=10", "hibiki-harness 0."],
    "load": ["p95<=1500", "Open streams", "Failed streams", "GPU power", "send lateness"],
    "capacity": ["First failure, at 4,000 streams", "level failed", "Misses"],
    "compare-check": ["baseline", "regressed", "Run 2"],
    "compare-load": ["Baseline and candidate", "commit_latency_ms p95", "Threshold"],
    "compare-capacity": ["by concurrent streams", "capacity_streams"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_contents(kind, tmp_path):
    result = make_result(kind, tmp_path)
    html = render_html_report(result, tmp_path)
    assert re.findall("<h[12]>(.*?)<", html)[0] == "Fail"
    text, summary = Page(html).text, render_markdown_summary(result)
    assert [item for item in CONTENTS[kind] if item not in text] == []
    assert "fail" in summary.splitlines()[0]
    for report in (text, summary):
        assert "Simulated engine" in report
        assert ("Synthetic audio" in report) == (kind != "compare-check")


def render_documents(result, directory):
    """The text of report.html, summary.md and junit.xml."""
    html = Page(render_html_report(result, directory)).text
    markdown = render_markdown_page(render_markdown_summary(result)).text
    return html, markdown, render_junit_xml(result).decode()


@pytest.mark.parametrize("kind", KINDS[:3])
def test_reports_state_the_test_conditions(kind, tmp_path):
    result = make_result(kind, tmp_path)
    result.started_at, result.bounds = "2027-01-02T03:04:05+00:00", Thresholds(sentence_s=25)
    result.options, result.versions = {"pairs": ["fr:ro"]}, {"hibiki-harness": "9.8.7"}
    expected = ["2027-01-02 03:04:05 UTC", "fr:ro", "hibiki-harness 9.8.7", "synthesised"]
    for text in render_documents(result, tmp_path):
        assert [item for item in expected if item not in text] == []
        assert "sentence_s 25 s (default 10 s)" in text
        assert text.count("(default ") == 1


@pytest.mark.parametrize(
    ("options", "profile_languages", "expected"),
    [
        ({"pairs": ["en:ja", "en:de"]}, {}, "en:ja"),
        ({"pairs": ["en:ja"]}, {"en:fr": 3, "en:es": 1}, "en:fr, en:es"),
        ({"language": "ca"}, {}, "ca"),
        ({}, {}, None),
    ],
)
def test_the_languages_under_test(options, profile_languages, expected, tmp_path):
    result = make_result("load", tmp_path)
    result.options, result.profile.languages = options, profile_languages
    assert get_test_conditions(result).get("Languages") == expected


def test_rates_are_percentages_and_latencies_have_units(tmp_path):
    result = make_result("load", tmp_path)
    rate = {"metric": "failed_streams", "percentile": None, "limit": 0.001, "observed": 0.001004}
    result.slos.append(SloResult(slo="failed_streams<=0.001", outcome="fail", **rate))
    for text in render_documents(result, tmp_path):
        assert all(item in text for item in ("=0.1%", "0.1004%", "1,140 ms"))


def test_failures_precede_rules_that_were_not_evaluated(tmp_path):
    for text in render_documents(make_result("check", tmp_path), tmp_path)[:2]:
        assert re.search(r"1 failed\W+1 failed as known\W+1 passed\W+1 not applicable", text)


def test_a_real_engine_on_real_audio_is_not_marked(tmp_path):
    result = make_result("load", tmp_path)
    result.target.simulated = result.audio.synthetic = False
    text = Page(render_html_report(result, tmp_path)).text + render_markdown_summary(result)
    assert not re.search("Simulated engine|Synthetic audio", text)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_run_that_never_started(kind, tmp_path):
    result = make_result(kind, tmp_path)
    empty = {
        name: type(v)() for name, v in msgspec.structs.asdict(result).items() if is_collection(v)
    }
    result = msgspec.structs.replace(result, **empty)
    result.verdict, result.summary, result.problems = "none", "no verdict", ["Unreachable."]
    html = render_html_report(result, tmp_path)
    assert "<h1>No verdict</h1>" in html
    assert "Unreachable." in html
    assert "Unreachable." in render_markdown_summary(result)


def is_collection(value):
    return isinstance(value, list | dict)


def test_charts_share_one_time_axis(tmp_path):
    html = render_html_report(make_result("load", tmp_path), tmp_path)
    charts = re.findall(r'<div class="wide".*?</svg>', html)
    assert len(charts) == 8
    origins = {re.search(r"translate\((\d+)", chart)[1] for chart in charts}
    tick_positions = {re.search(r'<text x="([\d.]+)"[^>]*>120 s<', chart)[1] for chart in charts}
    assert len(origins) == len(tick_positions) == 1


def test_a_miss_is_drawn_and_an_isolated_sample_too(tmp_path):
    result = make_result("load", tmp_path)
    assert not Page(render_html_report(result, tmp_path)).with_class("series", "dots", "fail")
    for window in result.windows[1:]:
        window.metrics[result.primary_metric] = PercentileSummary(5, missed=5)
    html = render_html_report(result, tmp_path)
    assert "</i>miss</span>" in html
    assert re.search(r'class="series dots fail"><g class="dots"><circle', html)
    assert re.search(r'class="series main"><g class="dots"><circle', html)


@pytest.mark.parametrize("seconds", [0.004, 1, 26, 119, 3600, 43_200, 30 * 86_400])
def test_time_ticks(seconds):
    ticks = compute_time_ticks(0, seconds, 10)
    assert 3 <= len(ticks) <= 11
    assert len({text for _, text in ticks}) == len(ticks)


def test_very_many_long_failures_stay_bounded(tmp_path):
    result = synthesise_result(tmp_path)
    long_violation = with_text(result.rules[0].violations[0], "語<" * 50_000)
    for rule in result.rules:
        rule.violations = [msgspec.structs.replace(long_violation) for _ in range(10)]
    result.windows, result.notes = [], ["x" * 5000] * 5000
    result.counts = {"statuses": dict.fromkeys(map(str, range(50_000)), 1)}
    html, summary = render_html_report(result, tmp_path), render_markdown_summary(result)
    assert len(html.encode()) < 5_000_000
    assert all(f'id="rule-{rule.id}"' in html for rule in result.rules)
    assert len(summary.encode()) < 65_536
    assert summary.endswith(f"{TRUNCATION_NOTICE}\n")
    assert "Truncated" in render_markdown_page(summary).text_outside_code
    assert result.rules[-1].id in summary


@pytest.mark.parametrize("content", [None, b"", b"{}\n", b"\xff"])
def test_a_missing_or_damaged_trace_loses_only_its_timeline(content, tmp_path):
    result = make_result("check", tmp_path)
    (tmp_path / TRACE).unlink()
    if content is not None:
        (tmp_path / TRACE).write_bytes(content)
    page = Page(render_html_report(result, tmp_path))
    assert not page.with_class("timeline")
    assert "a synthesised observation" in page.text


def test_a_failure_to_draw_keeps_the_result_and_the_exit_code(tmp_path, monkeypatch, capsys):
    write_reports(make_result("check", tmp_path), tmp_path)
    with lock_scope():
        prepare_output_directory(tmp_path)
    monkeypatch.setattr("harness.reports.html.render_html_report", lambda *_: 1 / 0)
    result = make_result("check", tmp_path)
    result.problems = []  # `compare` gives no verdict on a run with problems
    write_reports(result, tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "fail"
    assert (tmp_path / "summary.md").exists()
    assert not (tmp_path / "report.html").exists()  # not even the earlier run's
    assert "could not write" in capsys.readouterr().err
    assert compare_with_a_copy(tmp_path, tmp_path / "both") == 0


def test_a_comparison_leaves_a_runs_own_reports(tmp_path):
    write_reports(make_result("check", tmp_path), tmp_path)
    run_report = (tmp_path / "report.html").read_bytes()
    for directory in (tmp_path, tmp_path / "both"):
        compare_with_a_copy(tmp_path, directory)
    assert (tmp_path / "report.html").read_bytes() == run_report
    assert (tmp_path / "comparison.html").read_text() == (tmp_path / "both/report.html").read_text()


def save_trace(path, scenario, stream):
    header = TraceHeader(
        protocol="translate", scenario=scenario, stream=stream, settings=EvaluationSettings()
    )
    write_trace(path, header, [])


def test_an_earlier_runs_files_are_cleared(tmp_path):
    (directory := tmp_path / "run").mkdir()
    write_reports(make_result("check", tmp_path), directory, tmp_path)
    save_trace(directory / "traces/gaps/main.jsonl", "gaps", "main")
    save_trace(directory / "traces/gaps/main.rerun-1.jsonl", "gaps", "main")
    save_trace(directory / get_load_trace_path("Worker 1/7"), "steady", "Worker 1/7")
    (directory / "traces/run.json").write_text('{"format":1,"command":"check","protocol":"mllp"}')
    prepare_output_directory(directory)
    assert list(directory.iterdir()) == []


def test_user_files_remain_in_a_reused_directory(tmp_path):
    save_trace(tmp_path / "traces/gaps/main.jsonl", "gaps", "main")
    copies = ["traces/gaps/main-before.jsonl", "traces/kept/main.jsonl", "traces/load/old.jsonl"]
    for name in copies:
        save_trace(tmp_path / name, "gaps", "main")
    others = ["notes.txt", "traces/gaps/own.jsonl"]
    for name in others:
        (tmp_path / name).write_text("{}")
    prepare_output_directory(tmp_path)
    assert set(tmp_path.rglob("*.*")) == {tmp_path / name for name in copies + others}


def test_a_replay_into_its_own_directory_keeps_its_traces(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[2] / "reports/example", tmp_path / "run")
    before = set(directory.rglob("*"))
    assert main(["replay", str(directory), f"--out={directory}"]) == 1
    assert set(directory.rglob("*")) == before
