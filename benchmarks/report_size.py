"""The size and page load time of the report of one hour at 2,000 streams on 8 GPUs.

The result is SYNTHESISED: random values, the maximum number of windows, and every rule violated.
It measures the report only, not a server.

    python -m benchmarks.report_size [--out DIR]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.report_fixtures import GPUS, SECONDS, STREAMS, launch_chromium, synthesise_result
from harness.reports.writer import write_reports
from harness.results.output_directory import HTML_FILE, MARKDOWN_FILE

if TYPE_CHECKING:
    from playwright.sync_api import Browser

PAGE_LOAD_COUNT = 5


def _measure_page_load_s(browser: Browser, report: Path) -> float:
    """The time from navigation to the first frame after the load event, in a new tab."""
    page = browser.new_page()
    page.goto(report.resolve().as_uri())
    ms: float = page.evaluate(
        "new Promise(r => requestAnimationFrame(() => setTimeout(() => r(performance.now()))))"
    )
    page.close()
    return ms / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", metavar="DIR", type=Path, help="keep the reports here")
    arguments = parser.parse_args()
    if not shutil.which("chromium"):
        parser.error("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.out or Path(temporary_directory)
        result = synthesise_result(output_directory)
        start_time = time.process_time()
        write_reports(result, output_directory)
        write_cpu_s = time.process_time() - start_time
        html_bytes, markdown_bytes = (
            (output_directory / name).stat().st_size for name in (HTML_FILE, MARKDOWN_FILE)
        )
        with launch_chromium() as browser:
            load_times_s = [
                _measure_page_load_s(browser, output_directory / HTML_FILE)
                for _ in range(PAGE_LOAD_COUNT)
            ]
    print(f"SYNTHESISED: {SECONDS} s, {STREAMS} streams, {GPUS} GPUs, every rule violated")
    print(f"rendering   {write_cpu_s:.2f} s of CPU")
    print(f"summary.md  {markdown_bytes / 1000:.0f} kB")
    print(f"report.html {html_bytes / 1e6:.2f} MB")
    print(
        f"page load   {statistics.median(load_times_s):.2f} s, the median of {PAGE_LOAD_COUNT}; "
        f"max {max(load_times_s):.2f} s"
    )


if __name__ == "__main__":
    main()
