"""Generates the reference files: the requirements page and the JSON Schemas."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from harness.conformance.scenario import load_scenarios, make_file_type
from harness.core.rules import AnyRule
from harness.protocol.base import Protocol
from harness.protocol.registry import PROTOCOLS, get_protocol_option_types, load_protocol
from harness.protocol.rule_selection import matches_rule
from harness.results.common import CheckResult, SelftestResult
from harness.results.comparison import Comparison
from harness.results.load import CapacityResult, LoadResult
from harness.results.profile import Profile
from harness.results.rule_outcomes import KnownFailuresFile
from harness.selftest.cases import Case, read_catalogue
from harness.support.config_files import StrictStruct, read_yaml
from harness.targets.config import TargetFile

HEADING = """\
# Requirements traceability

Each requirement of the protocol specifications, paraphrased, with the rules that verify it.
`hibiki-harness rules --ledger` generates this page from the rules, the scenarios and the reference
server's faults. A test fails when it is out of date.

Every rule evaluates every stream; the scenarios listed are those written to exercise it. A fault is
a defect of the reference server (`hibiki-harness serve --fault NAME`) that the rule must detect.
"""
_COLUMNS = "| Rule | Level | What it requires | Scenarios | Faults |\n|---|---|---|---|---|"

DIALECT = "https://json-schema.org/draft/2020-12/schema"
Schema = dict[str, Any]


class Requirement(StrictStruct, kw_only=True):
    """It has rules, a reason for having none, or both if only part of it can be evaluated."""

    text: str = msgspec.field(name="says")
    rules: tuple[str, ...] = ()  # ids or groups
    client: str = ""  # for a client requirement: how the harness complies
    unobservable: str = ""  # why no client can verify it
    allows: str = ""  # for a permission: the behaviour that is therefore never a violation


class TraceabilityMatrix(StrictStruct, kw_only=True):
    """The file at a protocol's `requirements_path`."""

    format: Literal[1] = 1
    title: str
    about: str = ""
    sections: dict[str, tuple[Requirement, ...]]

    def iter_requirements(self) -> Iterator[Requirement]:
        return (requirement for section in self.sections.values() for requirement in section)

    def find_untraced_rules(self, rules: Iterable[AnyRule]) -> list[AnyRule]:
        names = {name for requirement in self.iter_requirements() for name in requirement.rules}
        return [rule for rule in rules if not matches_rule(names, rule)]


def read_requirements(path: Path) -> TraceabilityMatrix:
    return read_yaml(path)[0].convert(TraceabilityMatrix)


def render_traceability_page() -> str:
    faults = read_catalogue().cases
    blocks = [HEADING.strip()]
    for protocol in map(load_protocol, PROTOCOLS):
        blocks += _render_protocol(read_requirements(protocol.requirements_path), protocol, faults)
    return "\n\n".join(blocks) + "\n"


def _render_protocol(
    matrix: TraceabilityMatrix, protocol: Protocol, faults: Sequence[Case]
) -> Iterator[str]:
    scenarios = load_scenarios(protocol)
    faults = [fault for fault in faults if fault.protocol == protocol.name]

    def render_row(rule: AnyRule) -> str:
        scenario_names = sorted(item.name for item in scenarios if rule.id in item.exercises)
        fault_names = sorted(fault.name for fault in faults if rule.id in fault.trips)
        lists = (", ".join(names) or "none" for names in (scenario_names, fault_names))
        cells = (f"`{rule.id}`", rule.level, rule.get_statement().replace("|", "\\|"), *lists)
        return f"| {' | '.join(cells)} |"

    def render_table(rules: Iterable[AnyRule]) -> str:
        return "\n".join([_COLUMNS, *map(render_row, rules)])

    yield from filter(None, (f"## {matrix.title}", matrix.about.strip()))
    number = 0
    for heading, requirements in matrix.sections.items():
        yield f"### {heading}"
        for requirement in requirements:
            number += 1
            title = f"**{number}. {requirement.text.strip()}**"
            yield " ".join([title, *_format_reasons(requirement)])
            if rules := [rule for rule in protocol.rules if matches_rule(requirement.rules, rule)]:
                yield render_table(rules)
    if untraced := matrix.find_untraced_rules(protocol.rules):
        yield "### Rules without a requirement"
        yield (
            "A should-rule states what any client would expect, and only warns. An ours-rule is a "
            "choice of the reference server, evaluated only for a target that opts in."
        )
        yield render_table(untraced)


def _format_reasons(requirement: Requirement) -> Iterator[str]:
    reasons = {
        "Client requirement": requirement.client,
        "Not observable": requirement.unobservable,
        "Server's choice": requirement.allows,
    }
    return (f"*{label}:* {text.strip()}" for label, text in reasons.items() if text)


def _build_result_schema() -> Schema:
    (check, load, capacity), definitions = msgspec.json.schema_components(
        (CheckResult, LoadResult, CapacityResult),
        schema_hook=lambda value_type: (
            {"description": "Any value."} if value_type is object else {}
        ),
    )

    def match_command(name: str) -> Schema:
        return {"properties": {"command": {"const": name}}}

    return {
        "type": "object",
        "required": ["format", "command"],
        "if": match_command("capacity"),
        "then": capacity,
        "else": {"if": match_command("load"), "then": load, "else": check},
        "$defs": definitions,
    }


def _build_scenario_schema(protocol: str) -> Schema:
    return msgspec.json.schema(make_file_type(load_protocol(protocol).stream_spec))


def _build_target_schema() -> Schema:
    tables = [
        (name, value_type, msgspec.UNSET)
        for name, value_type in get_protocol_option_types().items()
    ]
    return msgspec.json.schema(
        msgspec.defstruct("Target", tables, bases=(TargetFile,), kw_only=True)
    )


# Each is published as schemas/NAME.schema.json.
SCHEMAS: dict[str, tuple[str, Callable[[], Schema]]] = {
    "result": ("result.json of check, explore, replay, load and capacity", _build_result_schema),
    "selftest": ("result.json of selftest", partial(msgspec.json.schema, SelftestResult)),
    "comparison": ("comparison.json of compare", partial(msgspec.json.schema, Comparison)),
    **{
        f"scenario-{name}": (
            f"A scenario for the {name} protocol",
            partial(_build_scenario_schema, name),
        )
        for name in PROTOCOLS
    },
    "profile": ("A load profile", partial(msgspec.json.schema, Profile)),
    "target": ("A target file", _build_target_schema),
    "known-failures": ("A file of known failures", partial(msgspec.json.schema, KnownFailuresFile)),
}


def get_schema_file_name(name: str) -> str:
    return f"{name}.schema.json"


def encode_schema(name: str) -> bytes:
    title, build_schema = SCHEMAS[name]
    schema = {"$schema": DIALECT, "title": title, **build_schema()}
    return msgspec.json.format(msgspec.json.encode(schema)) + b"\n"
