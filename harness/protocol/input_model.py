"""A model of a protocol's legal input: dimensions, their classes, and each class's values.

Covering arrays combine classes. The values of a class are its boundaries, which the cases of that
class use in turn.
"""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.protocol.steps import StreamSpec

# The names of the values that differ from the default, in the order of their dimensions.
Case = tuple[str, ...]
DEFAULT_CLASS = "default"  # every dimension has it, and it has no value
DEFAULT_PROBABILITY = 0.3  # with which a sample keeps the default, before it chooses any class


class InputSpace[Input](ABC):
    """The inputs that `explore` generates and shrinks."""

    # The ids of rules that a few inputs always exercise. A pass requires evidence for each.
    essential: tuple[str, ...]

    @abstractmethod
    def generate_inputs(self, seed: int) -> Iterator[Input]:
        """Yield an infinite sequence that depends only on `seed`."""

    @abstractmethod
    def parse_input(self, builtins: Any) -> Input | None:
        """The inverse of `msgspec.to_builtins`. Returns None if the input is not valid."""

    @abstractmethod
    def build_streams(self, source: Input) -> tuple[StreamSpec, ...]: ...

    @abstractmethod
    def get_duration_s(self, source: Input) -> float:
        """The send time, excluding waits."""

    def list_conditions(self, source: Input) -> Mapping[str, str]:
        """The descriptions, by name, of what distinguishes `source` from an ordinary stream."""
        return {}

    def guess_causes(self, source: Input, failing_sources: Sequence[Input]) -> Iterator[Input]:
        """Yield parts of `source` that may fail alone, given all the inputs that failed."""
        return iter(())


@dataclass(frozen=True)
class Value:
    name: str  # unique in the model
    description: str  # a noun phrase
    settings: Mapping[str, Any]  # for the model's `build_streams`


@dataclass(frozen=True)
class Constraint:
    """A class of `dimension` other than the default requires one of the classes in `any_of`."""

    dimension: str
    any_of: Mapping[str, Sequence[str]]  # classes by dimension

    def is_satisfied(self, classes: Mapping[str, str]) -> bool:
        return classes[self.dimension] == DEFAULT_CLASS or any(
            classes[dimension] in names for dimension, names in self.any_of.items()
        )


class InputModel(InputSpace[Case]):
    exercised_rules: tuple[str, ...]  # the ids of rules that every case exercises

    def __init__(
        self,
        dimensions: Mapping[str, Mapping[str, Sequence[Value]]],
        constraints: Sequence[Constraint],
    ) -> None:
        """`dimensions` has the values of each class other than DEFAULT_CLASS."""
        self.dimensions = dimensions
        self.constraints = constraints
        self.values: dict[str, Value] = {}
        self._class_by_value: dict[str, tuple[str, str]] = {}
        for dimension, classes in dimensions.items():
            for class_name, values in classes.items():
                for value in values:
                    assert value.name not in self.values, value.name
                    self.values[value.name] = value
                    self._class_by_value[value.name] = dimension, class_name

    def get_classes(self, case: Case) -> dict[str, str]:
        """The class of `case` in each dimension."""
        defaults = dict.fromkeys(self.dimensions, DEFAULT_CLASS)
        return defaults | dict(self._class_by_value[name] for name in case)

    def is_valid(self, case: Case) -> bool:
        classes = self.get_classes(case)
        return all(constraint.is_satisfied(classes) for constraint in self.constraints)

    def collect_combinations(self, cases: Iterable[Case], strength: int) -> set[tuple[Any, ...]]:
        """The sets of `strength` classes that `cases` cover."""
        return {
            combination
            for case in cases
            for combination in itertools.combinations(self.get_classes(case).items(), strength)
        }

    def generate_inputs(self, seed: int) -> Iterator[Case]:
        generator = random.Random(seed)
        while True:
            case = tuple(
                generator.choice(values).name
                for classes in self.dimensions.values()
                if generator.random() >= DEFAULT_PROBABILITY
                and (values := generator.choice([(), *classes.values()]))
            )
            if self.is_valid(case):
                yield case

    def parse_input(self, builtins: Any) -> Case | None:
        return case if self.is_valid(case := tuple(builtins)) else None

    def guess_causes(self, source: Case, failing_sources: Sequence[Case]) -> Iterator[Case]:
        """Each single value, and the values whose class every failing case has."""
        common_classes = set(self.get_classes(source).items()).intersection(
            *(self.get_classes(case).items() for case in failing_sources)
        )
        common = tuple(name for name in source if self._class_by_value[name] in common_classes)
        return filter(self.is_valid, dict.fromkeys([common, *((name,) for name in source)]))

    def list_conditions(self, source: Case) -> Mapping[str, str]:
        return {name: self.values[name].description for name in source}
