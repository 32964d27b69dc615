"""Faults in hedged translation that affect only some requests."""

import asyncio
import itertools
import random

from reference_server.faults.registry import fault
from reference_server.faults.translate.hedge import HedgedRequest, TierCall, on_hedge
from reference_server.hedge import HedgeResult
from reference_server.translator import Translation

_SCENARIOS = "hedge-each-winner hedge-slow-winner hedge-failing-tiers hedge-concurrent"
_ERROR_S = 0.7


def _is_nth_request(hedge: HedgedRequest, period: int) -> bool:
    return bool(next(hedge.shared.setdefault("counter", itertools.count(1))) % period == 0)


def _is_random_request(hedge: HedgedRequest, period: int) -> bool:
    """Selects one random request of each `period`, so that the fault is certain to occur."""
    if not (selections := hedge.shared.setdefault("selections", [])):
        selections += random.sample([True, False], period, counts=[1, period - 1])
    return bool(selections.pop())


async def _run_shifted(hedge: HedgedRequest, shift_s: float) -> HedgeResult:
    shift = shift_s / hedge.delay_s
    return await hedge.run(0, max(1 + shift, 0), max(2 + shift, 0))


@fault("every-fourth-hedge-late", "hedge.not-late", "hedge-each-winner")
@on_hedge
async def delay_every_fourth_hedge(hedge: HedgedRequest) -> HedgeResult:
    """In every fourth translation, the fallback tiers start 700 ms late."""
    return await (_run_shifted(hedge, _ERROR_S) if _is_nth_request(hedge, 4) else hedge.run())


@fault("random-hedge-early", "hedge.not-early", _SCENARIOS)
@on_hedge
async def advance_random_hedge(hedge: HedgedRequest) -> HedgeResult:
    """In one random translation of four, the fallback tiers start 700 ms early."""
    return await (_run_shifted(hedge, -_ERROR_S) if _is_random_request(hedge, 4) else hedge.run())


@fault("one-thread-for-secondary", "hedge.not-late", "hedge-concurrent")
@on_hedge
async def serialize_secondary_calls(hedge: HedgedRequest) -> HedgeResult:
    """The secondary tier handles one call at a time, for all streams."""

    async def wrap_call(index: int, call_tier: TierCall) -> Translation:
        if index != 1:
            return await call_tier()
        async with hedge.shared.setdefault("lock", asyncio.Lock()):
            return await call_tier()

    return await hedge.run(wrap_call=wrap_call)


@fault("every-other-waits-for-primary", "hedge.does-not-wait-for-losers", _SCENARIOS)
@on_hedge
async def await_primary_in_every_other_hedge(hedge: HedgedRequest) -> HedgeResult:
    """Every other translation returns the first result only after the primary's call has ended."""
    primary_calls: list[asyncio.Future[Translation]] = []

    async def wrap_call(index: int, call_tier: TierCall) -> Translation:
        if index:
            return await call_tier()
        primary_calls.append(asyncio.ensure_future(call_tier()))
        return await asyncio.shield(primary_calls[0])

    if not _is_nth_request(hedge, 2):
        return await hedge.run()
    result = await hedge.run(wrap_call=wrap_call)
    await asyncio.gather(*primary_calls, return_exceptions=True)
    return result
