"""Turns the cases of a protocol's covering arrays into scenarios, and reports their coverage."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.conformance.scenario import Scenario, Suite, load_scenarios
from harness.protocol.base import Protocol
from harness.protocol.input_model import Case, InputModel, InputSpace
from harness.protocol.steps import StreamSpec
from harness.results.common import format_count
from harness.support.errors import UsageError
from hibiki_assets import SCENARIOS

GENERATED_LABEL = "generated"  # selects every case
# Each is a file beside the bundled scenarios, with one case on each line.
ARRAY_NAMES: dict[Suite, str] = {"quick": "pairwise", "full": "three-way"}
STRENGTHS: dict[Suite, int] = {"quick": 2, "full": 3}


def load_suite(protocol: Protocol, extra_paths: Iterable[Path] = ()) -> list[Scenario]:
    """Returns the scenarios of `load_scenarios`, and then the cases of both covering arrays."""
    scenarios = load_scenarios(protocol, extra_paths)
    if (model := protocol.get_input_model()) is None:
        return scenarios
    cases = []
    for suite, array_name in ARRAY_NAMES.items():
        path = SCENARIOS / protocol.name / f"{array_name}.txt"
        lines = path.read_text().splitlines()
        for number, line in enumerate(lines, 1):
            case = tuple(line.split())
            name = f"{array_name}-{number:0{len(str(len(lines)))}}"
            scenario = build_scenario(model, case, name, path)
            labels = (GENERATED_LABEL, *case)
            # A target that admits only two streams cannot run copies. It still gets a verdict.
            has_copies = any(stream.copies != 1 for stream in scenario.streams)
            exercises = () if has_copies else model.exercised_rules
            cases.append(replace(scenario, suite=suite, labels=labels, exercises=exercises))
    case_names = {case.name for case in cases}
    for scenario in scenarios:
        if scenario.name.casefold() in case_names:
            raise UsageError(
                f"{scenario.path}: the name '{scenario.name}' is already used. Choose another."
            )
    return scenarios + cases


def build_scenario(space: InputSpace[Any], source: Any, name: str, path: Path) -> Scenario:
    streams = space.build_streams(source)
    conditions = "; ".join(space.list_conditions(source).values())
    about = f"A stream with {conditions}." if conditions else ""
    return Scenario(name, about, streams, path, needs=_collect_needs(streams), source=source)


def _collect_needs(streams: Iterable[StreamSpec]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(need for stream in streams for need in stream.get_implied_needs()))


def find_unsupported_values(
    model: InputModel, find_missing_prerequisite: Callable[[str], str | None]
) -> dict[str, str]:
    """Returns the remedy for each value that the target cannot take."""
    return {
        name: remedy
        for name in model.values
        for need in _collect_needs(model.build_streams((name,)))
        if (remedy := find_missing_prerequisite(need))
    }


def remove_values(model: InputModel, scenario: Scenario, names: Container[str]) -> Scenario:
    """The case runs with the default in their place, so that its other values stay covered."""
    case = tuple(name for name in scenario.source if name not in names)
    if case == scenario.source:
        return scenario
    reduced = build_scenario(model, case, scenario.name, scenario.path)
    return replace(
        scenario, about=reduced.about, streams=reduced.streams, needs=reduced.needs, source=case
    )


def format_coverage(
    model: InputModel,
    suite: Suite,
    planned_cases: Sequence[Case],
    finished_cases: Sequence[Case],
    unsupported_values: dict[str, str],
) -> str:
    """`planned_cases` cover every valid combination of classes at the strength of `suite`."""
    expected = model.collect_combinations(planned_cases, STRENGTHS[suite])
    covered = expected & model.collect_combinations(finished_cases, STRENGTHS[suite])
    value_count = len({name for case in finished_cases for name in case})
    percentage = len(covered) * 1000 // len(expected) / 10  # rounded down
    note = (
        f"Input coverage: {format_count(len(finished_cases), 'generated case')} ran, "
        f"with {len(covered):,} of "
        f"{len(expected):,} {ARRAY_NAMES[suite]} combinations ({percentage:g}%) of "
        f"{len(model.dimensions)} dimensions, and {value_count} of {len(model.values)} values."
    )
    names_by_remedy: dict[str, list[str]] = {}
    for name, remedy in unsupported_values.items():
        names_by_remedy.setdefault(remedy, []).append(name)
    return note + "".join(
        f" For {', '.join(names)}: {remedy}." for remedy, names in names_by_remedy.items()
    )
