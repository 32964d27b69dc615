"""Text from a server is never interpreted as markup in any report."""

import io
import re
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.console import Console

from harness.core.trace import read_events, read_header, write_trace
from harness.protocol.registry import load_protocol
from harness.reports.html import render_html_report
from harness.reports.junit import render_junit_xml
from harness.reports.markdown import render_markdown_summary
from harness.reports.terminal import print_comparison, print_load_result, print_result
from tests.support.reports import KINDS, TRACE, Page, make_result, render_markdown_page, with_text

MARKUP = "</style></title></svg><script>x</script>\"'><img src=x onerror=x>]]><!--{{7*7}}$x$[red]"
MARKDOWN = " \\| ``` ` @octocat #12 GH-3 :smile: ![i](//x.test) www.x.test a@x.test &lt; \n\n# *a*"
CONTROLS = "\x00\x1b[2J\x07\r\x9b\u202e\uffff"
HOSTILE = MARKUP + MARKDOWN + CONTROLS
RAW_CONTROL = re.compile("[\x00\x1b\x07\r\x9b\u202e\uffff]")


def make_hostile_result(kind, directory):
    result = with_text(make_result(kind, directory), HOSTILE)
    header = read_header(directory / TRACE)
    events = read_events(directory / TRACE, load_protocol("translate").messages)
    changed = [with_text(event, HOSTILE) for event in events if 40 < event.at < 45 or not event.at]
    write_trace(directory / TRACE, header, changed)
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_html(kind, tmp_path):
    clean = Page(render_html_report(make_result(kind, tmp_path), tmp_path))
    html = render_html_report(make_hostile_result(kind, tmp_path), tmp_path)
    page = Page(html)
    assert page.shape <= clean.shape | {("span", "class")}
    assert MARKUP in page.text
    assert r"\x00\x1b[2J" in page.text
    assert not RAW_CONTROL.search(html)
    assert len(page.with_class("timeline")) == len(clean.with_class("timeline"))
    assert all(a["href"].startswith("#") for tag, a in page.elements if tag == "a")


@pytest.mark.parametrize("kind", KINDS)
def test_markdown(kind, tmp_path):
    clean = render_markdown_page(render_markdown_summary(make_result(kind, tmp_path)))
    markdown = render_markdown_summary(make_hostile_result(kind, tmp_path))
    page = render_markdown_page(markdown)
    assert page.shape <= clean.shape
    assert MARKUP in page.text
    assert not RAW_CONTROL.search(markdown)
    # GitHub makes these into mentions, links, emoji or maths anywhere outside code.
    assert not re.search(r"[@#$]|GH-3|:smile:|x\.test", page.text_outside_code)
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        assert len({row.count("|") for row in table.splitlines()}) == 1


MARKDOWN_TOKENS = [
    *"`*_~<>[]()!#|\\&-+=:. \n\t1a",
    "```",
    "<b>",
    "http://x.test",
    "&amp;",
    "1.",
    "---",
]


@pytest.fixture(scope="module")
def check_result(tmp_path_factory):
    result = make_result("check", tmp_path_factory.mktemp("check"))
    return result, render_markdown_page(render_markdown_summary(result)).shape


@settings(max_examples=100)
@given(st.lists(st.sampled_from(MARKDOWN_TOKENS), min_size=1, max_size=12).map("".join))
@example("1. a")
def test_any_text_survives_markdown_rendering(check_result, text):
    result, shape = check_result
    result.problems = [text]
    result.rules[0].violations[0].observed = text
    page = render_markdown_page(render_markdown_summary(result))
    assert page.shape <= shape
    escaped = text.replace("\n", r"\n").replace("\t", r"\t")
    assert " ".join(escaped.split()) in page.text


@pytest.mark.parametrize("kind", KINDS[:3])
def test_junit(kind, tmp_path):
    suites = fromstring(render_junit_xml(make_hostile_result(kind, tmp_path)))
    assert MARKUP in suites.find(".//failure").text
    assert suites.find(".//script") is None


@pytest.mark.parametrize("kind", KINDS)
def test_terminal(kind, tmp_path):
    result = make_hostile_result(kind, tmp_path)
    console = Console(file=io.StringIO(), soft_wrap=True)
    if kind.startswith("compare"):
        print_comparison(console, result)
    else:
        (print_result if kind == "check" else print_load_result)(console, result, tmp_path)
    assert MARKUP in console.file.getvalue()
    assert not RAW_CONTROL.search(console.file.getvalue())
