"""Attributes each violated rule to a root cause, from the violations that streams have in common.

A violated rule is a consequence of another if, on every stream that violates it, either the other
rule `explains` the violation, or both rules report the same symptom.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from harness.core.evaluation import Outcome, RuleResult, Symptom, SymptomSet
from harness.core.rules import AnyRule

VIOLATED_OUTCOMES: tuple[Outcome, ...] = ("fail", "warn", "known-failure")  # most severe first
# A feature that every failing stream uses may be a coincidence, unless its rule failed in at least
# this ratio of its checks, or on this many streams.
MIN_FEATURE_FAILURE_RATIO, MIN_FEATURE_STREAM_COUNT = 0.5, 3


class Cause(msgspec.Struct, kw_only=True):
    rule: str  # the id of the rule that names the root cause
    outcome: Outcome
    observed: str  # in its first violation
    consequences: list[str] = []  # ids of the other violated rules that it explains
    not_exercised: list[str] = []  # ids of the features' rules that it left without evidence


def group_by_cause(rules: Sequence[RuleResult]) -> list[Cause]:
    """Returns the root causes, by severity and then by how many rules each explains."""
    violated = [rule for rule in rules if rule.outcome in VIOLATED_OUTCOMES]
    root_ids = {rule.id for rule in violated if not rule.caused_by}
    causes = {
        rule.id: Cause(
            rule=rule.id,
            outcome=rule.outcome,
            observed=rule.violations[0].observed if rule.violations else "",
        )
        for rule in violated
        if rule.caused_by not in root_ids
    }
    for rule in rules:
        if rule.caused_by in root_ids:
            cause = causes[rule.caused_by]
            is_violated = rule.outcome in VIOLATED_OUTCOMES
            (cause.consequences if is_violated else cause.not_exercised).append(rule.id)
    return sorted(
        causes.values(),
        key=lambda cause: (
            VIOLATED_OUTCOMES.index(cause.outcome),
            -len(cause.consequences) - len(cause.not_exercised),
        ),
    )


def attribute_causes(
    rules: Iterable[AnyRule], results: Iterable[RuleResult], symptom_sets: Iterable[SymptomSet]
) -> None:
    """Sets `caused_by` in `results`. A feature's rule that is only a consequence is not exercised.

    A root cause is at least as severe as its consequences, so the verdict does not change.
    """
    violated = {result.id: result for result in results if result.outcome in ("fail", "warn")}
    attribution = _Attribution({rule.id: rule for rule in rules}, violated)
    for symptom_set in symptom_sets:
        attribution.add_streams(symptom_set)
    attribution.apply()


class _Attribution:
    def __init__(self, rules: Mapping[str, AnyRule], violated: Mapping[str, RuleResult]) -> None:
        self._rules = rules
        self._violated = violated
        self._root_ids: set[str] = set()
        # By rule id: the number of streams on which each root explains it.
        self._root_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._blamed_ids: set[str] = set()  # features' rules whose violations stand
        self._sets_by_symptom: dict[str, list[SymptomSet]] = defaultdict(list)

    def add_streams(self, symptom_set: SymptomSet) -> None:
        symptoms = [symptom for symptom in symptom_set.symptoms if symptom.rule in self._violated]
        candidates = [s for s in symptoms if not any(self._explains(o, s) for o in symptoms)]
        unexplained: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in symptoms:
            if root := next((c.rule for c in candidates if self._explains(c, symptom)), None):
                self._root_ids.add(root)
                self._root_counts[symptom.rule][root] += symptom_set.stream_count
            else:
                unexplained[symptom.name or symptom.rule].append(symptom)
        for name, group in unexplained.items():
            self._sets_by_symptom[name].append(SymptomSet(group, symptom_set.stream_count))

    def apply(self) -> None:
        for symptom_sets in self._sets_by_symptom.values():
            self._select_root(symptom_sets)
        for rule_id, root_counts in self._root_counts.items():
            if rule_id in self._root_ids:
                continue
            result = self._violated[rule_id]
            result.caused_by = max(sorted(root_counts), key=root_counts.__getitem__)
            if self._rules[rule_id].feature_name and rule_id not in self._blamed_ids:
                result.outcome = "not-exercised"
                result.reason = f"the violation of {result.caused_by} hides whether it holds"
                result.evidence, result.violation_count, result.violations = 0, 0, []

    def _explains(self, root: Symptom, symptom: Symptom) -> bool:
        root_result, result = self._violated[root.rule], self._violated[symptom.rule]
        names = (symptom.name.partition(":")[0], result.id, result.group)
        return (
            root.rule != symptom.rule
            and (root_result.outcome == "fail" or result.outcome == "warn")
            and any(name in self._rules[root.rule].explains for name in names)
        )

    def _select_root(self, symptom_sets: Sequence[SymptomSet]) -> None:
        """Selects the root among the rules that report one symptom."""
        stream_counts: Counter[str] = Counter()
        for symptom_set in symptom_sets:
            for symptom in symptom_set.symptoms:
                stream_counts[symptom.rule] += symptom_set.stream_count
        common_features = set.intersection(
            *({symptom.feature for symptom in item.symptoms} for item in symptom_sets)
        )
        blamed_ids = {
            rule_id
            for rule_id, stream_count in stream_counts.items()
            if self._rules[rule_id].feature_name in common_features - {""}
            and (
                stream_count >= MIN_FEATURE_STREAM_COUNT
                or self._get_failure_ratio(rule_id) >= MIN_FEATURE_FAILURE_RATIO
            )
        }

        def get_rank(rule_id: str) -> tuple[bool, bool, bool, float, bool]:
            is_general = not self._rules[rule_id].feature_name
            # One failure beside a pass is too little to name a feature before the general rule.
            is_consistent = stream_counts[rule_id] > 1 or self._get_failure_ratio(rule_id) >= 1
            return (
                self._violated[rule_id].outcome == "fail",
                is_general or rule_id in blamed_ids,
                is_general or is_consistent,
                self._get_failure_ratio(rule_id),
                is_general,
            )

        root = max((rule_id for rule_id in self._rules if rule_id in stream_counts), key=get_rank)
        self._root_ids.add(root)
        # Only a general rule or a blamed feature's rule can clear the other features.
        self._blamed_ids.update(blamed_ids if get_rank(root)[1] else stream_counts)
        for rule_id, stream_count in stream_counts.items():
            self._root_counts[rule_id][root] += stream_count

    def _get_failure_ratio(self, rule_id: str) -> float:
        result = self._violated[rule_id]
        return result.violation_count / (result.evidence or 1)
