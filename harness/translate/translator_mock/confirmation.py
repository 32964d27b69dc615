"""Chooses the hedge tests that a run repeats, to confirm or dismiss a suspected timing error."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence

from msgspec.structs import replace

from harness.translate.hedge_statistics import TierSample, Trial
from harness.translate.rules.hedge import HedgeTimingRule, TrialRecorded
from harness.translate.steps import HedgeTestStep

MAX_CONFIRMATION_TESTS = 120  # in one run, over all streams


class ConfirmationPlanner:
    def __init__(self) -> None:
        self._steps: dict[type[HedgeTimingRule], dict[Trial, HedgeTestStep]] = defaultdict(dict)
        self._test_count = 0

    def run_with_confirmation[T](
        self,
        test_step: HedgeTestStep,
        run_test: Callable[[HedgeTestStep], Generator[T, None, Sequence[TrialRecorded]]],
        is_last_on_stream: bool,
    ) -> Generator[T]:
        """Run `test_step`, and repeat it while it gives an outlier.

        A stream's last test is followed by more while any rule is undecided, whichever stream
        raised the suspicion.
        """
        is_repeat = False
        while True:
            recorded_trials = yield from run_test(test_step)
            for recorded in recorded_trials:
                if recorded.rule.level == "must":
                    self._steps[recorded.rule][recorded.trial] = test_step
            # A repeat without trials, such as one that a cache answers, can decide nothing.
            if self._test_count >= MAX_CONFIRMATION_TESTS or (is_repeat and not recorded_trials):
                return
            if not self._has_open_outlier(recorded_trials):
                if not is_last_on_stream or (next_step := self._find_undecided_step()) is None:
                    return
                test_step = replace(next_step, say=test_step.say)
            self._test_count += 1
            is_repeat = True

    def _list_open_samples(self, rule: type[HedgeTimingRule]) -> list[TierSample]:
        """Return the samples of `rule`, or none if it is already violated."""
        samples = rule.list_samples(list(self._steps.get(rule, ())))
        return [] if any(sample.describe_violation() for sample in samples) else samples

    def _has_open_outlier(self, recorded_trials: Sequence[TrialRecorded]) -> bool:
        return any(
            recorded.trial in sample.trials and sample.is_outlier(recorded.trial)
            for recorded in recorded_trials
            for sample in self._list_open_samples(recorded.rule)
        )

    def _find_undecided_step(self) -> HedgeTestStep | None:
        """Return the test that had the largest error in an undecided sample."""
        for rule, steps in self._steps.items():
            for sample in self._list_open_samples(rule):
                if sample.needs_more_trials:
                    return steps[max(sample.trials, key=lambda trial: trial.excess_s)]
        return None
