"""Static checks of the selftest cases."""

import json

import pytest

from harness.conformance.cases import load_suite
from harness.conformance.scenario import get_selector_names
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.selftest.cases import SLO, find_rules_without_fault, read_catalogue
from harness.support.errors import UsageError
from tests.support.cli import run_harness


@pytest.fixture(scope="module")
def catalogue():
    return read_catalogue()


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_rule_has_a_fault(catalogue, name):
    cases = [case for case in catalogue.cases if (case.protocol, case.kind) == (name, "fault")]
    assert find_rules_without_fault(load_protocol(name).rules, (case.trips for case in cases)) == []


@pytest.mark.parametrize("name", PROTOCOLS)
def test_cases_name_only_rules_and_scenarios_that_exist(catalogue, name):
    protocol = load_protocol(name)
    rules = {SLO, *(rule.id for rule in protocol.rules)}
    scenarios = get_selector_names(load_suite(protocol))
    for case in (case for case in catalogue.cases if case.protocol == name):
        assert bool(case.trips) == (case.kind != "variant"), case.name
        assert set(case.trips) <= rules, case.name
        assert set(case.trigger.scenarios) <= scenarios, case.name


@pytest.fixture(scope="module")
def listing():
    return json.loads(run_harness("serve", "--list-faults=json").stdout)


def test_every_case_is_described_in_a_sentence(listing):
    assert [case["name"] for case in listing["cases"] if not case["about"].endswith(".")] == []


def test_every_field_fault_and_legal_behaviour_has_a_case(catalogue, listing):
    def get_covered_keys(kind):
        return {key for case in catalogue.cases if case.kind == kind for key in case.stands_for}

    assert get_covered_keys("fault") == listing["field_faults"].keys()
    assert get_covered_keys("variant") == listing["legal_behaviours"].keys()


def test_cases_are_selected_by_name_rule_group_or_kind(catalogue):
    def select_names(*only):
        return {case.name for case in catalogue.select_cases(only)}

    assert select_names("pts-swapped") == {"pts-swapped"}
    assert (
        {"pts-swapped"}
        < select_names("pts.start-not-after-end")
        < select_names("pts")
        < select_names()
    )
    assert select_names("variant").isdisjoint(select_names("fault"))
    with pytest.raises(UsageError, match="Did you mean 'pts-swapped'"):
        select_names("pts-swaped")


def test_the_text_listing_has_every_case(catalogue):
    run = run_harness("serve", "--list-faults")
    assert run.code == 0
    assert {case.name for case in catalogue.cases} <= set(run.stdout.split())


def test_an_unknown_fault_is_a_usage_error_with_a_suggestion():
    run = run_harness("serve", "--fault", "pts-swaped")
    assert run.code == 2
    assert "Did you mean 'pts-swapped'?" in run.stderr
