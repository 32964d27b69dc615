"""Selects the rules of a run: --only, --skip, --require and the user's --rules files."""

import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import get_args

from harness.core.rules import AnyRule, Level, collect_rules
from harness.protocol.base import Protocol
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.results.common import SkipCause
from harness.support.errors import UsageError, format_suggestion

_MODULE_PREFIX = "hibiki_added_rules_"


@dataclass(frozen=True)
class Selection:
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    require: Sequence[str] = ()

    def check_names(self, rules: Iterable[AnyRule], scenarios: Iterable[str] = ()) -> None:
        valid_names = {*scenarios, *get_rule_names(rules)}
        for option in ("only", "skip", "require"):
            for name in getattr(self, option):
                if name not in valid_names:
                    raise UsageError(
                        f"--{option} {name}: no rule, group or scenario has that name. "
                        f"{format_name_hint(name, valid_names)}"
                    )

    def find_skipped_rules(
        self, rules: Iterable[AnyRule], scenario_names: Iterable[str] = ()
    ) -> dict[str, SkipCause]:
        """If --only names one of `scenario_names`, it excludes no rule."""
        selects_rules = self.only and set(self.only).isdisjoint(scenario_names)
        skipped_rules = {}
        for rule in rules:
            if matches_rule(self.skip, rule):
                skipped_rules[rule.id] = SkipCause.SKIP
            elif selects_rules and not matches_rule(self.only, rule):
                skipped_rules[rule.id] = SkipCause.ONLY
        return skipped_rules


def matches_rule(names: Iterable[str], rule: AnyRule) -> bool:
    return any(name in (rule.id, rule.get_group()) for name in names)


def format_name_hint(name: str, valid_names: Iterable[str]) -> str:
    for protocol in PROTOCOLS:
        if name in get_rule_names(load_protocol(protocol).rules):
            return f"It belongs to --protocol {protocol}."
    return format_suggestion(name, valid_names)


def get_rule_names(rules: Iterable[AnyRule]) -> set[str]:
    return {name for rule in rules for name in (rule.id, rule.get_group())}


def read_rules(paths: Iterable[Path]) -> Iterator[AnyRule]:
    """Executes each Python file in `paths`, and yields the rules that it defines."""
    for index, path in enumerate(paths):
        module = ModuleType(f"{_MODULE_PREFIX}{index}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        try:
            SourceFileLoader(module.__name__, str(path)).exec_module(module)
        except Exception as error:
            raise UsageError(f"Cannot load {path}: {type(error).__name__}: {error}") from error
        if not (rules := collect_rules(module)):
            raise UsageError(f"{path} defines no rule: a subclass of Rule that has an id.")
        yield from rules


def add_rules(protocol: Protocol, rules: Iterable[AnyRule]) -> None:
    for rule in rules:
        name = rule.__name__
        if not re.fullmatch(r"[\w-]+\.[\w.-]+", getattr(rule, "id", "")):
            raise UsageError(f"{name}: give it an id of the form group.name.")
        if rule.id in (existing.id for existing in protocol.rules):
            raise UsageError(f"{name}: the id '{rule.id}' is already used. Choose another.")
        if getattr(rule, "level", None) not in get_args(Level):
            raise UsageError(f"{name}: give it a level: {', '.join(get_args(Level))}.")
        if not rule.get_statement():
            raise UsageError(f"{name}: state the rule in its docstring.")
        protocol.rules = (*protocol.rules, rule)


def was_raised_in_added_rule(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX) for frame in frames)


def get_added_rule_ids(protocol: Protocol) -> tuple[str, ...]:
    builtin_rules = load_protocol(protocol.name).rules
    return tuple(rule.id for rule in protocol.rules if rule not in builtin_rules)
