"""Synthesised results, and parsers for the reports rendered from them."""

import shutil
import typing
from collections import Counter
from html.parser import HTMLParser

import msgspec
from markdown_it import MarkdownIt

from benchmarks.report_fixtures import TRACE, synthesise_result
from harness.cli.main import main
from harness.compare.inputs import LoadedResult
from harness.compare.regression import compare_groups
from harness.results.common import CheckResult, Result, ScenarioResult
from harness.results.load import CapacityLevel, CapacityResult
from harness.results.statistics import PercentileSummary

__all__ = ["KINDS", "TRACE", "Page", "make_result", "render_markdown_page", "with_text"]
KINDS = ("check", "load", "capacity", "compare-check", "compare-load", "compare-capacity")


def make_result(kind, directory):
    """A small synthesised result, with a value in every field that a report shows."""
    if kind.startswith("compare-"):
        kind = kind.removeprefix("compare-")
        before, after = make_result(kind, directory), make_result(kind, directory)
        before.rules[0].outcome, after.problems = "pass", []
        return compare_groups(
            [[LoadedResult(directory / "a", kind, before)], [LoadedResult(directory, kind, after)]]
        )
    load = synthesise_result(directory, violated_rule_count=2)
    load.rules, load.windows = load.rules[:4], load.windows[2:8]
    load.metrics = {load.primary_metric: load.metrics[load.primary_metric]}
    load.telemetry.gpus = load.telemetry.gpus[:2]
    load.rules[1].outcome, load.rules[1].reason = "known-failure", "it is known"
    load.rules[2].outcome, load.rules[2].reason = "not-applicable", "give it access"
    load.problems, load.notes, load.trace_paths = ["A problem."], ["A note."], [TRACE]
    if kind == "load":
        return load
    fields = msgspec.structs.asdict(load) | {"command": kind}
    if kind == "check":
        common_fields = {name: fields[name] for name in Result.__struct_fields__}
        scenario = ScenarioResult(name="steady", outcome="fail", reruns=["the sender was late"])
        return CheckResult(**common_fields, suite="quick", scenarios=[scenario])
    levels = [
        CapacityLevel(
            streams=streams,
            confirming=False,
            seconds=30,
            outcome="fail" if summary.missed else "pass",
            broke=["an SLO"] * bool(summary.missed),
            metrics={load.primary_metric: summary},
        )
        for streams, summary in {
            1000: PercentileSummary(100, 400, 500, 600, 700),
            2000: PercentileSummary(100, 500, 900, 1200, 1300),
            4000: PercentileSummary(100, 2500, None, None, 9000, missed=20),
        }.items()
    ]
    search_fields = {"capacity_streams": 2000, "failing_streams": 4000, "broke_first": ["an SLO"]}
    return CapacityResult(**fields, **search_fields, levels=levels)


def with_text(value, text, kind=None, skipped_fields=("protocol", "trace", "series")):
    """A copy in which every free string, and every key, ends with `text`."""
    if isinstance(value, msgspec.Struct):
        hints = typing.get_type_hints(type(value))
        changes = {
            name: with_text(item, text, hints[name])
            for name, item in msgspec.structs.asdict(value).items()
            if name not in skipped_fields
        }
        return msgspec.structs.replace(value, **changes)
    item_types = typing.get_args(kind) or [None]
    if isinstance(value, dict):
        return {
            with_text(k, text, str): with_text(v, text, item_types[-1]) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(with_text(item, text, item_types[0]) for item in value)
    return value + text if isinstance(value, str) and kind in (str, str | None) else value


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.text = self.text_outside_code = ""
        self._open = Counter()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._open[tag] += 1

    def handle_endtag(self, tag):
        self._open[tag] -= 1

    def handle_data(self, data):
        if not self._open["style"]:
            self.text += data
            self.text_outside_code += "" if self._open["code"] else data

    @property
    def shape(self):
        """The set of (tag, attribute name) pairs in the page."""
        return {(tag, name) for tag, attributes in self.elements for name in (None, *attributes)}

    def with_class(self, *names):
        return [a for _, a in self.elements if set(names) <= set(a.get("class", "").split())]


def render_markdown_page(markdown):
    """As GitHub would render it, with tables, raw HTML and bare links."""
    return Page(MarkdownIt("gfm-like").render(markdown))


def compare_with_a_copy(run, output_directory):
    """The exit code of `compare`, which rejects one file as both baseline and candidate."""
    (copy := run / "copy").mkdir(exist_ok=True)
    shutil.copy(run / "result.json", copy)
    return main(["compare", str(run), str(copy), f"--out={output_directory}"])
