"""Evaluates the rules on each stream, and aggregates the streams into one outcome per rule."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Literal

import msgspec

from harness.core.events import SchedulerDelay
from harness.core.rules import SPEECH_GROUP, AnyRule, Level, Observer, Rule, StreamViolation
from harness.core.state import StreamState, Subscriptions

Outcome = Literal[
    "pass", "fail", "warn", "known-failure", "skipped", "not-applicable", "not-exercised"
]

MIN_COMPENSATED_DELAY_S = 0.1

MAX_EXAMPLES = 10
NOT_OPTED_IN = "specific to the reference server; set `ours = true` in a target file to evaluate it"


class Violation(msgspec.Struct, kw_only=True):
    expected: str
    observed: str
    # The remaining fields are empty for an aggregate violation.
    scenario: str = ""
    stream: str = ""
    session_id: str = ""
    at_s: float | None = None  # since the stream opened
    events: list[str] = []  # the surrounding events, each with its time
    trace: str = ""  # relative to the output directory
    rerun: str = ""


class RuleResult(msgspec.Struct, kw_only=True):
    id: str
    group: str
    level: Level
    outcome: Outcome
    statement: str
    evidence: int = 0  # the number of checks that could have failed
    violation_count: int = 0
    violations: list[Violation] = []  # examples
    reason: str = ""  # why it was not evaluated and how to enable it, or the known failure's reason
    caused_by: str = ""  # the id of the rule whose violation explains this outcome


class Symptom(msgspec.Struct, frozen=True):
    """One kind of violation of one rule on a stream."""

    rule: str
    name: str  # empty if no other rule reports it
    feature: str  # the rule's `feature_name`, unless the stream also had the symptom without it


class SymptomSet(msgspec.Struct):
    """Symptoms that occurred together, and on how many streams."""

    symptoms: list[Symptom]
    stream_count: int


class StreamEvaluation(msgspec.Struct):
    """The rules' counters and violations for one stream, keyed by rule id."""

    evidence: dict[str, int] = {}
    violations: dict[str, int] = {}
    counts: dict[str, dict[str, float]] = {}
    examples: list[StreamViolation] = []
    invalidated_rules: list[str] = []  # those whose `max_scheduler_delay_s` was exceeded
    symptoms: list[Symptom] = []  # of the whole stream, so only its last evaluation has them


class RuleEvaluator:
    def __init__(
        self, state: StreamState, rules: Iterable[AnyRule], observers: Iterable[Observer[Any]] = ()
    ) -> None:
        self._state = state
        self._rules = [
            rule(state)
            for rule in rules
            if state.settings.speech or rule.get_group() != SPEECH_GROUP
        ]
        self._max_delay_s = 0.0
        state.subscribe(SchedulerDelay, self._on_scheduler_delay)
        state.observers = (*self._rules, *observers)
        observer_types = tuple(map(type, state.observers))
        state.subscriptions, state.all_subscriptions = _get_subscriptions(observer_types)

    def take_evaluation(self) -> StreamEvaluation:
        """Returns and resets what the rules have recorded since the last call."""
        evaluation = StreamEvaluation()
        for rule in self._rules:
            if not (rule.evidence or rule.counts or rule.examples):
                continue
            if self._is_invalidated(rule):
                evaluation.invalidated_rules.append(rule.id)
            else:
                evaluation.examples += rule.examples
                if rule.evidence:
                    evaluation.evidence[rule.id] = rule.evidence
                if rule.violations:
                    evaluation.violations[rule.id] = rule.violations
                if rule.counts:
                    evaluation.counts[rule.id] = rule.counts
            rule.reset()
        return evaluation

    def finish(self) -> StreamEvaluation:
        """Like `take_evaluation`, and breaks the reference cycles with the stream state."""
        self._state.clear_subscriptions()
        evaluation = self.take_evaluation()
        evaluation.symptoms = [
            Symptom(rule.id, name, rule.feature_name if rule.may_be_feature_specific else "")
            for rule in self._rules
            if rule.symptoms and not self._is_invalidated(rule)
            for name in sorted(rule.symptoms)
        ]
        return evaluation

    def _is_invalidated(self, rule: Rule[Any]) -> bool:
        limit_s = rule.max_scheduler_delay_s
        return limit_s is not None and self._max_delay_s > limit_s

    def _on_scheduler_delay(self, delay: SchedulerDelay) -> None:
        if delay.seconds > self._max_delay_s:
            self._max_delay_s = delay.seconds
            if delay.seconds > MIN_COMPENSATED_DELAY_S:
                # Extends the timeouts, so that a harness delay is not attributed to the server.
                self._state.thresholds = self._state.settings.thresholds.extend(delay.seconds)


@lru_cache(16)
def _get_subscriptions(
    observer_types: tuple[type[Observer[Any]], ...],
) -> tuple[Subscriptions, Subscriptions]:
    """The dispatch tables without and with the `unusual_only` observers."""
    indexed = list(enumerate(observer_types))
    usual = [(index, observer) for index, observer in indexed if not observer.unusual_only]
    return _build_dispatch_table(usual), _build_dispatch_table(indexed)


def _build_dispatch_table(observers: Iterable[tuple[int, type[Observer[Any]]]]) -> Subscriptions:
    table: dict[type, list[tuple[Callable[[Any, Any], None], int]]] = {}
    for index, observer in observers:
        for event_type, method in observer.subscriptions:
            table.setdefault(event_type, []).append((getattr(observer, method), index))
    return table


class RuleTotals(msgspec.Struct):
    evidence: int = 0
    violations: int = 0
    counts: dict[str, float] = {}
    examples: list[Violation] = []
    suspected_examples: list[Violation] = []


class EvaluationTotals(msgspec.Struct):
    """Totals over streams, by rule id. They can be serialised and merged across workers."""

    rules: dict[str, RuleTotals] = {}
    symptom_sets: dict[str, SymptomSet] = {}  # by the text form of their symptoms

    def get_rule_totals(self, rule_id: str) -> RuleTotals:
        if rule_id not in self.rules:
            self.rules[rule_id] = RuleTotals()
        return self.rules[rule_id]

    def add(
        self, evaluation: StreamEvaluation, locate: Callable[[StreamViolation], Violation]
    ) -> None:
        """`locate` adds the stream and trace to a violation. It runs only for retained examples."""
        for rule_id, evidence in evaluation.evidence.items():
            self.get_rule_totals(rule_id).evidence += evidence
        for rule_id, violations in evaluation.violations.items():
            self.get_rule_totals(rule_id).violations += violations
        for rule_id, counts in evaluation.counts.items():
            _add_counts(self.get_rule_totals(rule_id).counts, counts)
        for violation in evaluation.examples:
            totals = self.get_rule_totals(violation.rule)
            examples = totals.suspected_examples if violation.is_suspected else totals.examples
            if len(examples) < MAX_EXAMPLES:
                examples.append(locate(violation))
        if evaluation.symptoms:
            self._add_symptom_set(str(evaluation.symptoms), SymptomSet(evaluation.symptoms, 1))

    def _add_symptom_set(self, key: str, added: SymptomSet) -> None:
        total = self.symptom_sets.setdefault(key, SymptomSet(added.symptoms, 0))
        total.stream_count += added.stream_count

    def merge(self, other: EvaluationTotals) -> None:
        for rule_id, added in other.rules.items():
            totals = self.get_rule_totals(rule_id)
            totals.evidence += added.evidence
            totals.violations += added.violations
            _add_counts(totals.counts, added.counts)
            totals.examples += added.examples
            totals.suspected_examples += added.suspected_examples
            del totals.examples[MAX_EXAMPLES:], totals.suspected_examples[MAX_EXAMPLES:]
        for key, symptom_set in other.symptom_sets.items():
            self._add_symptom_set(key, symptom_set)

    def build_result(
        self, rule: AnyRule, *, strict: bool = False, ours: bool = False, skipped: str = ""
    ) -> RuleResult:
        """`ours` enables the rules of level "ours". `skipped` is the reason for a skipped rule."""
        result = RuleResult(
            id=rule.id,
            group=rule.get_group(),
            level=rule.level,
            statement=rule.get_statement(),
            outcome="not-exercised",
        )
        totals = self.rules.get(rule.id, RuleTotals())
        if skipped:
            result.outcome, result.reason = "skipped", skipped
            return result
        if rule.level == "ours" and not ours:
            result.outcome, result.reason = "not-applicable", NOT_OPTED_IN
            return result
        result.evidence = totals.evidence
        result.violation_count, result.violations = totals.violations, list(totals.examples)
        if aggregate := rule.find_aggregate_violation(totals.counts):
            summary = Violation(expected=aggregate.expected, observed=aggregate.observed)
            result.violation_count += 1
            result.violations += [summary, *totals.suspected_examples]
        if result.violation_count:
            result.outcome = "warn" if rule.level == "should" and not strict else "fail"
        elif totals.evidence and rule.has_enough_evidence(totals.counts):
            result.outcome = "pass"
        elif rule.optional and not totals.evidence:
            result.outcome, result.reason = "not-applicable", rule.optional
        return result


def _add_counts(total: dict[str, float], counts: dict[str, float]) -> None:
    for key, amount in counts.items():
        total[key] = total.get(key, 0) + amount
