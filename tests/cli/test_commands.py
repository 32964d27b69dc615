"""The small commands, logging, and usage errors."""

import pytest
import soundfile

from harness.cli.main import SUMMARIES
from hibiki_assets import fixtures
from tests.support.cli import run_harness


def test_stream_prints_the_transcript_and_its_translation(reference_address, tmp_path):
    clip = fixtures.clips()["short-5"]
    soundfile.write(tmp_path / "speech.wav", fixtures.samples(clip.name), 16000)
    run = run_harness("stream", reference_address, "--pair=en:de", tmp_path / "speech.wav")
    assert run.code == 0, run.text
    assert clip.text in run.stdout
    assert clip.translations["de"] in run.stdout
    assert "simulated" in run.stderr


def test_stream_sends_a_tone_by_default(reference_address):
    run = run_harness("stream", env={"HIBIKI_TRANSLATE_GRPC": reference_address})
    assert (run.code, run.stdout) == (0, "")
    assert "no speech was recognised" in run.stderr


def test_verbose_logs_to_stderr(reference_address):
    quiet, verbose = (run_harness("stream", reference_address, *flags) for flags in ([], ["-v"]))
    log_line = f"INFO harness.targets.session: Connecting to {reference_address}"
    assert (log_line in quiet.stderr, log_line in verbose.stderr) == (False, True)
    assert verbose.stdout == quiet.stdout


@pytest.mark.parametrize("command", sorted(SUMMARIES.keys() - {"serve"}))
def test_help_imports_no_slow_library(command):
    run = run_harness(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (run.code, "--verbose" in run.stdout) == (0, True), run.text
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "harness.commands.config" in imported
    assert not imported & {"grpc", "numpy", "locust", "rich", "hypothesis", "aiohttp"}


def test_rules_lists_and_explains():
    listing = run_harness("rules").stdout
    assert "pts.follows-client-clock" in listing
    explained = run_harness("rules", "flush").stdout
    assert "flush.brings-sentence (must)" in explained
    assert "flush-each-utterance" in explained
    assert "pts." not in explained


def test_scenarios_lists_and_shows():
    assert "pts-epoch" in run_harness("scenarios").stdout
    assert "pts_origin_ms: 1800000012345" in run_harness("scenarios", "pts-epoch").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "bundled", "--only=flsh"], "Did you mean 'flush'?"),
        (["check", "bundled", "--only=auth"], "It belongs to --protocol mllp."),
        (["load", "bundled", "--slo=failed_streams<=1"], "For a percentage, add '%'."),
        (["check", "bundled", "--only="], "no rule, group or scenario"),
        (["check", "bundled", "--jobs=0"], "--jobs: '0' is not an integer of at least 1"),
        (["check", "bundled", "--timeout-scale=nan"], "not a number above 0"),
        (["check", "bundled", "--pair=enja"], "such as en:ja"),
        (["load", "bundled", "--protocol=mllp", "--pair=es:es"], "The bundled speech is English"),
        (["check", "bundled", "--pair=de:en"], "The bundled speech is English"),
        (["check", "bundled", "--proto=gone.proto"], "Cannot read gone.proto"),
        (["check", "localhost:9", "--engine=local"], "only to the target 'bundled'"),
        (["check", "bundled", "--engine=locl"], "Did you mean 'local'?"),
        (["check", "bundled", "--spawn=server"], "TARGET must be the server's address"),
        (["check", "bundled", "--protocol=mllp", "--allow=qouta"], "Did you mean 'quota'?"),
        (["load", "bundled", "--require=flsh"], "Did you mean 'flush'?"),
        (["capacity", "bundled", "--known-failures=gone.yaml"], "Cannot read gone.yaml"),
        (["capacity", "bundled", "--pair=en;ja"], "--pair: 'en;ja' is not a language pair"),
        (["load", "bundled", "--web=host"], "--web: 'host' is not [HOST:]PORT"),
        (["stream", "bundled", "gone.wav"], "gone.wav"),
        (["replay", "."], "contains no traces"),
        (["rules", "ptss"], "Did you mean 'pts'?"),
    ],
)
def test_bad_usage_gets_a_message_and_exit_2(arguments, message, tmp_path):
    run = run_harness(*arguments, cwd=tmp_path)
    assert run.code == 2, run.text
    assert message in run.stderr
    assert "Traceback" not in run.stderr
