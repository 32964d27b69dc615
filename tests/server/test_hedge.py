import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reference_server.hedge import HedgedChain
from reference_server.translator import Request
from tests.support.server_fakes import FakeTier, get_loop_time, run_on_fake_clock


def run_chain(tiers, delay_s=1.0):
    async def run():
        chain = HedgedChain(tiers, timeout_s=10)
        result = await chain.translate(Request("Hello.", "en", "de"), delay_s, lambda _: None)
        end_time = get_loop_time()
        await asyncio.sleep(60)
        return result, end_time

    return run_on_fake_clock(run())


scripts = st.tuples(st.integers(0, 40), st.sampled_from(["text", "text", "", " \n", OSError()]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.tuples(scripts, scripts, scripts))
def test_hedging_matches_specification(script):
    # Delays are in tenths of a second, offset per tier so that no two events coincide.
    tiers = [
        FakeTier(tenths / 10 + 0.001 * 2**n, f"tier {n}" if output == "text" else output)
        for n, (tenths, output) in enumerate(script)
    ]
    result, end_time = run_chain(tiers)

    starts, finishes, wins = [], [], []
    for n, tier in enumerate(tiers):
        start = min(n, max(finishes, default=0))
        if wins and min(wins)[0] <= start:
            break
        starts.append(start)
        finishes.append(start + tier.delay_s)
        if script[n][1] == "text":
            wins.append((finishes[-1], n))
    end, winner = min(wins, default=(max(finishes), 3))

    assert [time for tier in tiers for time in tier.started] == pytest.approx(starts)
    assert result.status == ["primary", "secondary", "tertiary", "failed"][winner]
    assert result.translation.text == (f"tier {winner}" if wins else "")
    assert (end_time, result.latency_ms) == (pytest.approx(end), round(end * 1000))
    for tier, finish in zip(tiers, finishes, strict=False):
        assert tier.cancelled == pytest.approx([end] if finish > end else [])


def test_hung_tiers_fail_at_the_timeout_and_are_cancelled():
    tiers = [FakeTier(1e6, "late") for _ in range(3)]
    result, end_time = run_chain(tiers, delay_s=0.5)
    assert (result.status, end_time) == ("failed", pytest.approx(11))
    assert [tier.cancelled for tier in tiers] == [[end_time]] * 3


def test_tier_is_skipped_for_unsupported_pair():
    tiers = [FakeTier(0.1, "bonjour", pairs={("en", "fr")}), FakeTier(0.1, "hallo")]
    result, _ = run_chain(tiers)
    assert (result.status, tiers[0].started) == ("secondary", [])
