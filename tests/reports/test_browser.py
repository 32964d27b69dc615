"""The pages in Chromium."""

import shutil

import pytest

from benchmarks.report_fixtures import launch_chromium
from harness.reports.html import render_html_report
from tests.support.reports import KINDS, make_result, with_text

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH"),
]
INJECTION = "\"'></style><img src=beside.png><script>document.title = 'ran'</script>" + "w" * 300
LIGHTNESS = """['backgroundColor', 'color'].map(
    key => +getComputedStyle(document.body)[key].match(/\\d+/)[0])"""


@pytest.fixture
def open_report(tmp_path):
    """Playwright runs an event loop in this thread, so it must not outlive a test."""
    with launch_chromium() as browser:

        def open_page(result):
            (path := tmp_path / "report.html").write_text(render_html_report(result, tmp_path))
            page, observed = browser.new_page(), []
            page.on("request", lambda request: observed.append(request.url))
            page.on("console", lambda message: observed.append(message.text))
            page.goto(path.as_uri(), timeout=120_000)
            assert observed == [path.as_uri()]
            return page

        yield open_page


def test_no_page_makes_a_request_or_overflows_a_phone_screen(open_report, tmp_path):
    for kind in KINDS:
        page = open_report(with_text(make_result(kind, tmp_path), INJECTION))
        assert page.locator("script, img").count() == 0
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360, kind


def test_the_content_security_policy_blocks_a_script(open_report, tmp_path):
    page = open_report(make_result("check", tmp_path))
    page.evaluate("""() => {
        const script = document.createElement('script');
        script.textContent = 'document.title = "ran"';
        document.body.append(script);
    }""")
    assert page.title() != "ran"


def test_light_dark_and_print_styles(open_report, tmp_path):
    page = open_report(make_result("load", tmp_path))
    collapsed_table = page.locator(".group table").first
    for media, scheme, is_light in [
        ("screen", "light", 1),
        ("screen", "dark", 0),
        ("print", "dark", 1),
    ]:
        page.emulate_media(media=media, color_scheme=scheme)
        background, foreground = page.evaluate(LIGHTNESS)
        assert (background - foreground if is_light else foreground - background) > 180
        assert collapsed_table.evaluate("table => table.checkVisibility()") == (media == "print")
        assert page.locator(".chart .wide").first.is_visible()
        assert not page.locator(".chart .narrow").first.is_visible()
