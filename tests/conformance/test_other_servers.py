"""The suite against third-party servers."""

import subprocess
import sys

import pytest

from tests.support.cli import run_harness
from tests.support.vendor import PROTO, relay_to, respond_with_placeholder, run_vendor_server

OPTIONAL_GROUPS = {"hedge", "profile"}

# The relay converts each message in Python, so it is too slow for all scenarios at once.
RELAY_OPTIONS = ("--jobs=100", "--skip=generated")


def assert_clean_pass(run, unverified=()):
    assert run.code == 0, run.text
    assert not run.with_outcome("fail", "warn", "not-exercised"), run.text
    assert set(run.result["unverified"]) - OPTIONAL_GROUPS == set(unverified)


def test_another_package_field_numbers_and_status_type_pass_with_proto(reference_address, tmp_path):
    with run_vendor_server(relay_to(reference_address), reflect=None) as address:
        run = run_harness("check", address, "--proto", PROTO, *RELAY_OPTIONS, out=tmp_path)
    assert_clean_pass(run)
    assert run.result["target"]["schema_source"] == "vendor.proto"
    assert run.rules["schema.fixed-fields"] == "pass"
    assert run.rules["schema.sources-agree"] == "not-applicable"
    assert run.rules["ordering.second-config"] == "not-applicable"


def test_another_package_field_numbers_and_status_type_pass_with_reflection(
    reference_address, tmp_path
):
    with run_vendor_server(relay_to(reference_address), reflect="v1") as address:
        run = run_harness("check", address, *RELAY_OPTIONS, "--pair=en:de", out=tmp_path)
    assert_clean_pass(run)
    assert run.result["target"]["schema_source"] == "reflection v1"


def test_placeholder_text_passes_when_speech_is_skipped(tmp_path):
    with run_vendor_server(respond_with_placeholder, reflect="v1alpha") as address:
        run = run_harness("check", address, "--skip", "speech", "--jobs=100", out=tmp_path)
    assert_clean_pass(run, unverified=["live", "speech"])
    assert run.result["target"]["schema_source"] == "reflection v1alpha"
    assert run.rules["flush.brings-sentence"] == "pass"
    assert run.rules["pts.overlaps-speech"] == "pass"
    assert run.rules["live.text-only-grows"] == "not-applicable"
    assert run.result["summary"] == "pass, quick suite; 4 rule groups not evaluated"
    assert not run.result["target"]["simulated"]


def test_placeholder_text_fails_only_the_speech_rules(tmp_path):
    with run_vendor_server(respond_with_placeholder) as address:
        run = run_harness("check", address, "--only=questions", out=tmp_path)
    assert run.code == 1
    assert run.with_outcome("fail") == {"speech.target-language", "speech.translation-matches"}


def test_a_descriptor_set_serves_as_the_schema(tmp_path):
    descriptors = tmp_path / "schéma set.pb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO.parent}", "--include_imports"]
    subprocess.run([*protoc, f"-o{descriptors}", PROTO], check=True)
    with run_vendor_server(respond_with_placeholder) as address:
        run = run_harness("check", address, "--proto", descriptors, "--only=schema", out=tmp_path)
    assert run.code == 0, run.text
    assert run.rules["schema.sources-agree"] == "pass"


@pytest.fixture
def renamed_proto(tmp_path):
    path = tmp_path / "renamed.proto"
    text = PROTO.read_text().replace("TranslateStream(", "Interpret(")
    path.write_text(text.replace("src_lang", "from_language"))
    return path


def test_a_target_file_renames_methods_and_fields_and_maps_statuses(renamed_proto, tmp_path):
    with run_vendor_server(respond_with_placeholder, proto=renamed_proto) as address:
        target = tmp_path / "vendor.toml"
        target.write_text(
            f'address = "{address}"\n'
            "[rename]\n"
            'TranslationService.TranslateStream = "Interpret"\n'
            '"StreamConfig.src_lang" = "from_language"\n'
            "[translate.statuses]\n"
            "failed = 2\n"
        )
        run = run_harness("check", target, "--only=config-then-end", "--skip=speech", out=tmp_path)
    # Every sentence has the status that the target file maps to `failed`.
    assert run.with_outcome("fail") == {"audio.translation-not-empty"}, run.text
    assert run.rules["ordering.no-audio-closes-ok"] == "pass"


def test_a_missing_rename_is_reported_with_its_key(renamed_proto, tmp_path):
    with run_vendor_server(respond_with_placeholder, proto=renamed_proto) as address:
        run = run_harness("check", address, out=tmp_path)
    assert run.code == 3
    assert '[rename] "TranslationService.TranslateStream"' in run.stdout
    assert "Interpret" in run.stdout


def test_a_server_with_a_stream_limit_of_two_passes(tmp_path):
    only = "--only=smallest-chunks,zero-pts,end-with-speech-pending,two-streams-at-once"
    with run_vendor_server(respond_with_placeholder, limit=2) as address:
        run = run_harness("check", address, only, "--skip=speech", "--jobs=50", out=tmp_path)
    assert run.code == 0, run.text
    assert any("refused streams" in note for note in run.result["notes"])
    assert any(scenario["reruns"] for scenario in run.result["scenarios"])
    assert run.scenarios["two-streams-at-once"] == "pass"
