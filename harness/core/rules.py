"""Rule base classes. A rule observes one stream, with no I/O, no clock and bounded memory."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, Literal

import msgspec

from harness.core.events import ConcurrencyMeasured
from harness.core.state import StreamState

Level = Literal["must", "should", "ours"]
MAX_EXAMPLES_PER_STREAM = 3  # for each rule on one stream; the rest are only counted

Counts = Mapping[str, float]

SPEECH_GROUP = "speech"  # if this group is skipped, the target's text is not used as evidence

# Symptoms that several rules report. A suffix after ":" distinguishes variants of one symptom.
MISSING_OUTPUT = "missing-output"
LATE_OUTPUT = "late-output"
LATE_CLOSE = "late-close"
UNEXPECTED_CLOSE = "unexpected-close"


class StreamViolation(msgspec.Struct, frozen=True):
    rule: str
    at: float
    expected: str
    observed: str
    # A suspected violation is reported only if the rule also finds an aggregate violation.
    is_suspected: bool = False


class AggregateViolation(msgspec.Struct, frozen=True):
    expected: str
    observed: str


def on[Handler: Callable[..., None]](*event_types: type) -> Callable[[Handler], Handler]:
    """Subscribes a method to the events of exactly these types."""

    def subscribe(handler: Handler) -> Handler:
        handler.subscribed_to = event_types  # type: ignore[attr-defined]
        return handler

    return subscribe


class Observer[T: StreamState]:
    """A subscriber to one stream's events: a rule or a metric."""

    subscriptions: ClassVar[tuple[tuple[type, str], ...]] = ()
    # If true, it receives no event until the stream state calls `enable_all_observers`.
    unusual_only: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.subscriptions = tuple(
            (event_type, name)
            for name, member in inspect.getmembers(cls, inspect.isfunction)
            for event_type in getattr(member, "subscribed_to", ())
        )

    def __init__(self, stream: T) -> None:
        self.stream = stream


class Rule[T: StreamState](Observer[T]):
    """The first paragraph of a subclass's docstring is the rule's public statement."""

    id: ClassVar[str]
    level: ClassVar[Level]
    # For an optional feature: the reason for the outcome "not-applicable" if there is no evidence.
    optional: ClassVar[str] = ""
    # For a timing rule: a longer scheduler delay invalidates the stream's evaluation.
    max_scheduler_delay_s: ClassVar[float | None] = None
    # For a rule that requires a stream to work with a feature. It is not blamed for a symptom that
    # streams without the feature also have.
    feature_name: ClassVar[str] = ""
    # The symptoms, rule ids and groups whose violations on a stream follow from this rule's.
    explains: ClassVar[tuple[str, ...]] = ()

    # Class-level defaults save memory: each of thousands of streams has an instance of each rule.
    evidence = 0
    violations = 0
    examples: tuple[StreamViolation, ...] = ()
    counts: dict[str, float] | None = None
    symptoms: frozenset[str] = frozenset()  # of all its violations on this stream; "" if unnamed

    @classmethod
    def get_group(cls) -> str:
        return cls.id.partition(".")[0]

    @classmethod
    def get_statement(cls) -> str:
        return " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        """Returns a violation that appears only in `counts`, the totals of the run."""
        return None

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        """Whether `counts` is a large enough sample to show an aggregate violation."""
        return True

    @property
    def is_applicable(self) -> bool:
        """Whether this rule applies to this stream. If not, it records nothing."""
        return True

    @property
    def may_be_feature_specific(self) -> bool:
        """False if this stream also had the symptom where it did not use `feature_name`."""
        return True

    def expect(
        self, condition: object, expected: object, observed: object, symptom: str = ""
    ) -> None:
        """Records a pass if `condition` is true, and otherwise a violation.

        `expected` and `observed` may be lambdas. They are formatted only for a retained example.
        """
        if condition:
            self.record_pass()
        else:
            self.fail(expected, observed, symptom=symptom)

    def record_pass(self) -> None:
        """Counts one check that could have failed."""
        if self.is_applicable:
            self.evidence += 1

    def fail(
        self, expected: object, observed: object, at: float | None = None, symptom: str = ""
    ) -> None:
        """Records a violation. `at` is when it occurred, if that precedes its detection."""
        if self.is_applicable:
            self.evidence += 1
            self.violations += 1
            self.symptoms |= {symptom}
            self._store_example(
                self.stream.now if at is None else at, expected, observed, is_suspected=False
            )

    def record_suspected_violation(
        self, expected: object, observed: object, symptom: str = ""
    ) -> None:
        if self.is_applicable:
            self.symptoms |= {symptom}
            self._store_example(self.stream.now, expected, observed, is_suspected=True)

    def count(self, key: str, amount: float = 1) -> None:
        if self.is_applicable:
            if self.counts is None:
                self.counts = {}
            self.counts[key] = self.counts.get(key, 0) + amount

    def reset(self) -> None:
        """Assigns only the attributes that changed, so that the instance stays small."""
        self.evidence = 0
        if self.counts:
            self.counts = None
        if self.examples:
            self.violations, self.examples = 0, ()

    def _store_example(
        self, at: float, expected: object, observed: object, is_suspected: bool
    ) -> None:
        example_count = sum(example.is_suspected == is_suspected for example in self.examples)
        if example_count < MAX_EXAMPLES_PER_STREAM:
            violation = StreamViolation(
                self.id, at, _resolve_text(expected), _resolve_text(observed), is_suspected
            )
            self.examples += (violation,)
            self.stream.emit(violation)  # load must read its ring buffer of events now


def _resolve_text(value: object) -> str:
    return str(value() if isinstance(value, FunctionType) else value)


class FailureRateRule[T: StreamState](Rule[T]):
    """A rule that tolerates a failure rate, because speech models sometimes make errors.

    Trials are grouped by `condition`, so that the other conditions do not dilute a fault in one.
    """

    tolerated_failure_rate: ClassVar[float]

    def record_trial(
        self, is_success: object, expected: object, observed: object, condition: str = "overall"
    ) -> None:
        self.record_pass()
        self.count(f"trials:{condition}")
        if not is_success:
            self.count(f"misses:{condition}")
            self.record_suspected_violation(expected, observed)

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        for key, failure_count in sorted(counts.items()):
            counter, _, condition = key.partition(":")
            trial_count = counts.get(f"trials:{condition}", 0)
            tolerated_count = trial_count * cls.tolerated_failure_rate
            if counter == "misses" and failure_count >= 2 and failure_count > tolerated_count:
                return AggregateViolation(
                    f"a failure rate of at most {cls.tolerated_failure_rate:.0%} of utterances",
                    f"{failure_count / trial_count:.0%}: "
                    f"{failure_count:.0f} of {trial_count:.0f} failed ({condition})",
                )
        return None

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        # One failure is below the violation threshold of 2, but a pass requires a success.
        signs = {"trials": 1, "misses": -1}
        return sum(signs.get(key.partition(":")[0], 0) * n for key, n in counts.items()) > 0


AnyRule = type[Rule[Any]]


def collect_rules(*modules: ModuleType) -> tuple[AnyRule, ...]:
    """The rules that `modules` define, in definition order."""
    return tuple(
        member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, Rule)
        and member.__module__ == module.__name__
        and "id" in vars(member)
    )


class AdmissionRule[T: StreamState](Rule[T]):
    """A call is not rejected at a concurrency that the server has already served."""

    optional = "only `check` and `explore` measure the concurrency of each call"
    # A short valid stream, in scenario syntax, that is run to confirm a rejection.
    probe_stream: ClassVar[Mapping[str, Any]]

    @abstractmethod
    def describe_refusal(self) -> str | None:
        """Returns the status of a rejected call, or None if this rule does not cover it."""

    @on(ConcurrencyMeasured)
    def on_concurrency(self, concurrency: ConcurrencyMeasured) -> None:
        stream = self.stream
        if stream.was_served:
            self.record_pass()
        elif stream.is_rejected_for_capacity and (refusal := self.describe_refusal()):
            self.count("refusals")
            if concurrency.occupied_count < (served_count := concurrency.served_count):
                self.fail(
                    f"admission, since the server has served a concurrency of {served_count}",
                    f"{refusal}, when {concurrency}",
                )
