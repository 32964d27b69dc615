"""The rules, scenarios and schemas commands."""

import argparse
import inspect
from pathlib import Path

from harness.commands.config import PROTOCOL_OPTION, SCENARIOS_OPTION
from harness.protocol.registry import DEFAULT_PROTOCOL, load_protocol
from harness.support.atomic_files import is_absent_or_empty, read_signature, write_atomically
from harness.support.errors import UsageError, convert_write_errors, format_suggestion
from harness.support.redaction import escape_control_characters


def _add_protocol_option(parser: argparse.ArgumentParser) -> None:
    settings = PROTOCOL_OPTION.get_argparse_settings()
    parser.add_argument(
        "--protocol", choices=PROTOCOL_OPTION.choices, default=DEFAULT_PROTOCOL, **settings
    )


def add_rules_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="a rule or a group to explain")
    _add_protocol_option(parser)
    parser.add_argument(
        "--ledger",
        action="store_true",
        help="print the requirements traceability matrix, in Markdown",
    )


def run_rules(arguments: argparse.Namespace) -> None:
    from harness.commands.reference_files import render_traceability_page
    from harness.conformance.scenario import load_scenarios
    from harness.protocol.rule_selection import format_name_hint, get_rule_names, matches_rule

    if arguments.ledger:
        print(render_traceability_page(), end="")
        return
    protocol = load_protocol(arguments.protocol)
    if not arguments.names:
        width = max(len(rule.id) for rule in protocol.rules)
        for rule in protocol.rules:
            print(f"{rule.id:{width}}  {rule.level:6}  {rule.get_statement()}")
        return
    valid_names = get_rule_names(protocol.rules)
    for name in set(arguments.names) - valid_names:
        raise UsageError(
            f"No rule or group is named '{name}'. {format_name_hint(name, valid_names)}"
        )
    scenarios = load_scenarios(protocol)
    for rule in protocol.rules:
        if matches_rule(arguments.names, rule):
            print(f"{rule.id} ({rule.level})\n\n{inspect.cleandoc(rule.__doc__ or '')}\n")
            if rule.optional:
                print(f"Not applicable when: {rule.optional}.")
            scenario_names = [
                scenario.name for scenario in scenarios if rule.id in scenario.exercises
            ]
            print(
                f"Scenarios: {', '.join(scenario_names) or 'none; it is evaluated during set-up'}\n"
            )


def add_scenarios_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="a scenario to print as YAML")
    _add_protocol_option(parser)
    parser.add_argument(
        "--scenarios", type=Path, default=[], **SCENARIOS_OPTION.get_argparse_settings()
    )


def run_scenarios(arguments: argparse.Namespace) -> None:
    from harness.conformance.cases import load_suite

    scenario_list = load_suite(load_protocol(arguments.protocol), arguments.scenarios)
    scenarios = {scenario.name: scenario for scenario in scenario_list}
    for name in arguments.names:
        if name not in scenarios:
            raise UsageError(f"No scenario is named '{name}'. {format_suggestion(name, scenarios)}")
    if arguments.names:
        text = "---\n".join(scenarios[name].as_yaml() for name in arguments.names)
        print(escape_control_characters(text), end="")
        return
    scenario_list = [s for s in scenario_list if s.source is None or s.suite == "quick"]
    width = max(map(len, scenarios))
    for scenario in scenario_list:
        line = f"{scenario.name:{width}}  {scenario.suite:5}  {scenario.about}"
        print(escape_control_characters(line))


def add_schemas_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a schema to print")
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="write every schema to this directory"
    )


def run_schemas(arguments: argparse.Namespace) -> None:
    from harness.commands.reference_files import SCHEMAS, encode_schema, get_schema_file_name

    if (name := arguments.name) is not None:
        if arguments.out:
            raise UsageError("Give a NAME to print one schema, or --out to write them all.")
        if name not in SCHEMAS:
            raise UsageError(f"No schema is named '{name}'. {format_suggestion(name, SCHEMAS)}")
        print(encode_schema(name).decode(), end="")
    elif directory := arguments.out:
        with convert_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            paths = {name: directory / get_schema_file_name(name) for name in SCHEMAS}
            for name, path in paths.items():
                signature = f'"title": "{SCHEMAS[name][0]}"'.encode()
                if not is_absent_or_empty(path) and signature not in read_signature(path):
                    raise UsageError(
                        f"{path} was not written by `schemas`. Move it, or change --out."
                    )
            for name, path in paths.items():
                write_atomically(path, encode_schema(name))
    else:
        width = max(map(len, SCHEMAS))
        for name, (title, _) in SCHEMAS.items():
            print(f"{name:{width}}  {title}")
