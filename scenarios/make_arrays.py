"""Regenerates the covering arrays of the TranslateStream input model. It takes some minutes.

Usage: python scenarios/make_arrays.py [pairwise] [three-way]

The arrays are stored, so that a case keeps its name and `check` starts without a search.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from covertable.main import Controller

from harness.protocol.input_model import DEFAULT_CLASS, Case
from harness.translate.input_model import INPUT_MODEL

Row = dict[str, str]  # a class for each dimension
STRENGTHS = {"pairwise": 2, "three-way": 3}
MAX_DURATION_S = {"pairwise": 17.5, "three-way": 30}  # of a case, if its classes allow
ANNEALING_MS = 15_000
LONG_DIMENSION, LONG_CLASS = "utterances", "long"


def make_rows(factors: dict[str, list[str]], strength: int) -> list[Row]:
    constraints = [
        {
            "operator": "or",
            "conditions": [
                {"operator": "eq", "left": constraint.dimension, "value": DEFAULT_CLASS},
                *(
                    {"operator": "in", "left": dimension, "values": list(classes)}
                    for dimension, classes in constraint.any_of.items()
                ),
            ],
        }
        for constraint in INPUT_MODEL.constraints
    ]
    controller = Controller(factors, strength=strength, constraints=constraints)
    rows: list[Row] = controller.make()
    return controller.optimize(rows, {"budget_ms": ANNEALING_MS}) if strength == 2 else rows


def make_class_array(strength: int) -> list[Row]:
    """The long streams have a separate array of lower strength, which minimises their number."""
    factors = {name: [DEFAULT_CLASS, *classes] for name, classes in INPUT_MODEL.dimensions.items()}
    short_classes = [name for name in factors.pop(LONG_DIMENSION) if name != LONG_CLASS]
    long_rows = [row | {LONG_DIMENSION: LONG_CLASS} for row in make_rows(factors, strength - 1)]
    return long_rows + make_rows(factors | {LONG_DIMENSION: short_classes}, strength)


def choose_values(rows: list[Row], max_duration_s: float) -> Iterator[Case]:
    """Prefers a value that keeps the case short, then one that is new or meets new classes."""
    counts: Counter[Any] = Counter()  # of values, and of pairs of a value and a class
    # The rows with most default classes come first: they have room for the longest values.
    for row in sorted(rows, key=lambda row: -list(row.values()).count(DEFAULT_CLASS)):
        choices = [
            [value.name for value in classes[row[dimension]]]
            for dimension, classes in INPUT_MODEL.dimensions.items()
            if row[dimension] != DEFAULT_CLASS
        ]

        def get_cost(case: Case, row: Row = row) -> tuple[float, int]:
            excess_s = max(INPUT_MODEL.get_duration_s(case) - max_duration_s, 0)
            repeat_count = sum(counts[pair] for pair in product(case, row.items()))
            return excess_s, repeat_count + sum(counts[name] ** 2 for name in case)

        case = tuple(names[0] for names in choices)
        for index, names in 2 * list(enumerate(choices)):
            case = min(((*case[:index], name, *case[index + 1 :]) for name in names), key=get_cost)
        counts.update([*case, *product(case, row.items())])
        yield case


if __name__ == "__main__":
    for array_name in sys.argv[1:] or STRENGTHS:
        cases = choose_values(make_class_array(STRENGTHS[array_name]), MAX_DURATION_S[array_name])
        path = Path(__file__).with_name("translate") / f"{array_name}.txt"
        path.write_text("".join(f"{' '.join(case)}\n" for case in cases))
