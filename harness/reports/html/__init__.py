"""report.html: one file, with no scripts and no network requests."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from harness.core.evaluation import RuleResult
from harness.reports import formatting, tables
from harness.reports.html import charts
from harness.reports.html.timeline import build_timelines
from harness.results.common import EVALUATED_OUTCOMES, Result, format_count
from harness.results.comparison import Comparison
from harness.results.load import CapacityResult, LoadResult


def render_html_report(result: Result | Comparison, trace_root: Path) -> str:
    """Trace paths in `result` are relative to `trace_root`."""
    if isinstance(result, Comparison):
        return _render_template("compare", result, panels=charts.build_comparison_panels(result))
    rules = formatting.get_violated_rules(result)
    timelines = build_timelines(result.protocol, rules, trace_root)
    context: dict[str, object] = {"violated_rules": rules, "timelines": timelines}
    if not isinstance(result, LoadResult):
        return _render_template("check", result, **context)
    context["is_capacity"] = isinstance(result, CapacityResult)
    return _render_template("load", result, **context, panels=charts.build_load_panels(result))


def _render_template(name: str, result: Result | Comparison, **context: object) -> str:
    return get_environment().get_template(f"{name}.html").render(result=result, **context)


@cache
def get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_sanitise_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        formatting=formatting,
        tables=tables,
        format_count=format_count,
        EVALUATED_OUTCOMES=EVALUATED_OUTCOMES,
    )
    environment.filters.update(
        group_rules=_group_rules,
        format_pairs=formatting.format_pairs,
        asdict=msgspec.structs.asdict,
    )
    return environment


def _sanitise_value(value: Any) -> Any:
    """Jinja calls this on every interpolated value, before HTML escaping."""
    return value if isinstance(value, Markup) else formatting.truncate_text(str(value))


def _group_rules(rules: Iterable[RuleResult]) -> dict[str, list[RuleResult]]:
    groups: dict[str, list[RuleResult]] = {}
    for rule in rules:
        groups.setdefault(rule.group, []).append(rule)
    return groups
