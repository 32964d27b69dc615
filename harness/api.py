"""The harness as a library: run commands, and evaluate streams with your own rules.

Each function takes its command's options as keywords, prints nothing, and keeps no file unless
`out` is given. Invalid arguments or files raise UsageError. A target that cannot be evaluated
raises nothing: its result has the verdict "none", with the reason in `problems`.
"""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from harness.commands.config import CapacityConfig, CheckConfig, CompareConfig, LoadConfig
from harness.commands.conformance import run_check
from harness.commands.frontend import Frontend, LibraryFrontend
from harness.commands.load import run_capacity_search, run_compare, run_load
from harness.commands.logs import redact_log_records
from harness.commands.options import build_config, get_options
from harness.core.evaluation import RuleResult, Violation
from harness.core.events import Closed
from harness.core.rules import AnyRule, Rule, on
from harness.results.common import CheckResult, ScenarioResult
from harness.results.comparison import Comparison
from harness.results.load import CapacityLevel, CapacityResult, LoadResult, SloResult
from harness.results.output_directory import invalidate_results, lock_scope
from harness.support.errors import UsageError
from harness.support.redaction import enter_redaction_scope, redact_struct, redact_untrusted
from harness.translate.alignment import Arrival
from harness.translate.messages import Partial, Sentence
from harness.translate.rules.base import TranslateRule
from harness.translate.state import Controlled, LiveChange

__all__ = [
    "Arrival",
    "CapacityLevel",
    "CapacityResult",
    "CheckResult",
    "Closed",
    "Comparison",
    "Controlled",
    "LiveChange",
    "LoadResult",
    "Partial",
    "Rule",
    "RuleResult",
    "ScenarioResult",
    "Sentence",
    "SloResult",
    "TranslateRule",
    "UsageError",
    "Violation",
    "capacity",
    "check",
    "compare",
    "load",
    "on",
]

File = str | os.PathLike[str]


def _list_keywords[F: Callable[..., object]](config_type: type) -> Callable[[F], F]:
    """Expand `**options` to the fields of `config_type` for `help` and `inspect.signature`."""

    def set_signature(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for field in fields(config_type)
            if field.name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return set_signature


@_list_keywords(CheckConfig)
def check(
    target: File, *, rules: Iterable[AnyRule | File] | File = (), **options: Any
) -> CheckResult:
    """Run the conformance suite. `rules` holds rule classes, or paths of files that define them."""
    items = [rules] if isinstance(rules, str | os.PathLike) else list(rules)
    classes = [item for item in items if isinstance(item, type)]
    paths = [item for item in items if not isinstance(item, type)]
    run = partial(run_check, rule_classes=classes)
    return _run_command("check", CheckConfig, run, {"target": target, "rules": paths, **options})


@_list_keywords(LoadConfig)
def load(target: File, **options: Any) -> LoadResult:
    """Run a load profile. `rules` holds paths, because each worker process imports the rules."""
    return _run_command("load", LoadConfig, run_load, {"target": target, **options})


@_list_keywords(CapacityConfig)
def capacity(target: File, **options: Any) -> CapacityResult:
    """Find the highest number of concurrent streams that meets the SLOs."""
    values = {"target": target, **options}
    return _run_command("capacity", CapacityConfig, run_capacity_search, values)


@_list_keywords(CompareConfig)
def compare(*paths: File, **options: Any) -> Comparison:
    """Compare saved results. The first of `paths` is the baseline; `min_effect` is such as "5%"."""
    if not paths:
        raise UsageError("compare() needs the paths of the results to compare.")
    return _run_command("compare", CompareConfig, run_compare, {"paths": paths, **options})


def _run_command[Config, Result: msgspec.Struct](
    command: str,
    config_type: type[Config],
    run: Callable[[Config, Frontend], Result],
    values: Mapping[str, Any],
) -> Result:
    for keyword in values.keys() - get_options(config_type):
        raise TypeError(f"{command}() got an unexpected keyword argument '{keyword}'")
    redact_log_records()
    out = values.get("out")
    with (
        tempfile.TemporaryDirectory(prefix="hibiki-") as scratch_directory,
        enter_redaction_scope(),
        lock_scope(),
    ):
        try:
            if out is not None:  # even if another argument is invalid
                invalidate_results(Path(out), command)
            config = build_config(
                config_type, {**values, "out": scratch_directory if out is None else out}
            )
            return redact_struct(run(config, LibraryFrontend(writes_reports=out is not None)))
        except UsageError as error:
            raise UsageError(redact_untrusted(str(error))) from None
