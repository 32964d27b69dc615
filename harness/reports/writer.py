"""Writes a result's files."""

from collections.abc import Callable
from pathlib import Path

from harness.reports.junit import render_junit_xml
from harness.results.common import Result, SelftestResult
from harness.results.comparison import Comparison
from harness.results.output_directory import (
    COMPARISON_FILE,
    COMPARISON_HTML_FILE,
    COMPARISON_MARKDOWN_FILE,
    HTML_FILE,
    JUNIT_FILE,
    MARKDOWN_FILE,
    RESULT_FILE,
    claim_directory,
    encode_result,
)
from harness.support.atomic_files import write_atomically
from harness.support.redaction import print_error, redact_struct


def write_final_result(result: Result | Comparison | SelftestResult, path: Path) -> None:
    """If `path` cannot be written, `result` gains a problem and a pass becomes no verdict."""
    try:
        write_atomically(path, encode_result(result))
    except OSError as error:
        result.problems.append(f"Cannot write {path}: {error.strerror}.")
        if result.verdict == "pass":
            result.verdict = "none"
            result.summary = f"no verdict, {path.name} was not saved; evaluated as {result.summary}"


def write_reports(result: Result, output_directory: Path, traces_in: Path | None = None) -> None:
    """Trace paths in `result` are relative to `traces_in`, by default `output_directory`."""
    write_final_result(result, output_directory / RESULT_FILE)
    redacted = redact_struct(result)
    _write_rendering(output_directory / JUNIT_FILE, lambda: render_junit_xml(redacted))
    _write_pages(
        redacted,
        output_directory / HTML_FILE,
        output_directory / MARKDOWN_FILE,
        traces_in or output_directory,
    )


def write_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Uses the comparison.* file names if `output_directory` holds a run, to keep its reports."""
    html_name, markdown_name = HTML_FILE, MARKDOWN_FILE
    if (output_directory / RESULT_FILE).exists():
        html_name, markdown_name = COMPARISON_HTML_FILE, COMPARISON_MARKDOWN_FILE
    claim_directory(output_directory, "compare", (COMPARISON_FILE, html_name, markdown_name))
    write_final_result(comparison, output_directory / COMPARISON_FILE)
    pages = output_directory / html_name, output_directory / markdown_name
    _write_pages(redact_struct(comparison), *pages, output_directory)


def _write_pages(
    result: Result | Comparison, html_path: Path, markdown_path: Path, trace_root: Path
) -> None:
    # Imported lazily: load workers import this module and render no page.
    def render_summary() -> bytes:
        from harness.reports.markdown import render_markdown_summary

        return render_markdown_summary(result).encode()

    def render_page() -> bytes:
        from harness.reports.html import render_html_report

        return render_html_report(result, trace_root).encode()

    _write_rendering(markdown_path, render_summary)
    _write_rendering(html_path, render_page)


def _write_rendering(path: Path, render: Callable[[], bytes]) -> None:
    """Prints any error instead of raising it, so that the exit code remains that of the verdict."""
    try:
        write_atomically(path, render())
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else repr(error)
        print_error(f"could not write {path}: {reason}.")
