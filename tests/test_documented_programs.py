"""Programs written from the documentation of version 0.1.0 still run.

The files in data/programs are frozen: a change that needs an edit there breaks users' code.
test_stored_data.py runs the documented locustfile.
"""

import inspect
import json
import shutil
import sys
from pathlib import Path

import pytest

from harness import api
from tests.support.cli import run_harness
from tests.support.user_project import run_in_directory, run_pytest

PROGRAMS_DIRECTORY = Path(__file__).parent / "data" / "programs"
CHECK_KEYWORDS = (
    "protocol proto include pairs suite scenarios rules only skip require allow strict "
    "known_failures jobs timeout_scale hedge_delay_s tiers wait_s spawn engine faults out"
)
EXPORTED_NAMES = (
    "Arrival CheckResult Closed Controlled LiveChange Partial Rule RuleResult ScenarioResult "
    "Sentence TranslateRule UsageError Violation check on"
)
HTTP_TEST = """
import urllib.request

def test_http_url(hibiki_server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"hibiki_active_streams" in opener.open(hibiki_server.http_url + "/metrics").read()
"""


@pytest.fixture
def project(tmp_path):
    for path in PROGRAMS_DIRECTORY.glob("*.py.txt"):
        shutil.copy(path, tmp_path / path.stem)
    return tmp_path


def test_the_api_keeps_its_names_and_keywords():
    assert set(EXPORTED_NAMES.split()) <= set(dir(api))
    assert set(CHECK_KEYWORDS.split()) <= set(inspect.signature(api.check).parameters)


def test_the_check_program_passes_with_a_custom_rule(project):
    process = run_in_directory(project, sys.executable, "run_check.py")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.startswith("pass")


def test_custom_rules_receive_every_documented_event(project):
    options = ("--rules", "every_attribute.py", "--rules", "house_rules.py")
    scenarios_path = PROGRAMS_DIRECTORY.parent / "format-1/inputs/scenarios-translate.yaml"
    options += ("--scenarios", scenarios_path, "--only", "stored-race")  # its race has partials
    run = run_harness("check", "bundled", *options, out=project / "out", cwd=project)
    rules = {rule["id"]: rule for rule in run.result["rules"] if rule["group"] == "house"}
    assert {rule_id: rule["outcome"] for rule_id, rule in rules.items()} == {
        "house.fits-subtitle": "pass",
        "house.arrival": "pass",
        "house.partial": "pass",
        "house.rows": "pass",
        "house.control": "pass",
        "house.close": "warn",
    }, run.text
    violation = rules["house.close"]["violations"][0]
    assert (violation["expected"], violation["observed"]) == ("no close", "OK||server")
    assert rules["house.partial"]["statement"] == "Partials arrive."


def test_the_result_has_the_fields_of_result_json_as_attributes(tmp_path):
    result = api.check(
        "bundled", only=["pts-past-32-bits"], faults=["pts-from-stream-start"], out=tmp_path
    )
    stored = json.loads(
        (PROGRAMS_DIRECTORY.parent / "format-1/check-translate-fail/result.json").read_text()
    )
    stored_rule = next(rule for rule in stored["rules"] if rule["violations"])
    rule = next(rule for rule in result.rules if rule.outcome == "fail")
    assert result.verdict == "fail"
    for instance, keys in (
        (result, stored),
        (result.target, stored["target"]),
        (result.bounds, stored["bounds"]),
        (result.scenarios[0], stored["scenarios"][0]),
        (rule, stored_rule),
        (rule.violations[0], stored_rule["violations"][0]),
    ):
        assert [key for key in keys if not hasattr(instance, key)] == []


def test_the_client_tests_pass_with_the_server_fixture(project):
    (project / "test_http.py").write_text(HTTP_TEST)
    run = run_pytest(project)
    expected_tests = ["test_an_empty_session", "test_an_error_is_not_swallowed", "test_http_url"]
    assert run.outcomes == dict.fromkeys(expected_tests, "passed"), run.text
