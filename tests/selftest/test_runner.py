"""The selftest runner's logic, with fake harness runs."""

import asyncio

import pytest

from harness.cli.main import main
from harness.core.evaluation import RuleResult, Violation
from harness.core.settings import Thresholds
from harness.results.common import TargetInfo
from harness.selftest import runner
from harness.selftest.cases import Case, RunResult, Trigger, classify_case
from harness.selftest.runner import HarnessRun

MUST, OTHER_MUST, SHOULD = "end.closes-ok", "end.with-flush", "live.rate"


def make_case(name, *expected_rules, server_group=""):
    kind = "fault" if expected_rules else "variant"
    return Case(name, "translate", kind, expected_rules, (), Trigger("check", (), ()), server_group)


def make_result(*violated_rules, verdict=None):
    rules = [
        RuleResult(
            id=rule,
            group="",
            level="should" if rule == SHOULD else "must",
            outcome="warn" if rule == SHOULD else "fail",
            statement="",
            violations=[Violation(expected="this", observed="that")],
        )
        for rule in violated_rules
    ]
    return RunResult(
        command="check",
        verdict=verdict or ("fail" if set(violated_rules) - {SHOULD} else "pass"),
        summary="",
        protocol="translate",
        target=TargetInfo(name="bundled"),
        started_at="",
        seconds=0,
        versions={},
        bounds=Thresholds(),
        rules=rules,
    )


@pytest.mark.parametrize(
    ("expected_rules", "run", "outcome"),
    [
        ([MUST], make_result(MUST, OTHER_MUST), "caught"),
        ([MUST], make_result(OTHER_MUST), "missed"),
        ([MUST, SHOULD], make_result(MUST), "missed"),
        ([SHOULD], make_result(SHOULD), "caught"),
        ([SHOULD], make_result(SHOULD, MUST), "overblamed"),
        (["slo"], make_result(MUST), "missed"),
        ([], make_result(), "passed"),
        ([], make_result(SHOULD), "accused"),
        ([], make_result(verdict="none"), "no-verdict"),
    ],
)
def test_case_classification(expected_rules, run, outcome):
    assert classify_case(make_case("any", *expected_rules), run)[0] == outcome


@pytest.fixture
def run_selftest(monkeypatch, tmp_path):
    def run(cases, get_result, is_complete=False):
        servers = []

        async def run_fake_harness(entry_point, arguments, out, start_semaphore):
            servers.append({a.removeprefix("--fault=") for a in arguments if "--fault=" in a})
            return HarnessRun(arguments, out, 0, get_result(servers[-1]))

        monkeypatch.setattr(runner, "run_harness", run_fake_harness)
        result = asyncio.run(
            runner.SelftestRunner(cases, tmp_path, entry_point=main, is_complete=is_complete).run()
        )
        return result, {case.name: case.outcome for case in result.cases}, servers

    return run


GROUPED_VARIANTS = [make_case("one", server_group="both"), make_case("two", server_group="both")]


def test_variants_that_pass_together_need_one_run(run_selftest):
    result, _, servers = run_selftest(GROUPED_VARIANTS, lambda names: make_result())
    assert (result.verdict, servers) == ("pass", [{"one", "two"}])


def test_a_false_positive_is_attributed_to_one_variant(run_selftest):
    result, outcomes, _ = run_selftest(
        GROUPED_VARIANTS, lambda names: make_result(*[SHOULD] * ("two" in names))
    )
    assert (result.verdict, outcomes) == ("fail", {"one": "passed", "two": "accused"})


def test_a_false_positive_of_the_group_is_kept_if_each_variant_passes_in_isolation(run_selftest):
    result, outcomes, _ = run_selftest(
        GROUPED_VARIANTS, lambda names: make_result(*[MUST] * (len(names) > 1))
    )
    assert (result.verdict, outcomes) == ("fail", {"one": "accused", "two": "accused"})


def test_a_missed_fault_is_not_retried(run_selftest):
    result, outcomes, servers = run_selftest(
        [make_case("undetected", MUST)], lambda names: make_result()
    )
    assert (result.verdict, outcomes, servers) == (
        "fail",
        {"undetected": "missed"},
        [{"undetected"}],
    )


def test_a_complete_run_fails_if_a_rule_has_no_fault(run_selftest):
    result, outcomes, _ = run_selftest(
        [make_case("plain", MUST)], lambda names: make_result(MUST), is_complete=True
    )
    assert (result.verdict, outcomes) == ("fail", {"plain": "caught"})
    assert OTHER_MUST in result.rules_without_fault
    assert MUST not in result.rules_without_fault
