"""Runs the commands that the docs show, page by page, against a server on loopback."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import api
from hibiki_assets import FIXTURES, PROTOS
from tests.support.cli import run_harness
from tests.support.server import make_server_environment, run_server

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
ACCOUNT = {"MLLP_USER": "ana", "MLLP_PASSWORD": "choose-a-secret"}

# Commands that need a set-up of their own, and the file that gives it and runs them.
TESTED_ELSEWHERE = {
    r"^(make|source|export|pip|python3 -m venv) ": ".ci/run",
    r"^hibiki-harness selftest": ".ci/run",
    r"^python -m benchmarks|^python benchmarks": "tests/test_benchmarks.py",
    r"transcribe": "tests/server/test_transcribe_sdk.py",
    r"--engine local|--whisper-model|^hibiki-harness serve$": "tests/test_real_models.py",
    r"--spawn \"python my_server.py\"|--tiers http": "tests/translate/test_hedge_vendor.py",
    r"--expect-workers|^hibiki-harness worker|^locust ": "tests/load/test_runs.py",
}
# A later option wins, so these cut a long run short without changing what it does.
EXTRA_ARGUMENTS = {
    r"^hibiki-harness serve (?!.*--(help|list-faults))": "--port 0 --profiles profiles.sqlite",
    r"^hibiki-harness tiers": "--bind 127.0.0.1:0",
    r"^hibiki-harness load .*--duration": "--streams 40 --duration 20s",
    r"^hibiki-harness capacity": "--streams 40 --max-streams 40 --duration 25s",
    r"--audio meetings": "--skip speech",
}
RUNS_UNTIL_STOPPED = r"^hibiki-harness (tiers|serve .*--port 0)"
EXPECTED_TO_FAIL = r"^hibiki-harness (check|explore) .*--fault|reports/broken"


def find_code_blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in fenced if language in languages]


def find_commands(page):
    text = (
        "".join(find_code_blocks(page, "sh", "console")).replace("\\\n", " ").replace("\n   ", " ")
    )
    lines = (re.sub(r"^\$ |\s+(#.*|&)$", "", line) for line in text.splitlines())
    return [line for line in lines if line]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_between_pages_hold():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / link if link else page
            assert linked.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in list_anchors(linked), f"{page.name}: {link}#{anchor}"
    assert all((CHECKOUT / path).exists() for path in TESTED_ELSEWHERE.values())


def test_the_api_reference_lists_only_attributes_that_exist():
    page = (CHECKOUT / "docs" / "reference" / "api.md").read_text()
    rows = re.findall(r"^\| ((?:`[A-Z]\w+`(?:, )?)+) \| ([^|]+)\|", page, re.MULTILINE)
    assert len(rows) > 10
    for type_names, attributes in rows:
        for type_name in re.findall(r"\w+", type_names):
            members = dir(getattr(api, type_name))
            assert set(re.findall(r"\w+", attributes)) <= set(members), type_name


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(CHECKOUT)) not in readme] == []


def create_user_files(directory, page):
    """The files of the user's own that a page speaks of."""
    (directory / "protos").symlink_to(PROTOS)
    shutil.copy(FIXTURES / "short-5.flac", directory / "meeting.flac")
    for name in ("meetings", "ours"):
        (directory / name).mkdir()
    for clip in FIXTURES.glob("short-*.flac"):
        shutil.copy(clip, directory / "meetings")
    for number, text in enumerate(find_code_blocks(page, "yaml")):
        (directory / "ours" / f"{number}.yaml").write_text(text)
    for text in find_code_blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", text):
            (directory / name[1]).write_text(text)
    if page.name == "comparing-results.md":
        assert run_harness("load", "bundled", out=directory / "before").code == 0
        shutil.copytree(directory / "before", directory / "after")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_commands(page)], ids=lambda p: p.name
)
def test_commands(page, tmp_path):
    create_user_files(tmp_path, page)
    environment = make_server_environment(ACCOUNT)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    environment["no_proxy"] = "127.0.0.1,localhost"
    with run_server("--log-level=warning", env=ACCOUNT) as server:
        http = f"127.0.0.1:{server.ready['http_port']}"
        for documented in find_commands(page):
            if any(re.search(pattern, documented) for pattern in TESTED_ELSEWHERE):
                continue
            command = documented.replace("localhost:50053", server.address)
            command = re.sub(r"127\.0\.0\.1:8053|localhost:9400", http, command)
            command += "".join(
                f" {more}" for when, more in EXTRA_ARGUMENTS.items() if re.search(when, documented)
            )
            options = {"cwd": tmp_path, "env": environment, "text": True}
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen(shlex.split(command), **options) as process:
                try:
                    if re.search(RUNS_UNTIL_STOPPED, command):
                        assert any("127.0.0.1:" in line for line in process.stdout), documented
                        process.send_signal(signal.SIGINT)
                    output = process.communicate(timeout=400)[0]
                finally:
                    process.kill()
            expected = 1 if re.search(EXPECTED_TO_FAIL, documented) else 0
            assert process.returncode == expected, f"{command}\n{output}"
