"""The hedge tests that are running on the translator mock, and the calls that each recorded."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Collection

from msgspec.structs import replace

from harness.translate.translator_mock.control_api import (
    DROP_WITHIN_S,
    TIER_NAMES,
    CallEndReason,
    HedgeTestReport,
    HedgeTestSpec,
    TierCall,
    TierName,
)

MAX_HEDGE_TESTS, MAX_CALLS = 256, 64
EXPIRY_S = 60.0  # a test is removed this long after it should end, in case its client was killed
TICK_S = 0.01
_TICKS_TO_HANDLER = 3  # event loop iterations for a new connection's request to reach a handler


class HedgeTest:
    def __init__(self, spec: HedgeTestSpec) -> None:
        self.spec = spec
        total_delay_s = sum(response.after_s for response in spec.responses.values())
        self.expires_at = time.monotonic() + total_delay_s + spec.watch_s + EXPIRY_S
        self._first_call_at = 0.0
        self._calls: list[TierCall] = []

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= MAX_CALLS

    def record_call(self, tier: TierName, now: float, timing_error_s: float) -> int:
        if not self._calls:
            self._first_call_at = now
        self._calls.append(TierCall(tier, now - self._first_call_at, timing_error_s))
        return len(self._calls) - 1

    def record_call_end(self, index: int, end_reason: CallEndReason) -> None:
        if (call := self._calls[index]).end_reason == "open":
            self._calls[index] = replace(call, end_reason=end_reason, ended_at=self._get_age_s())

    async def build_report(self) -> HedgeTestReport:
        """Called after the sentence arrives. Waits for late calls, and for open calls to close."""
        close_deadline_s = self._get_age_s() + DROP_WITHIN_S + TICK_S
        while self._calls and self.spec.watch_s:
            has_uncalled_tier = len({call.tier for call in self._calls}) < len(TIER_NAMES)
            has_open_call = any(call.end_reason == "open" for call in self._calls)
            if self._get_age_s() >= max(
                has_uncalled_tier * self.spec.watch_s, has_open_call * close_deadline_s
            ):
                break
            await asyncio.sleep(TICK_S)
        watched_s = self._get_age_s() if self._calls else 0.0
        return HedgeTestReport(tuple(self._calls), watched_s, self._first_call_at)

    def _get_age_s(self) -> float:
        return time.monotonic() - self._first_call_at


class HedgeTestRegistry:
    def __init__(self) -> None:
        self.tests: dict[str, HedgeTest] = {}
        self._ticks = deque([time.monotonic()], maxlen=_TICKS_TO_HANDLER)

    def add(self, spec: HedgeTestSpec) -> str:
        self.tests[key := uuid.uuid4().hex] = HedgeTest(spec)
        return key

    def find_test(self, clips: Collection[str]) -> HedgeTest | None:
        """Return the test that matches `clips`, or None unless exactly one does."""
        matches = [test for test in self.tests.values() if test.spec.clip in (None, *clips)]
        return matches[0] if len(matches) == 1 and not matches[0].is_full else None

    def get_timing_error_s(self, now: float) -> float:
        """Return how long the event loop was blocked during its last few ticks."""
        return max(0.0, now - self._ticks[0] - TICK_S * len(self._ticks))

    async def track_loop_delay(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._ticks.append(now := time.monotonic())
            for key in [key for key, test in self.tests.items() if test.expires_at < now]:
                del self.tests[key]
