"""JUnit XML: a test case for the verdict, and for each rule, scenario and SLO."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.core.evaluation import Outcome
from harness.reports import formatting
from harness.results.common import CheckResult, Result
from harness.results.load import LoadResult
from harness.support.redaction import escape_control_characters

_TAGS: dict[Outcome, str] = {"pass": "", "fail": "failure", "warn": "system-out"}
_VERDICT_TAGS = {"pass": "system-out", "fail": "failure", "none": "error"}
_COUNTED_PATHS = {
    "tests": "testcase",
    "failures": "*/failure",
    "errors": "*/error",
    "skipped": "*/skipped",
}


def render_junit_xml(result: Result) -> bytes:
    suite = Element("testsuite", name=f"hibiki-harness {result.command}", time=str(result.seconds))
    suite.set("timestamp", result.started_at)
    properties = SubElement(suite, "properties")
    for label, value in formatting.get_test_conditions(result).items():
        SubElement(properties, "property", name=label.lower(), value=value)

    # The verdict is a separate test case, so that CI does not show a run with no verdict as passed.
    tag = _VERDICT_TAGS[result.verdict]
    details = [result.summary, *result.problems, *result.notes]
    details += [formatting.SIMULATED_NOTICE] * result.target.simulated
    _add_test_case(suite, "run", "verdict", tag, result.summary, "\n".join(details))
    violated_rules = formatting.get_violated_rules(result)
    for rule in {rule.id: rule for rule in (*violated_rules, *result.rules)}.values():
        explanation = f"{formatting.format_cause(rule, violated_rules)} {rule.statement}".strip()
        message = f"{rule.outcome}: {rule.reason or explanation}"
        text = f"{message}\n\n{formatting.format_failure(rule)}".strip()
        _add_test_case(
            suite, f"rules.{rule.group}", rule.id, _TAGS.get(rule.outcome, "skipped"), message, text
        )
    for scenario in result.scenarios if isinstance(result, CheckResult) else ():
        message = f"{scenario.outcome}: {scenario.reason}"
        tag = _TAGS.get(scenario.outcome, "skipped")
        _add_test_case(suite, "scenarios", scenario.name, tag, message, message, scenario.seconds)
    for slo in result.slos if isinstance(result, LoadResult) else ():
        observed = formatting.format_slo_observation(slo)
        remarks = "; ".join(filter(None, (observed and f"observed {observed}", slo.reason)))
        message = f"{formatting.format_slo_expression(slo)}: {remarks}"
        _add_test_case(suite, "slos", slo.slo, _VERDICT_TAGS[slo.outcome], message, message)

    for attribute, path in _COUNTED_PATHS.items():
        suite.set(attribute, str(len(suite.findall(path))))
    suites = Element("testsuites")
    suites.append(suite)
    for node in suites.iter():
        node.attrib = {
            name: escape_control_characters(value) for name, value in node.attrib.items()
        }
        node.text = node.text and escape_control_characters(node.text)
    indent(suites)
    xml: bytes = tostring(suites, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _add_test_case(
    suite: Element,
    class_name: str,
    name: str,
    tag: str,
    message: str,
    text: str,
    seconds: float = 0,
) -> None:
    case = SubElement(suite, "testcase", classname=class_name, name=name, time=str(seconds))
    if tag:
        attributes = {} if tag == "system-out" else {"message": message}
        SubElement(case, tag, attributes).text = text
