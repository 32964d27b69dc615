"""Faults in hedged translation and in profiles."""

import asyncio
from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, cast

from reference_server.faults.modifiers import with_options, wrap_hook
from reference_server.faults.registry import Modifier, fault, variant
from reference_server.faults.translate.interceptors import Call, on_sentence
from reference_server.hedge import FAILED, Chain, HedgedChain, HedgeResult
from reference_server.messages import Message
from reference_server.profiles.registry import ProfileRegistry
from reference_server.telemetry import session_id
from reference_server.translator import OnPartial, Request, Translation, Translator

_SCENARIOS = "hedge-each-winner hedge-slow-winner hedge-failing-tiers"
_TIMEOUT_S = 15.0
_EMPTY_MARKER = "\0"  # non-blank text that HedgedChain accepts; removed afterwards

TierCall = Callable[[], Awaitable[Translation]]  # starts one tier's call


@dataclass
class HedgedRequest:
    """One sentence's translation, which a fault runs with other start times or wrapped calls."""

    tiers: Sequence[Translator]
    shared: dict[str, Any]  # the case's state, shared by all requests
    request: Request
    delay_s: float
    on_partial: OnPartial
    partials: dict[int, str] = field(default_factory=dict)  # the latest, by tier index

    async def run(
        self,
        *starts: float,
        wrap_call: Callable[[int, TierCall], Awaitable[Translation]] = lambda _, call_tier: (
            call_tier()
        ),
    ) -> HedgeResult:
        """`starts` are multiples of the hedge delay. If empty, the normal schedule applies."""

        async def translate(index: int, request: Request, on_partial: OnPartial) -> Translation:
            def record_partial(text: str) -> None:
                self.partials[index] = text
                on_partial(text)

            async def call_tier() -> Translation:
                await asyncio.sleep(starts[index] * self.delay_s if starts else 0)
                return await self.tiers[index].translate(request, record_partial)

            return await wrap_call(index, call_tier)

        tiers = [
            SimpleNamespace(name=tier.name, pairs=tier.pairs, translate=partial(translate, index))
            for index, tier in enumerate(self.tiers)
        ]
        chain = HedgedChain(cast(list[Translator], tiers), _TIMEOUT_S)
        result = await chain.translate(self.request, 0 if starts else self.delay_s, self.on_partial)
        return _with_text(result, result.translation.text.replace(_EMPTY_MARKER, ""))


def on_hedge(run: Callable[[HedgedRequest], Awaitable[HedgeResult]]) -> Modifier:
    @wraps(run)
    def wrap_chain(inner: Chain, tiers: Sequence[Translator]) -> object:
        shared: dict[str, Any] = {}
        return SimpleNamespace(translate=lambda *args: run(HedgedRequest(tiers, shared, *args)))

    return wrap_hook("wrap_chain")(wrap_chain)


def _with_text(result: HedgeResult, text: str) -> HedgeResult:
    return replace(result, translation=replace(result.translation, text=text))


async def _run_shielded(index: int, call_tier: TierCall) -> Translation:
    return await asyncio.shield(call_tier())


@fault("secondary-early", "hedge.not-early", _SCENARIOS)
@on_hedge
async def start_secondary_early(hedge: HedgedRequest) -> HedgeResult:
    """The secondary starts at 0.8 of the hedge delay."""
    return await hedge.run(0, 0.8, 2)


@fault("tertiary-with-secondary", "hedge.not-early", _SCENARIOS)
@on_hedge
async def start_tertiary_with_secondary(hedge: HedgedRequest) -> HedgeResult:
    """The tertiary starts together with the secondary."""
    return await hedge.run(0, 1, 1)


@fault("hedge-timer-not-reset", "hedge.not-early", _SCENARIOS)
@on_hedge
async def skip_later_hedge_delays(hedge: HedgedRequest) -> HedgeResult:
    """From a stream's second sentence on, all tiers start simultaneously."""
    first = hedge.shared.setdefault(str(session_id.get()), hedge.request) is hedge.request
    return await (hedge.run() if first else hedge.run(0, 0, 0))


@fault("secondary-late", "hedge.not-late", _SCENARIOS)
@on_hedge
async def start_secondary_late(hedge: HedgedRequest) -> HedgeResult:
    """The secondary starts at 1.5 times the hedge delay."""
    return await hedge.run(0, 1.5, 2)


@fault("tertiary-delays-add-up", "hedge.not-late", _SCENARIOS)
@on_hedge
async def accumulate_hedge_delays(hedge: HedgedRequest) -> HedgeResult:
    """The tertiary starts two delays after the secondary, not after the primary."""
    return await hedge.run(0, 1, 3)


@fault("fallback-not-hedge", "hedge.keeps-running", _SCENARIOS)
@on_hedge
async def cancel_previous_tier(hedge: HedgedRequest) -> HedgeResult:
    """A tier is cancelled when the next one starts."""

    def wrap_call(index: int, call_tier: TierCall) -> Awaitable[Translation]:
        return asyncio.wait_for(call_tier(), hedge.delay_s if index < 2 else None)

    return await hedge.run(wrap_call=wrap_call)


@fault("timers-outlive-winner", "hedge.none-after-winner", _SCENARIOS)
@on_hedge
async def call_tiers_after_result(hedge: HedgedRequest) -> HedgeResult:
    """Every tier is called on schedule, even after another tier has won."""
    return await hedge.run(0, 1, 2, wrap_call=_run_shielded)


@fault("losers-left-running", "hedge.losers-dropped", _SCENARIOS)
@on_hedge
async def skip_tier_cancellation(hedge: HedgedRequest) -> HedgeResult:
    """The remaining tiers are not cancelled after one has won."""
    return await hedge.run(wrap_call=_run_shielded)


@fault("primary-preferred", "hedge.first-wins", "hedge-each-winner")
@on_hedge
async def wait_for_primary(hedge: HedgedRequest) -> HedgeResult:
    """A fallback tier's result is delayed by 2.5 s in case the primary responds."""

    async def wrap_call(index: int, call_tier: TierCall) -> Translation:
        translation = await call_tier()
        await asyncio.sleep(2.5 if index else 0)
        return translation

    return await hedge.run(wrap_call=wrap_call)


@fault("empty-answer-wins", "hedge.failure-does-not-win", "hedge-failing-tiers")
@on_hedge
async def accept_empty_result(hedge: HedgedRequest) -> HedgeResult:
    """An empty translation is accepted as the result."""

    async def wrap_call(index: int, call_tier: TierCall) -> Translation:
        return Translation((await call_tier()).text or _EMPTY_MARKER)

    return await hedge.run(wrap_call=wrap_call)


@fault("cut-answer-wins", "hedge.failure-does-not-win", "hedge-failing-tiers")
@on_hedge
async def accept_truncated_result(hedge: HedgedRequest) -> HedgeResult:
    """A tier's partial output is accepted as the result when its connection fails."""

    async def wrap_call(index: int, call_tier: TierCall) -> Translation:
        with suppress(Exception):
            return await call_tier()
        return Translation(hedge.partials.get(index, ""))

    return await hedge.run(wrap_call=wrap_call)


@fault("loser-appended", "hedge.no-loser-text", "hedge-each-winner hedge-slow-winner")
@on_hedge
async def append_late_results(hedge: HedgedRequest) -> HedgeResult:
    """Results that arrive within 2 s of the first are appended to the sentence."""
    calls: list[asyncio.Future[Translation]] = []

    def wrap_call(index: int, call_tier: TierCall) -> Awaitable[Translation]:
        calls.append(asyncio.ensure_future(call_tier()))
        return asyncio.shield(calls[-1])

    result = await hedge.run(wrap_call=wrap_call)
    done, running = await asyncio.wait(calls, timeout=2)
    for call in running:
        call.cancel()
    return _with_text(result, " ".join(c.result().text for c in done if not c.exception()))


@fault("tertiary-called-secondary", "hedge.status-tells-winner", "hedge-each-winner")
@on_sentence
def report_tertiary_as_secondary(call: Call, sentence: Message) -> None:
    """The status of a sentence that the tertiary won is `secondary`."""
    sentence.translation_status = sentence.translation_status.replace("tertiary", "secondary")


@fault("status-always-ok", "hedge.status-tells-winner", "hedge-each-winner")
@on_sentence
def report_status_ok(call: Call, sentence: Message) -> None:
    """The status is `ok`, whichever tier won."""
    if sentence.translation_status != FAILED:
        sentence.translation_status = "ok"


@fault("failure-loses-source", "hedge.all-failed", "hedge-all-fail")
@on_sentence
def clear_source_on_failure(call: Call, sentence: Message) -> None:
    """A sentence that no tier translated has no source_text."""
    if sentence.translation_status == FAILED:
        sentence.source_text = ""


@fault("profile-read-once", "profile.applies-to-next-stream", "profile-update")
@on_hedge
async def cache_hedge_delay(hedge: HedgedRequest) -> HedgeResult:
    """Every translation uses the hedge delay of the server's first translation."""
    hedge.delay_s = hedge.shared.setdefault("delay", hedge.delay_s)
    return await hedge.run()


@fault("one-profile-for-all", "profile.that-pair-alone", "profile-update")
@wrap_hook("wrap_profiles")
def use_single_profile(profiles: ProfileRegistry) -> object:
    """All language pairs share one profile."""
    return SimpleNamespace(
        get=lambda pair: profiles.get(("all", "all")),
        update=lambda pair, changes: profiles.update(("all", "all"), changes),
    )


@fault("profiles-kept-in-memory", "profile.survives-restart", "profile-restart")
@with_options
def store_profiles_in_memory(options: Namespace) -> None:
    """Profiles are lost when the server restarts."""
    options.profiles = ":memory:"


@variant("next-tier-waits", "early-next-tier", group="terse")
@on_hedge
async def wait_for_scheduled_start(hedge: HedgedRequest) -> HedgeResult:
    """A tier starts on schedule, even if all earlier tiers have failed."""
    return await hedge.run(0, 1, 2)


@variant("partials-from-every-tier", "partials-from-loser", group="timed")
@on_hedge
async def emit_partials_from_every_tier(hedge: HedgedRequest) -> HedgeResult:
    """Every tier that is called emits a partial, whether or not it wins."""

    def wrap_call(index: int, call_tier: TierCall) -> Awaitable[Translation]:
        hedge.on_partial(f"T{index + 1} draft")
        return call_tier()

    return await hedge.run(wrap_call=wrap_call)


@variant("stitcher-calls-secondary", "stitcher-calls-model", group="plain")
@on_hedge
async def call_secondary_for_stitching(hedge: HedgedRequest) -> HedgeResult:
    """Before each translation, the secondary tier's model is called to edit the source text."""
    request = replace(hedge.request, target=hedge.request.source)
    with suppress(Exception):
        await asyncio.wait_for(
            hedge.tiers[1 % len(hedge.tiers)].translate(request, lambda _: None), 2
        )
    return await hedge.run()
