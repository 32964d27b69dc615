"""summary.md, for a CI job's page or a pull request. Text that could be markup is set as code."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from harness.reports import formatting, tables
from harness.results.common import CheckResult, Result
from harness.results.comparison import Comparison
from harness.results.load import LoadResult

MAX_BYTES = 60_000  # a GitHub comment holds 65,536 characters, and a job summary 1 MiB
MAX_LINES, MAX_ROWS, MAX_LINE_LENGTH = 20, 100, 500
TRUNCATION_NOTICE = "_Truncated to fit a comment. The HTML report has the remainder._"
_ICONS = {
    **dict.fromkeys(("pass", "improved"), "✅"),
    **dict.fromkeys(("fail", "regressed"), "❌"),
    **dict.fromkeys(("none", "warn", "unproven", "unjudged", "weakened"), "⚠️"),
}
# A backslash does not stop GitHub from making a mention, a link or an emoji; a code span does.
_PLAIN_WORD = re.compile(r"\(?[^\W_]+(?:['-][^\W\d_]+|[.,]\d+)*%?[).,;:]*")
_AUTOLINKED = re.compile(
    r"\(?(?:www\.|[0-9a-f]{7,40}\b)", re.IGNORECASE
)  # a host name or a commit hash


def render_markdown_summary(result: Result | Comparison) -> str:
    blocks, remaining_bytes = [], MAX_BYTES - len(TRUNCATION_NOTICE) - 3
    for block in filter(None, _iter_blocks(result)):
        remaining_bytes -= len(block.encode()) + 2
        if remaining_bytes < 0:
            blocks.append(TRUNCATION_NOTICE)
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _iter_blocks(result: Result | Comparison) -> Iterator[str]:
    heading = _escape_text(f"hibiki-harness {result.command}: {result.summary}")
    yield f"## {_ICONS[result.verdict]} {heading}"
    for title, caveat in formatting.iter_caveats(result):
        yield f"> **{title}.** {caveat}"
    if isinstance(result, Comparison):
        yield from _iter_comparison_blocks(result)
    else:
        yield from _iter_result_blocks(result)


def _iter_comparison_blocks(comparison: Comparison) -> Iterator[str]:
    yield _format_list(comparison.regressions, "Regressions")
    yield _format_list(comparison.problems, "Problems")
    yield _format_table(tables.build_run_table(comparison))
    yield _format_table(tables.build_metric_comparison_table(comparison))
    rules = tables.select_rule_comparisons(comparison, differing=True)
    yield _format_table(tables.build_rule_comparison_table(rules))
    yield _format_list(comparison.notes, "Notes")


def _iter_result_blocks(result: Result) -> Iterator[str]:
    violated_rules = formatting.get_violated_rules(result)
    yield _format_table(tables.build_violation_table(violated_rules))
    fields = formatting.get_test_conditions(result)
    fields["Rules"] = formatting.format_outcome_counts(result.rules)
    fields["Rule groups not evaluated"] = ", ".join(result.unverified)
    if isinstance(result, CheckResult):
        fields["Scenarios"] = formatting.format_outcome_counts(result.scenarios)
    if isinstance(result, LoadResult):
        yield _format_table(tables.build_slo_table(result))
        fields["Streams"] = formatting.format_stream_counts(result.streams)
        fields["Generator"] = formatting.format_generator_stats(result.generator)
    yield _format_list(result.problems, "Problems")
    yield _format_list([f"{label}: {text}" for label, text in fields.items() if text], "Test run")
    if isinstance(result, LoadResult):
        if levels := _format_table(tables.build_level_table(result)):
            yield f"**Levels**, with percentiles of {_format_code(result.primary_metric)}"
            yield levels
        yield _format_table(tables.build_metric_table(result))
        yield _format_table(tables.build_rate_table(result))
        yield _format_table(tables.build_gpu_table(result))
    yield _format_list(result.notes, "Notes")
    for rule in violated_rules:
        yield f"### {_format_outcome(rule.outcome)}: {_format_code(rule.id)}"
        yield _escape_text(rule.statement)
        yield _escape_text(formatting.format_cause(rule, violated_rules))
        if rule.outcome == "known-failure":
            yield _format_list([f"Known failure: {rule.reason}"])
        yield _format_code_block(formatting.format_failure(rule, max_violations=1))
    unevaluated = _format_table(tables.build_unevaluated_table(result.rules))
    if unevaluated and isinstance(result, CheckResult):
        yield f"<details><summary>Rules not evaluated</summary>\n\n{unevaluated}\n\n</details>"


def _to_single_line(text: str) -> str:
    return formatting.truncate_text(text, MAX_LINE_LENGTH).replace("\n", r"\n")


def _count_longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _format_code(text: str) -> str:
    text = _to_single_line(text)
    fence = "`" * (_count_longest_backticks(text) + 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _escape_text(text: str) -> str:
    words = _to_single_line(text).split()

    def is_plain(indexed_word: tuple[int, str]) -> bool:
        index, word = indexed_word
        starts_list = index == 0 and re.fullmatch(r"\d+[.)]", word)
        return bool(_PLAIN_WORD.fullmatch(word)) and not (_AUTOLINKED.match(word) or starts_list)

    runs = (
        (is_plain_run, " ".join(word for _, word in run))
        for is_plain_run, run in groupby(enumerate(words), is_plain)
    )
    return " ".join(run if is_plain_run else _format_inline_code(run) for is_plain_run, run in runs)


def _format_inline_code(text: str) -> str:
    code = text.rstrip(".,;:") or text
    return _format_code(code) + text[len(code) :]


def _format_code_block(text: str) -> str:
    text = "\n".join(map(_to_single_line, text.split("\n")[: 2 * MAX_LINES]))
    fence = "`" * max(_count_longest_backticks(text) + 1, 3)
    return f"{fence}text\n{text}\n{fence}" if text else ""


def _format_list(lines: Sequence[str], title: str = "") -> str:
    items = "\n".join(
        f"- {_escape_text(line)}" for line in formatting.truncate_lines(lines, MAX_LINES)
    )
    return f"**{title}**\n\n{items}" if items and title else items


def _format_outcome(outcome: str) -> str:
    return f"{_ICONS.get(outcome, '')} {formatting.format_outcome(outcome)}".strip()


def _format_cell(column: tables.Column, text: str) -> str:
    # Renderers disagree on a pipe that follows a backslash, so it is written as an escape.
    text = text.replace("|", r"\x7c")
    formatters = {
        "name": _format_code,
        "outcome": _format_outcome,
        "number": str,
        "text": _escape_text,
    }
    return formatters[column.kind](text)


def _format_table(table: tables.Table) -> str:
    if not table:
        return ""
    lines = [
        [column.title for column in table.columns],
        ["--:" if column.kind == "number" else ":--" for column in table.columns],
        *([_format_cell(*cell) for cell in row] for row in table.rows[:MAX_ROWS]),
    ]
    omitted_count = len(table.rows[MAX_ROWS:]) + table.omitted_count
    footer = f"\n\nand {omitted_count:,} more" if omitted_count else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + footer
