"""Generates the mutants of the reference server with mutmut's operators and statement deletion."""

import difflib
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import libcst
from libcst.metadata import MetadataWrapper
from mutmut.mutation.file_mutation import Mutation, MutationVisitor
from mutmut.mutation.mutators import mutation_operators
from mutmut.mutation.pragma_handling import IgnoredCode

MUTATED_FILES = ("pipeline/*.py", "hedge.py")
# Logs and metrics are not visible to a client.
_TELEMETRY_PATTERN = re.compile(r"\s*(log|session_id|[A-Z_]+_(SECONDS|CALLS))\.")


@dataclass(frozen=True)
class Mutant:
    id: str  # depends on the changed lines and their function, and not on line numbers
    path: str  # relative to the package
    diff: str
    get_source: Callable[[], str]  # called on demand, because it rewrites the whole module


def generate_mutants(package_directory: Path) -> list[Mutant]:
    paths = sorted(path for pattern in MUTATED_FILES for path in package_directory.glob(pattern))
    return [
        mutant
        for path in paths
        for mutant in mutate_source(
            path.relative_to(package_directory).as_posix(), path.read_text()
        )
    ]


def mutate_source(path: str, source: str) -> Iterator[Mutant]:
    lines = source.splitlines()
    ignored_lines = {n for n, line in enumerate(lines, 1) if _TELEMETRY_PATTERN.match(line)}
    operators = [*mutation_operators, (libcst.Expr, _delete_call)]
    visitor = MutationVisitor(operators, IgnoredCode(ignored_lines, set(), set()))
    module = MetadataWrapper(libcst.parse_module(source)).visit(visitor)
    seen_changes, key_counts = set(), Counter[str]()
    for mutation in visitor.mutations:
        function = mutation.contained_by_top_level_function
        name = function.name.value if isinstance(function, libcst.FunctionDef) else "module"
        scope = function or module
        before = module.code_for_node(scope)
        after = module.code_for_node(
            scope.deep_replace(mutation.original_node, mutation.mutated_node)
        )
        if after == before or (scope, after) in seen_changes:
            continue
        seen_changes.add((scope, after))
        _, _, *changes = difflib.unified_diff(before.splitlines(), after.splitlines(), n=0)
        diff = "\n".join(f"{line[0]} {line[1:].strip()}" for line in changes if line[0] != "@")
        key_counts[key := name + diff] += 1
        digest = hashlib.sha256(f"{key}{key_counts[key]}".encode()).hexdigest()[:6]
        get_source = partial(_apply_mutation, module, mutation)
        yield Mutant(f"{Path(path).stem}.{name}.{digest}", path, diff, get_source)


def _apply_mutation(module: libcst.Module, mutation: Mutation) -> str:
    return module.deep_replace(mutation.original_node, mutation.mutated_node).code


def _delete_call(statement: libcst.Expr) -> Iterator[libcst.Pass]:
    if isinstance(statement.value, libcst.Call | libcst.Await):
        yield libcst.Pass()
