"""The whole product on real Whisper and T5: the rules are not tuned to the simulator."""

import pytest

from hibiki_assets import FIXTURES, fixtures
from tests.support.cli import run_harness

pytestmark = pytest.mark.models
LOCAL = ("bundled", "--engine=local")


@pytest.mark.parametrize("option", ["--pair=en:de", "--protocol=mllp"])
def test_the_suite_passes(option, tmp_path):
    run = run_harness("check", *LOCAL, option, out=tmp_path, timeout=900)
    assert run.code == 0, run.text
    assert not run.result["target"]["simulated"]
    assert "speech" not in run.result["unverified"]


def test_stream_prints_the_words_and_their_german():
    run = run_harness("stream", *LOCAL, "--pair=en:de", FIXTURES / "short-5.flac", timeout=900)
    assert run.code == 0, run.text
    assert fixtures.clips()["short-5"].text in run.stdout
    assert "Zug" in run.stdout


def test_a_pair_that_t5_lacks_is_refused_with_the_remedy(tmp_path):
    run = run_harness("check", *LOCAL, "--pair=en:ja", out=tmp_path, timeout=900)
    assert run.code == 3
    assert "--tiers aws" in run.stdout
