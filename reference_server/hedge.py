"""Hedged requests across the translator tiers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from reference_server.telemetry import TIER_CALLS, TRANSLATION_SECONDS, log
from reference_server.translator import OnPartial, Request, Translation, Translator

STATUSES = ("primary", "secondary", "tertiary")
FAILED = "failed"


@dataclass(frozen=True, slots=True)
class HedgeResult:
    translation: Translation  # empty if every tier failed
    status: str
    latency_ms: int


class Chain(Protocol):
    async def translate(
        self, request: Request, delay_s: float, on_partial: OnPartial
    ) -> HedgeResult:
        """Return status FAILED, without raising, if every tier fails."""


class HedgedChain:
    """Starts tier n after n × `delay_s`, or as soon as all earlier tiers have failed."""

    def __init__(self, tiers: Sequence[Translator], timeout_s: float) -> None:
        self._tiers = list(zip(STATUSES, tiers, strict=False))
        self._timeout_s = timeout_s  # measured from the last tier's scheduled start

    async def translate(
        self, request: Request, delay_s: float, on_partial: OnPartial
    ) -> HedgeResult:
        clock = asyncio.get_running_loop().time
        start_time = clock()
        pair = (request.source, request.target)
        tiers = [entry for entry in self._tiers if entry[1].pairs is None or pair in entry[1].pairs]
        running: dict[asyncio.Task[Translation | None], str] = {}
        translation, winner = Translation(""), FAILED
        try:
            for position, (status, tier) in enumerate(tiers, start=1):
                running[asyncio.create_task(_call_tier(status, tier, request, on_partial))] = status
                # Deadlines are relative to start_time, so scheduler delays do not accumulate.
                deadline = start_time + position * delay_s
                if position == len(tiers):
                    deadline += self._timeout_s - delay_s
                if result := await _wait_for_first_result(running, deadline):
                    translation, winner = result
                    break
        finally:
            for task in running:
                task.cancel()
        elapsed = clock() - start_time
        if winner == FAILED:
            log.warning("no tier translated %s to %s in %.1f s", *pair, elapsed)
        TRANSLATION_SECONDS.labels(winner).observe(elapsed)
        return HedgeResult(translation, winner, round(elapsed * 1000))


async def _wait_for_first_result(
    running: dict[asyncio.Task[Translation | None], str], deadline: float
) -> tuple[Translation, str] | None:
    """Remove finished tasks from `running`. Return None at `deadline` or if all have failed."""
    clock = asyncio.get_running_loop().time
    while running:
        done, _ = await asyncio.wait(
            running, timeout=max(0, deadline - clock()), return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            break
        for task in [task for task in running if task in done]:  # the earlier tier wins a tie
            status = running.pop(task)
            if translation := task.result():
                return translation, status
    return None


async def _call_tier(
    status: str, tier: Translator, request: Request, on_partial: OnPartial
) -> Translation | None:
    outcome = "cancelled"
    try:
        translation = await tier.translate(request, on_partial)
        outcome = "answered" if translation.text.strip() else "empty"
    except Exception as error:
        outcome = "error"
        log.warning("the %s tier (%s) failed: %.300r", status, tier.name, error)
    finally:
        TIER_CALLS.labels(status, outcome).inc()
    return translation if outcome == "answered" else None
