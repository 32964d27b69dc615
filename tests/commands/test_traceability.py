from pathlib import Path

import pytest

from harness.commands.reference_files import Requirement, TraceabilityMatrix, read_requirements
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.protocol.rule_selection import get_rule_names
from tests.support.cli import run_harness

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "requirements.md"


def test_the_page_is_up_to_date():
    run = run_harness("rules", "--ledger")
    assert run.code == 0, run.text
    assert run.stdout == PAGE.read_text(), f"Run: hibiki-harness rules --ledger > {PAGE}"


@pytest.mark.parametrize("name", PROTOCOLS)
def test_requirements_name_existing_rules_and_cover_every_must_rule(name):
    protocol = load_protocol(name)
    matrix = read_requirements(protocol.requirements_path)
    for requirement in matrix.iter_requirements():
        reason = requirement.client or requirement.unobservable or requirement.allows
        assert requirement.rules or reason, f"'{requirement.text}' has neither a rule nor a reason"
        assert set(requirement.rules) <= get_rule_names(protocol.rules), requirement.text
    assert [
        rule.id for rule in matrix.find_untraced_rules(protocol.rules) if rule.level == "must"
    ] == []


def test_a_rule_is_traced_by_its_id_or_its_group():
    rules = [
        rule for rule in load_protocol("translate").rules if rule.get_group() in ("end", "pts")
    ]
    requirement = Requirement(text="It ends.", rules=("end", "pts.start-not-after-end"))
    untraced = TraceabilityMatrix(title="", sections={"": (requirement,)}).find_untraced_rules(
        rules
    )
    expected = {rule.id for rule in rules if rule.get_group() == "pts"} - {
        "pts.start-not-after-end"
    }
    assert {rule.id for rule in untraced} == expected
