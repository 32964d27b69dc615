"""Collects one test per scenario and one for the verdict. Loaded only with --hibiki-target."""

import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from harness.commands.config import CheckConfig
from harness.commands.options import build_config
from harness.conformance.cases import load_suite
from harness.conformance.scenario import Scenario
from harness.core.evaluation import RuleResult
from harness.protocol.registry import load_protocol
from harness.protocol.rule_selection import add_rules, read_rules
from harness.pytest_plugin import FLAG_PREFIX
from harness.pytest_plugin.check_process import CheckProcess
from harness.reports.formatting import format_failure, format_target
from harness.results.common import CheckResult
from harness.results.output_directory import invalidate_results, lock_scope
from harness.support.errors import HarnessError
from harness.support.redaction import escape_control_characters, redact
from harness.targets.config import find_target

DIRECTORY_KEY = "hibiki_directory"  # in xdist's `workerinput`


class _CheckItem(pytest.Item):
    duration_s = 0.0  # of its scenario within the shared run

    def __init__(self, *, process: CheckProcess, **node: Any) -> None:
        super().__init__(**node)
        self._process = process
        self.add_marker("hibiki")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _get_result(self) -> CheckResult:
        outcome = self._process.outcome
        return outcome.result or _fail_test(outcome.error)


class ScenarioTest(_CheckItem):
    def __init__(self, *, scenario: Scenario, **node: Any) -> None:
        super().__init__(**node)
        self.extra_keyword_matches.update(scenario.exercises)
        for marker in get_markers(scenario):
            self.add_marker(marker)

    def runtest(self) -> None:
        result = self._get_result()
        scenario = next(item for item in result.scenarios if item.name == self.name)
        self.duration_s = scenario.seconds
        reason = escape_control_characters(scenario.reason)
        violated_rules = [
            self._filter_violations(rule)
            for rule in result.rules
            if rule.id in scenario.violated_rules
        ]
        if scenario.outcome == "fail":
            _fail_test(f"violated {scenario.reason}", *_describe_failures(violated_rules))
        elif scenario.outcome == "warn":
            text = escape_control_characters("\n\n".join(_describe_failures(violated_rules)))
            self.add_report_section("call", "warnings", text)
        elif scenario.outcome == "known-failure":
            reasons = (
                f"{rule.id}: {rule.reason}" if rule.reason else rule.id for rule in violated_rules
            )
            pytest.xfail(escape_control_characters("; ".join(reasons)))
        elif scenario.outcome == "not-exercised" and result.problems:
            _fail_test(f"not exercised: {scenario.reason or result.problems[0]}")
        elif scenario.outcome != "pass":
            pytest.skip(f"{scenario.outcome}: {reason}")

    def _filter_violations(self, rule: RuleResult) -> RuleResult:
        violations = [violation for violation in rule.violations if violation.scenario == self.name]
        return msgspec.structs.replace(rule, violations=violations, violation_count=len(violations))


class VerdictTest(_CheckItem):
    """Covers the schema, the control stream, and rules that are evaluated over all streams."""

    def runtest(self) -> None:
        result = self._get_result()
        if result.verdict != "pass":
            violated_rules = (rule for rule in result.rules if rule.outcome == "fail")
            _fail_test(result.summary, *result.problems, *_describe_failures(violated_rules))


class ScenarioCollector(pytest.Collector):
    def __init__(
        self, *, scenarios: Sequence[Scenario], process: CheckProcess, **node: Any
    ) -> None:
        super().__init__(**node)
        self._scenarios = scenarios
        self._process = process

    def collect(self) -> Iterator[ScenarioTest]:
        for scenario in self._scenarios:
            yield ScenarioTest.from_parent(
                self, name=scenario.name, scenario=scenario, process=self._process
            )


def get_markers(scenario: Scenario) -> list[str]:
    groups = {rule.partition(".")[0].replace("-", "_") for rule in scenario.exercises}
    properties = ["alone"] * scenario.alone + ["full"] * (scenario.suite == "full")
    properties += ["generated"] * (scenario.source is not None)
    return [f"hibiki_{name}" for name in (*sorted(groups), *properties)]


def _describe_failures(rules: Iterable[RuleResult]) -> Iterator[str]:
    for rule in rules:
        yield f"{rule.id} ({rule.level}): {rule.statement}\n{format_failure(rule)}".strip()


def _fail_test(*paragraphs: str) -> NoReturn:
    pytest.fail(escape_control_characters("\n\n".join(paragraphs)), pytrace=False)


class SuitePlugin:
    def __init__(self, config: pytest.Config, values: Mapping[str, Any]) -> None:
        """`values` holds the unparsed --hibiki-* options by `CheckConfig` field name."""
        inherited_directory = getattr(config, "workerinput", {}).get(DIRECTORY_KEY)
        self._is_worker = inherited_directory is not None
        cwd = config.invocation_params.dir
        try:
            if "out" in values and not self._is_worker and not config.getoption("collectonly"):
                with lock_scope():  # the check process takes the lock for its run
                    invalidate_results(cwd / values["out"], "check")
            check_config = build_config(CheckConfig, values, FLAG_PREFIX)
            find_target(check_config.target)
            self._scenarios = _select_scenarios(check_config)
        except HarnessError as error:
            message = escape_control_characters(redact(str(error)))
            raise pytest.UsageError(f"hibiki: {message}") from error
        config.addinivalue_line("markers", "hibiki: a conformance scenario, or their verdict")
        for marker in sorted(
            {marker for scenario in self._scenarios for marker in get_markers(scenario)}
        ):
            config.addinivalue_line(
                "markers", f"{marker}: conformance scenarios with this property"
            )
        self._is_selection_empty = False
        self._directory = Path(inherited_directory or tempfile.mkdtemp(prefix="hibiki-"))
        self._process = CheckProcess(check_config, self._directory, cwd)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[DIRECTORY_KEY] = str(self._directory)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        self._collector = ScenarioCollector.from_parent(
            session,
            name="hibiki",
            nodeid="hibiki",
            scenarios=self._scenarios,
            process=self._process,
        )
        items.extend(session.genitems(self._collector))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """The verdict test is added after deselection, so that -k and -m cannot remove it."""
        selected_names = [item.name for item in session.items if isinstance(item, ScenarioTest)]
        if not selected_names:
            self._is_selection_empty = True
            return
        if len(selected_names) < len(self._scenarios):
            self._process.select_scenarios(selected_names)
        # A scenario name cannot contain a space, so this name is unique.
        session.items.append(
            VerdictTest.from_parent(self._collector, name="whole run", process=self._process)
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, ScenarioTest | VerdictTest) and report.when == "call":
            report.duration = item.duration_s
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._is_selection_empty:
            terminalreporter.line("hibiki-harness: no scenario was selected; nothing was checked.")
        outcome = self._process.read_outcome()
        if outcome is None or (result := outcome.result) is None:
            return
        lines = [f"target   {format_target(result)}"]
        lines += [
            f"warning  {rule.id}: {rule.statement}"
            for rule in result.rules
            if rule.outcome == "warn"
        ]
        lines += [f"note     {note}" for note in result.notes]
        if self._should_keep_directory() or not self._is_output_temporary():
            lines.append(f"reports  {self._process.output_directory}")
        terminalreporter.section("hibiki-harness")
        for line in (*lines, *result.problems, result.summary):
            terminalreporter.line(escape_control_characters(line))

    def pytest_unconfigure(self) -> None:
        if not (self._is_worker or self._should_keep_directory()):
            shutil.rmtree(self._directory, ignore_errors=True)

    def _is_output_temporary(self) -> bool:
        return self._process.output_directory.parent == self._directory

    def _should_keep_directory(self) -> bool:
        """Temporary reports are kept only after a warning or a verdict other than pass."""
        outcome = self._process.read_outcome()
        result = outcome.result if outcome else None
        if result is None or not self._is_output_temporary():
            return False
        return result.verdict != "pass" or any(rule.outcome == "warn" for rule in result.rules)


def _select_scenarios(config: CheckConfig) -> list[Scenario]:
    """Omits a full-suite scenario from a quick run: --only would otherwise make `check` run it."""
    protocol = load_protocol(config.protocol)
    add_rules(protocol, read_rules(config.rules))
    return [
        scenario
        for scenario in load_suite(protocol, config.scenarios)
        if scenario.suite in ("quick", config.suite) or scenario.name in config.require
    ]
