import pytest

from harness.translate.messages import HedgeCallLog
from harness.translate.rules.hedge import HedgeAnalysis
from harness.translate.translator_mock.control_api import TierCall


def get_secondary_delay(*calls):
    analysis = HedgeAnalysis(HedgeCallLog(calls, watched_s=5, delay_s=0.5), ())
    return analysis.get_call_delay("secondary") if analysis.is_attributable else None


@pytest.mark.parametrize(("end_reason", "ended_at"), [("answered", 0.9), ("abandoned", 1.02)])
def test_post_stitcher_call_before_the_primary_is_not_an_early_tier(end_reason, ended_at):
    stitcher, primary = TierCall("secondary", 0, 0, end_reason, ended_at), TierCall("primary", 1)
    assert get_secondary_delay(stitcher, primary) is None
    assert get_secondary_delay(stitcher, primary, TierCall("secondary", 1.5)) == 0.5


def test_tier_that_overlaps_the_primary_is_early_even_if_called_first():
    assert (
        get_secondary_delay(
            TierCall("secondary", 0, 0, "answered", 0.06), TierCall("primary", 0.01)
        )
        == -0.01
    )
