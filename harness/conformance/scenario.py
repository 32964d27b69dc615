"""Loads and validates scenario files. Each YAML document defines one scenario."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from harness.protocol.base import Protocol
from harness.protocol.steps import Name, StreamSpec
from harness.support.config_files import ConfigDocument, KeyPath, StrictStruct, read_yaml
from harness.support.errors import UsageError, format_suggestion
from hibiki_assets import SCENARIOS

Suite = Literal["quick", "full"]
SERVER_PROCESS = "server-process"  # the prerequisite that the harness started the server
# The set-up checks of a run, which are reported as scenarios.
SCHEMA_SCENARIO, CONTROL_SCENARIO = "schema-check", "control-stream"

REFUSAL_PROBE = "refusal-probe"  # the name prefix of the scenarios that the scheduler adds


class ScenarioHeader(StrictStruct):
    format: Literal[1] = 1
    name: Name | None = None  # defaults to the file name
    about: str = ""
    suite: Suite = "quick"  # "full" is for scenarios that take minutes
    exercises: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    alone: bool = False  # no other scenario may run concurrently
    full_if_simulated: bool = False  # against a simulated engine, only the full suite runs it


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    streams: tuple[StreamSpec, ...]
    path: Path
    suite: Suite = "quick"
    exercises: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    alone: bool = False
    full_if_simulated: bool = False
    source: Any = None  # of a generated scenario: its input in the protocol's `InputSpace`
    labels: tuple[str, ...] = ()  # further names by which --only and --skip select it

    def as_yaml(self) -> str:
        header = ScenarioHeader(
            name=self.name,
            about=self.about,
            suite=self.suite,
            exercises=self.exercises,
            needs=self.needs,
            alone=self.alone,
            full_if_simulated=self.full_if_simulated,
        )
        document = {**msgspec.to_builtins(header), "streams": msgspec.to_builtins(self.streams)}
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100)


@cache
def make_file_type(stream_spec: type[StreamSpec]) -> type[Any]:
    """Returns the type of one document in a scenario file."""
    streams = Annotated[tuple[stream_spec, ...], msgspec.Meta(min_length=1, max_length=64)]  # type: ignore[valid-type]
    fields = [("streams", streams)]
    return msgspec.defstruct("Scenario", fields, bases=(ScenarioHeader,), kw_only=True)


def load_scenarios(protocol: Protocol, extra_paths: Iterable[Path] = ()) -> list[Scenario]:
    """Returns the bundled scenarios, then those in each file or directory of `extra_paths`."""
    scenarios: dict[str, Scenario] = {}
    for path in (
        file
        for source in (SCENARIOS / protocol.name, *extra_paths)
        for file in _list_scenario_files(source)
    ):
        if not (documents := read_yaml(path)):
            raise UsageError(f"{path} contains no scenario.")
        for document in documents:
            scenario = _parse_scenario(document, protocol)
            # Traces are named after scenarios, on file systems that may ignore case.
            key = scenario.name.casefold()
            if key in scenarios or key in (SCHEMA_SCENARIO, CONTROL_SCENARIO):
                location = f" in {scenarios[key].path}" if key in scenarios else ""
                problem = f"the name '{scenario.name}' is already used{location}. Choose another."
                raise document.make_error(("name",), problem)
            scenarios[key] = scenario
    return list(scenarios.values())


def _list_scenario_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        path
        for path in path.rglob("*")
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    )
    if not files:
        raise UsageError(f"{path} contains no .yaml file.")
    return files


def _parse_scenario(document: ConfigDocument, protocol: Protocol) -> Scenario:
    file = document.convert(make_file_type(protocol.stream_spec))
    for key_path, problem in _find_validation_errors(file, document.path.parent, protocol):
        raise document.make_error(key_path, problem)
    implied_needs = (need for stream in file.streams for need in stream.get_implied_needs())
    needs = tuple(dict.fromkeys((*file.needs, *implied_needs)))
    return Scenario(
        name=file.name or "-".join(document.path.stem.split()),
        about=" ".join(file.about.split()),
        streams=file.streams,
        path=document.path,
        suite=file.suite,
        exercises=file.exercises,
        needs=needs,
        full_if_simulated=file.full_if_simulated,
        alone=file.alone or SERVER_PROCESS in needs or has_limit_copies(file.streams),
    )


def get_selector_names(scenarios: Iterable[Scenario]) -> set[str]:
    """The names by which --only and --skip can select from `scenarios`."""
    return {name for scenario in scenarios for name in (scenario.name, *scenario.labels)}


def has_limit_copies(streams: Iterable[StreamSpec]) -> bool:
    return any(stream.copies == "limit" for stream in streams)


def _find_validation_errors(
    file: Any, directory: Path, protocol: Protocol
) -> Iterator[tuple[KeyPath, str]]:
    choices_by_key = {
        "exercises": ("rule", [rule.id for rule in protocol.rules]),
        "needs": ("need", [*protocol.needs, SERVER_PROCESS]),
    }
    for key, (kind, valid_names) in choices_by_key.items():
        for index, name in enumerate(getattr(file, key)):
            if name not in valid_names:
                yield (
                    (key, index),
                    f"no {kind} is named '{name}'. {format_suggestion(name, valid_names)}",
                )
    earlier_names: list[str] = []
    for index, stream in enumerate(file.streams):
        if stream.name.casefold() in map(str.casefold, earlier_names):
            yield (
                ("streams", index),
                f"two streams are named '{stream.name}'. Give each its own name.",
            )
        if stream.after is not None and stream.after not in earlier_names:
            hint = format_suggestion(stream.after, earlier_names) if earlier_names else ""
            yield (
                ("streams", index, "after"),
                f"no earlier stream is named '{stream.after}'. {hint}",
            )
        if stream.connection and "drop" in getattr(stream, "steps", ()):
            yield (
                ("streams", index, "connection"),
                "a stream with a 'drop' step needs a connection of its own. Remove `connection`.",
            )
        earlier_names.append(stream.name)
        for key_path, problem in stream.find_validation_errors(directory):
            yield ("streams", index, *key_path), problem
